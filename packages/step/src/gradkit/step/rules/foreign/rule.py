"""Any torch optimizer as a rule: what is known of it, and what is found out."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import optim

from gradkit.core import ArgumentError
from gradkit.core.internal import is_dtensor
from gradkit.kernels.internal import Compact
from gradkit.step.rules.foreign.instance import (
    ELEMENTWISE,
    TORCHS_OWN,
    UPDATING_ROWS,
    Instance,
    is_before_first_step,
)
from gradkit.step.rules.foreign.rows import make_momentum_dense
from gradkit.step.rules.foreign.trial import check_under_zero, probe
from gradkit.step.rules.rule import FactorAndSkip, Group, Options, Part, Rule, Update, Work, options_of
from gradkit.step.shards.description import Description, Entry, Extent, State, master_entries, rule_entries
from gradkit.step.shards.shard import Shard, is_plain

# The modules whose optimizers update each tensor on its own. A trial would not reach their quantised paths.
_SEPARABLE = ("bitsandbytes.optim.", "torchao.optim.adam")
_THEIR_ELEMENT_STATE = frozenset(
    {"acc_delta", "ax", "exp_avg", "exp_avg_sq", "exp_inf", "grad_avg", "max_exp_avg_sq", "momentum_buffer"}
    | {"prev", "square_avg", "step_size", "sum", "variance"}
)
_OF_SCHEDULERS = ("initial_lr", "max_lr", "min_lr", "base_momentum", "max_momentum", "swa_lr")
_PACKED_BY_BITSANDBYTES = "__bnb_optimizer_quant_state__"  # in the state dicts of its optimizers alone
# A stored name. The first instance has its extras at the top of a state dict, as it would alone.
_OF_ANOTHER = "gradkit_instance_{}"

COPIED_ELEMENTS = 1 << 24  # 64 MiB in fp32


class ForeignRule(Rule):
    """One group of an optimizer. Without an `instance`, that runs by itself and is only described."""

    takes_sparse = True

    def __init__(
        self,
        optimizer: optim.Optimizer,
        instance: Instance | None,
        elementwise: bool = False,
        has_masters: bool = True,
    ) -> None:
        kind = type(optimizer)
        self.name, self.instance, self._is_known = kind.__name__, instance, kind in TORCHS_OWN
        self._settings = {*optimizer.defaults, *_OF_SCHEDULERS}
        self.has_masters, self.has_modes = has_masters, instance is not None and instance.has_modes
        self.is_declared_elementwise = bool(elementwise or getattr(optimizer, "elementwise", False))
        self.needs_sparse = isinstance(optimizer, optim.SparseAdam)
        self.updates_rows = kind in UPDATING_ROWS
        self.needs_whole = not (self.is_declared_elementwise or kind in ELEMENTWISE)
        # Any but torch's own may count its calls, or take statistics across parameters.
        if instance is not None and not instance.is_torchs:
            self.piecewise, self.joint_update = False, instance.step

    def lasting_options(self, options: Options) -> Options:
        """Any other may be state, such as a count of steps."""
        state = set() if self._is_known else options_of(options).keys() - self._settings
        return {name: value for name, value in options.items() if name not in state}

    def can_be_replayed(self, options: Options) -> bool:
        return bool(options.get("capturable")) or (self._is_known and self.name in ("SGD", "Muon"))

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
        return self._update_batch

    def probe(self, options: Options, shards: Sequence[Shard]) -> tuple[dict[Shard, State], Options]:
        if self.instance is None or not options["params"] or (self.piecewise and not shards):
            return {}, {}
        return probe(self.instance.optimizer, self.instance.first_states, options, shards)

    def tidy(self, state: State) -> None:
        if self.updates_rows:
            make_momentum_dense(state)

    def accept_saved(self, shard: Shard, options: Options, saved: State) -> State:
        entries = {**saved, **saved.get(_PACKED_BY_BITSANDBYTES, {})}
        entries.pop(_PACKED_BY_BITSANDBYTES, None)
        if self.instance and not self.instance.starts_with_state and is_before_first_step(entries):
            return {name: entries[name] for name in entries.keys() - rule_entries(entries)}  # from `probe`
        return entries

    def _update_batch(self, options: Options, work: Work, pending: FactorAndSkip) -> None:
        assert self.instance is not None
        if pending.skip is not None:
            return
        for part in _in_parts(work):
            states = {shard.parameter: state for shard, state in zip(part.shards, part.states, strict=True)}
            self.instance.step([Part(options, part.shards, part.grads_by_shard())], states)


def _in_parts(work: Work) -> Iterator[Work]:
    """The optimizer gets fp32 copies of compact gradients, and without ZeRO a batch is the whole model."""
    start = copied = 0
    for end, grad in enumerate(work.grads, 1):
        copied += grad.numel() if isinstance(grad, Compact) else 0
        if copied >= COPIED_ELEMENTS or end == len(work.grads):
            yield Work._make(column[start:end] for column in work)
            start, copied = end, 0


def instances_of(rules: Sequence[Rule]) -> list[Instance]:
    instances = (rule.instance for rule in rules if isinstance(rule, ForeignRule))
    return list(dict.fromkeys(filter(None, instances)))


def parts_by_instance(groups: Sequence[Group], param_groups: Sequence[Options]) -> dict[Instance, list[Part]]:
    """The groups of each instance, with no gradients."""
    parts: dict[Instance, list[Part]] = {}
    for (rule, shards, _), options in zip(groups, param_groups, strict=True):
        if isinstance(rule, ForeignRule) and rule.instance:
            parts.setdefault(rule.instance, []).append(Part(options, shards, {}))
    return parts


def extras_of(groups: Sequence[Group], composed: optim.Optimizer) -> dict[str, Any]:
    """The keys that the instances add to the composed optimizer's state dict."""
    extras: dict[str, Any] = {}
    for number, (instance, parts) in enumerate(parts_by_instance(groups, composed.param_groups).items()):
        if own := instance.extras(parts, composed.state):
            extras |= {_OF_ANOTHER.format(number): own} if number else own
    return extras


