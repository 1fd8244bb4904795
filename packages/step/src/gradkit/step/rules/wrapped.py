"""Any torch optimizer as a rule. It steps stand-ins for the shards, and can be rebuilt at any time."""

from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import Tensor, optim

from gradkit.core.internal import is_dtensor, local_tensor
from gradkit.step.rules.rule import Decided, Options, Rule, Update, Work
from gradkit.step.shard import Shard, is_plain, round_to_weights
from gradkit.step.state.description import Description, Entry, Extent, master_of, rule_entries
from gradkit.step.torch_private import has_step_hooks

Build = Callable[[list[Tensor]], optim.Optimizer]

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


class Wrapped(Rule):
    """`example` is an instance of the optimizer. Without `build` it runs by itself, and is only described."""

    takes_sparse = True

    def __init__(self, example: optim.Optimizer, build: Build | None, elementwise: bool = False) -> None:
        kind = type(example)
        self.name, self._build, self._is_known = kind.__name__, build, kind in _TORCHS_OWN
        self.has_masters = build is not None
        self.needs_whole = not (elementwise or kind in _ELEMENTWISE or getattr(example, "elementwise", False))
        # Any other may count its calls, or take statistics across parameters.
        self.piecewise = self._is_known and not has_step_hooks(example) and "step" not in vars(example)

    def arithmetic(self, dtype: torch.dtype) -> torch.dtype:
        return super().arithmetic(dtype) if self.has_masters else dtype

    def declare(self, options: Options, dtype: torch.dtype) -> Description:
        return master_of(dtype) if self.has_masters else {}  # the optimizer makes the rest itself

    def describe_found(
        self, options: Options, dtype: torch.dtype, name: str, value: Any, shaped: Collection[str]
    ) -> Entry:
        is_known = self._is_known and name in _THEIR_ELEMENT_STATE and is_plain(value)
        if is_known and (name in shaped or not is_dtensor(value)):
            return Entry(Extent.ELEMENT, self.arithmetic(dtype))
        return super().describe_found(options, dtype, name, value, shaped)

    def prepare(self) -> Update:
        assert self._build is not None
        return _Inner(self._build)


class _Inner:
    def __init__(self, build: Build) -> None:
        self._build = build
        self._optimizer: optim.Optimizer | None = None
        self._stand_ins: dict[Shard, Tensor] = {}

    def __call__(self, options: Options, work: Work, _: Decided) -> None:
        if not work.shards:
            return
        weights = {
            shard: shard.precise_weight(state) for shard, state in zip(work.shards, work.states, strict=True)
        }
        inner = self._optimizer_of(weights)
        stand_ins = [self._stand_ins[shard] for shard in work.shards]
        inner.param_groups[0].update(options_of(options))
        try:
            for shard, gradient, state, stand_in in zip(
                work.shards, work.grads, work.states, stand_ins, strict=True
            ):
                stand_in.grad = shard.as_state(_fitted(shard, gradient, weights[shard]))
                if own := rule_entries(state):
                    inner.state[stand_in] = own
            inner.step()
        except BaseException:
            self._optimizer, self._stand_ins = None, {}  # with the gradients and the state that they hold
            raise
        options.update(options_of(inner.param_groups[0]))
        for weight, state, stand_in in zip(weights.values(), work.states, stand_ins, strict=True):
            state.update(inner.state.pop(stand_in, {}))
            stand_in.grad = None
            if local_tensor(stand_in).data_ptr() != weight.data_ptr():  # it assigned to `.data`
                weight.copy_(local_tensor(stand_in))
        round_to_weights(weights)

    def _optimizer_of(self, weights: dict[Shard, Tensor]) -> optim.Optimizer:
        for shard, weight in weights.items():
            known = self._stand_ins.get(shard)
            if known is None or not local_tensor(known).is_set_to(weight):
                self._stand_ins[shard], self._optimizer = shard.as_state(weight.detach()), None
        if self._optimizer is None:
            self._optimizer = self._build(list(self._stand_ins.values()))
        return self._optimizer


def options_of(group: dict[str, Any]) -> Options:
    return {key: value for key, value in group.items() if key not in ("params", "param_names")}


def _fitted(shard: Shard, gradient: Tensor, weight: Tensor) -> Tensor:
    if gradient.layout is not torch.strided:
        return gradient.to(weight.dtype)
    # torch's fused optimizers on the CPU silently assume that the strides match.
    fits = (gradient.dtype, gradient.stride()) == (weight.dtype, weight.stride())
    return gradient.detach() if fits else shard.widened(gradient)
