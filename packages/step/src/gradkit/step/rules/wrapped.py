"""Any torch optimizer as a rule: what is known of it, and what is found out."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, optim

from gradkit.core.internal import is_dtensor
from gradkit.step.rules.inner import Build, Inner
from gradkit.step.rules.rule import Options, Rule, Update
from gradkit.step.shard import Shard, is_plain
from gradkit.step.state.description import Description, Entry, Extent, State, rule_entries
from gradkit.step.state.formats import master_entries
from gradkit.step.torch_private import has_step_hooks

# Exactly these classes: a subclass may have changed the rule.
_ELEMENTWISE = frozenset(
    {optim.ASGD, optim.Adadelta, optim.Adagrad, optim.Adam, optim.AdamW, optim.Adamax, optim.NAdam}
    | {optim.RAdam, optim.RMSprop, optim.Rprop, optim.SGD}
)
_TORCHS_OWN = _ELEMENTWISE | {optim.Adafactor, optim.Muon, optim.SparseAdam}
_THEIR_ELEMENT_STATE = frozenset(
    {"acc_delta", "ax", "exp_avg", "exp_avg_sq", "exp_inf", "grad_avg", "max_exp_avg_sq", "momentum_buffer"}
    | {"prev", "square_avg", "step_size", "sum", "variance"}
)
_PACKED_BY_BITSANDBYTES = "__bnb_optimizer_quant_state__"  # in the state dicts of its optimizers alone


class Wrapped(Rule):
    """`example` is an instance of the optimizer. Without `build` it runs by itself, and is only described."""

    takes_sparse = True

    def __init__(
        self,
        example: optim.Optimizer,
        build: Build | None,
        elementwise: bool = False,
        has_masters: bool = True,
    ) -> None:
        kind = type(example)
        self.name, self._build, self._is_known = kind.__name__, build, kind in _TORCHS_OWN
        self.has_masters, self._example = has_masters, example.param_groups[0]["params"][:1] if build else []
        self.has_modes = all(callable(getattr(example, mode, None)) for mode in ("train", "eval"))
        self.needs_whole = not (elementwise or kind in _ELEMENTWISE or getattr(example, "elementwise", False))
        # Any other may count its calls, or take statistics across parameters.
        self.piecewise = self._is_known and not has_step_hooks(example) and "step" not in vars(example)

    def arithmetic(self, dtype: torch.dtype) -> torch.dtype:
        return super().arithmetic(dtype) if self.has_masters else dtype

    def declare(self, options: Options, dtype: torch.dtype) -> Description:
        return master_entries(dtype) if self.has_masters else {}  # the optimizer makes the rest itself

    def describe_found(
        self, options: Options, dtype: torch.dtype, name: str, value: Any, shaped: Collection[str]
    ) -> Entry:
        is_known = self._is_known and name in _THEIR_ELEMENT_STATE and is_plain(value)
        if is_known and (name in shaped or not is_dtensor(value)):
            return Entry(Extent.ELEMENT, self.arithmetic(dtype))
        return super().describe_found(options, dtype, name, value, shaped)

    def prepare(self, shards: Sequence[Shard]) -> Update:
        return self._inner().step

    def probe(self, options: Options, shards: Sequence[Shard]) -> tuple[dict[Shard, State], Options]:
        return self._inner().probe(options, shards) if self._build else ({}, {})

    def switch_mode(self, mode: str, options: Options, states: Mapping[Shard, State]) -> None:
        self._inner().call(mode, options, states)

    def accept_saved(self, shard: Shard, options: Options, saved: State) -> State:
        entries = {**saved, **saved.get(_PACKED_BY_BITSANDBYTES, {})}
        entries.pop(_PACKED_BY_BITSANDBYTES, None)
        step = entries.get("step")
        if self._build and isinstance(step, int | float | Tensor) and not torch.as_tensor(step).any():
            return {name: entries[name] for name in entries.keys() - rule_entries(entries)}  # from `probe`
        return entries

    def _inner(self) -> Inner:
        assert self._build is not None
        return Inner(self._build, None if self.piecewise else self._example[0])