def load_extras(groups: Sequence[Group], composed: optim.Optimizer, saved: Mapping[str, Any]) -> None:
    """Once the composed optimizer has loaded a state dict, each instance gets its own keys of that."""
    for number, (instance, parts) in enumerate(parts_by_instance(groups, composed.param_groups).items()):
        own = saved.get(_OF_ANOTHER.format(number), {}) if number else saved
        instance.after_load(parts, composed.state, own)


def check_sharding(groups: Sequence[Group], rules: Sequence[Rule], param_groups: Sequence[Options]) -> None:
    """Refuses an instance that would be wrong because ZeRO shards `groups`. `rules` are all there are."""
    sharded = [rule for rule, shards, _ in groups if any(s.team and s.team.size > 1 for s in shards)]
    for instance in instances_of(sharded):
        own = [
            (rule, options)
            for rule, options in zip(rules, param_groups, strict=True)
            if isinstance(rule, ForeignRule) and rule.instance is instance
        ]
        kind, count = type(instance.optimizer), sum(len(options["params"]) for _, options in own)
        if instance.hides_state:
            raise ArgumentError(
                f"{kind.__name__} keeps state in another optimizer inside it, where ZeRO can neither shard "
                "nor save it. Use zero_stage=0."
            )
        is_known = instance.is_torchs or kind.__module__.startswith(_SEPARABLE)
        is_separable = getattr(instance.optimizer, "separable", False)
        is_elementwise = all(rule.is_declared_elementwise for rule, _ in own)
        if not (is_known or is_separable or is_elementwise or instance.tried_with == count):
            check_under_zero(instance.optimizer, instance.first_states, [options for _, options in own])
        instance.is_sharded, instance.tried_with = True, count
