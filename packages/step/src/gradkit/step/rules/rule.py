"""What the step asks of a rule, and gives it."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Mapping, MutableMapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from itertools import compress, repeat
from operator import itemgetter
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from gradkit.core import ArgumentError
from gradkit.core.internal import leaves_of, local_tensor, local_tensors
from gradkit.kernels.internal import CODES as CODE_DTYPES
from gradkit.kernels.internal import StepScalars
from gradkit.step.shards.description import (
    CODES,
    FORMAT_OPTIONS,
    OFFLOAD_STATE,
    SCALES,
    Description,
    Entry,
    Extent,
    State,
    check_formats,
    check_state,
    coded_moments,
    formats_of,
    is_lean,
    master_entries,
    moment_entries,
    rule_entries,
    wide,
)
from gradkit.step.shards.shard import Shard, is_plain

Options = dict[str, Any]  # a parameter group

STAGES_OPTION = "gradkit_stages"  # the key of a group under which torch's checkpoint code carries stage state
EXTRAS_OPTION = "gradkit_extras"  # likewise, for the further keys of an optimizer's own state dict
SHARED_OPTION = "shared_state"  # and the one for what an optimizer files in its `state` under no parameter

STEP = "step"  # the entry of a parameter's state that counts its updates

_NO_OPTIONS = frozenset({"params", "param_names", STAGES_OPTION, EXTRAS_OPTION})

# torch's scalars, which for a 0-d parameter have the shape of state for each element.
_SCALARS = frozenset({"step", "mu_product", "eta", "mu"})


class Work(NamedTuple):
    """Equally long lists: the shards of one group and batch that have a gradient. There may be none."""

    shards: list[Shard]
    weights: list[Tensor]
    grads: list[Tensor]
    states: list[State]

    def where(self, chosen: list[bool]) -> "Work":
        return Work._make(list(compress(column, chosen)) for column in self)

    def grads_by_shard(self) -> dict[Shard, Tensor]:
        return dict(zip(self.shards, self.grads, strict=True))

    def stored(self, name: str, entry: Entry) -> list[Any]:
        """Whatever each shard's state holds under a name, or None."""
        return list(map(dict.get, self.states, repeat(name)))

    def column(self, name: str, entry: Entry) -> list[Tensor]:
        """One described entry of each shard's state, made where it is missing."""
        try:
            return local_tensors(list(map(itemgetter(name), self.states)))
        except KeyError:
            return [
                shard.entry_in(state, name, entry)
                for shard, state in zip(self.shards, self.states, strict=True)
            ]


class FactorAndSkip:
    """The factor and the skip flag that stages recorded, for a rule that applies them `on_device`.

    Any other rule is given a flag only if it is set.
    """

    def __init__(self, factor: float | Tensor = 1.0, skip: Tensor | None = None) -> None:
        self.factor, self.skip = factor, skip
        self._copies: dict[torch.device, StepScalars] = {}

    def on(self, device: torch.device) -> StepScalars:
        if device not in self._copies:
            factor, skip = self.factor, self.skip
            if isinstance(factor, Tensor) and factor.device != device:
                factor = factor.to(device)
            if skip is not None and skip.device != device:
                skip = skip.to(device)
            self._copies[device] = StepScalars.of(factor, skip)
        return self._copies[device]


class Part(NamedTuple):
    """One of the groups that are updated in one call."""

    options: Options
    shards: Sequence[Shard]  # also those with no gradient, or on another rank
    grads: Mapping[Shard, Tensor]


class Load(NamedTuple):
    """A part of some work, whose offloaded state is on the device for now. Shards in it may be pieces."""

    work: Work
    beside: list[Tensor]  # cut as the weights are
    kept: dict[object, Any]  # for prepared calls. The same load gets it again in the next step


class Stream(Protocol):
    def __call__(
        self,
        key: object,
        work: Work,
        update: Callable[[Load], object],
        *,
        beside: Sequence[Tensor] | None = None,
        without: Collection[str] = (),
        is_last: bool = True,
    ) -> None:
        """Calls `update` on one load of the work after another.

        Args:
            key: Tells this pass from the step's others.
            beside: Further tensors that lie as the weights do.
            without: The entries that this pass does not need.
            is_last: Whether the weights are done after it.
        """


Update = Callable[[Options, Work, FactorAndSkip], None]
StreamedUpdate = Callable[[Options, Work, FactorAndSkip, Stream], None]
JointUpdate = Callable[[Sequence[Part], MutableMapping[Any, State]], None]


class Rule(ABC):
    """How one group's weights are updated. State and options stay in the optimizer, where users see them."""

    name: str  # saved state loads into rules of the same name
    needs_whole = False  # tensors, so that ZeRO may not cut them between elements
    on_device = False  # applies the factor and the skip itself. For other rules the step does, on the host.
    piecewise = True  # may update a batch at a time, since no parameter's update depends on another's
    joint_update: JointUpdate | None = None  # if so, called once for all groups that have the same one
    takes_sparse = needs_sparse = False  # gradients
    updates_rows = False  # whether it is known to leave alone the rows that a sparse gradient lacks
    has_masters = True  # for 16-bit weights
    has_modes = False  # train() and eval(), which may change the weights
    unsaved_options: tuple[str, ...] = (OFFLOAD_STATE,)  # which belong to a run, so a loader keeps its own

    @abstractmethod
    def prepare(self, shards: Sequence[Shard]) -> Update:
        """What updates one batch, step after step. Every rank calls it, even with nothing to update.

        `shards` are those of the whole group, also the ones that this rank has no elements of.
        """

    @abstractmethod
    def declare(self, options: Options, dtype: torch.dtype) -> Description:
        """The state that it keeps for a weight of `dtype`."""

    def check(self, options: Options, parameters: Sequence[Tensor]) -> None:  # noqa: B027
        """Refuses a group that it cannot update."""

    def updating(
        self, options: Options, work: Work, pending: FactorAndSkip
    ) -> AbstractContextManager[object]:
        """Surrounds all of a step's updates, for each batch. It is entered before any state is made."""
        return nullcontext()

    def can_be_replayed(self, options: Options) -> bool:
        """Whether the update keeps nothing on the host, which a CUDA graph would leave as it is."""
        return True

    def saved_options(self, options: Options) -> Options:
        return {name: value for name, value in options.items() if name not in self.unsaved_options}

    def lasting_options(self, options: Options) -> Options:
        """Those that stay if a load does not bring them."""
        return options

    def arithmetic(self, dtype: torch.dtype) -> torch.dtype:
        """The dtype in which it updates weights of `dtype`."""
        return wide(dtype)

    def probe(self, options: Options, shards: Sequence[Shard]) -> tuple[dict[Shard, State], Options]:
        """Stand-ins for the undeclared entries and options that a first update would add. Nothing changes."""
        return {}, {}

    def tidy(self, state: State) -> None:  # noqa: B027
        """Brings one parameter's state into a form that can be saved, and means the same."""

    def accept_saved(self, shard: Shard, options: Options, saved: State) -> State:
        """The entries to load. It refuses entries or options that another rule saved."""
        return saved

    def describe_found(
        self, options: Options, dtype: torch.dtype, name: str, value: Any, shaped: Collection[str]
    ) -> Entry:
        """An entry that someone else's code made. `shaped` names those that are shaped like their weights."""
        is_scalar = not any(isinstance(leaf, Tensor) and leaf.dim() for leaf in leaves_of(value))
        if name in shaped and is_plain(value) and not (is_scalar and name in _SCALARS):
            return Entry(Extent.ELEMENT)
        if not is_scalar:
            return Entry(Extent.OPAQUE)
        if options.get("capturable") or options.get("fused"):
            return Entry(Extent.TENSOR, torch.float32 if name == "step" else None)
        return Entry(Extent.TENSOR, on_device=name not in ("step", "mu_product"))  # as torch keeps them


class KernelRule(Rule):
    """A rule of our own, whose kernel keeps moments and masters in any format.

    A new one gives its `name` and its `moments`, and writes `prepare`.
    """

    on_device = True
    unsaved_options: tuple[str, ...] = (*FORMAT_OPTIONS, OFFLOAD_STATE)

    @abstractmethod
    def moments(self, options: Options) -> Mapping[str, bool]:
        """Their names, and whether each is signed. The others are means of squares."""

    def counts_steps(self, options: Options) -> bool:
        """If not, only narrow formats count them, for their random bits."""
        return False

    def declare(self, options: Options, dtype: torch.dtype) -> Description:
        master_dtype, moment_dtype = formats_of(options)
        is_counted = self.counts_steps(options) or is_lean(options, dtype)
        entries = {STEP: Entry(Extent.TENSOR, torch.float32)} if is_counted else {}
        for name, is_signed in self.moments(options).items():
            entries |= moment_entries(name, dtype, moment_dtype, is_signed)
        return {**entries, **master_entries(dtype, master_dtype)}

    def check(self, options: Options, parameters: Sequence[Tensor]) -> None:
        check_formats(options, {parameter.dtype for parameter in parameters})

    def prepare_streamed(self, shards: Sequence[Shard]) -> StreamedUpdate:
        """As `prepare`, for offloaded state. Only a rule that is not elementwise needs its own."""

        def update(options: Options, work: Work, pending: FactorAndSkip, stream: Stream) -> None:
            def update_load(load: Load) -> None:
                if self not in load.kept:
                    load.kept[self] = self.prepare(shards)
                load.kept[self](options, load.work, pending)

            stream(None, work, update_load)

        return update

    def check_states(self, options: Options, work: Work) -> None:
        """Refuses state that was made in other formats than the group has now."""
        dtypes = [weight.dtype for weight in work.weights]
        declared = {dtype: self.declare(options, dtype) for dtype in set(dtypes)}
        moment = next(iter(self.moments(options)), "")
        for shard, state, dtype in zip(work.shards, work.states, dtypes, strict=True):
            check_state(shard.name, state, declared[dtype], moment, dtype)

    def could_have_saved(self, options: Options, names: set[str]) -> bool:
        """Whether these options and entries, without masters and those of stages, may be its own."""
        found, wanted = (
            {name.removesuffix(CODES).removesuffix(SCALES) for name in names},
            self.moments(options),
        )
        lacks_count = self.counts_steps(options) and STEP not in found
        return found <= {STEP} or (found - {STEP} == wanted.keys() and not lacks_count)

    def accept_saved(self, shard: Shard, options: Options, saved: State) -> State:
        lacks_scales = any(
            getattr(saved.get(name), "dtype", None) in CODE_DTYPES for name in self.moments(options)
        )
        if lacks_scales or not self.could_have_saved(options, {*rule_entries(saved), *coded_moments(saved)}):
            raise ArgumentError(
                f"The saved state of {shard.name}, {sorted(saved)}, is not {type(self).name}'s. "
                "Use the class that saved it."
            )
        return saved


class Group(NamedTuple):
    """A parameter group as the step sees it."""

    rule: Rule
    shards: list[Shard]
    stage_entries: Description | None = None  # None for an optimizer that cannot have stages

    def describe(self, shard: Shard, options: Options, state: State, shaped: Collection[str]) -> Description:
        """All that the rule and the stages declare, and whatever else `state` holds."""
        dtype = shard.parameter.dtype
        declared = {**self.rule.declare(options, dtype), **(self.stage_entries or {})}
        for name in coded_moments(state):  # the group's format may have changed since
            declared = {name + CODES: Entry(Extent.ELEMENT), name + SCALES: Entry(Extent.BLOCK)} | declared
        found = (name for name in state if name not in declared)
        return declared | {
            name: self.rule.describe_found(options, dtype, name, state[name], shaped) for name in found
        }


def check_offload(rule: Rule, options: Options) -> None:
    """It refuses on a CPU too, so that a script does not fail first when it meets a GPU."""
    if not isinstance(offloads := options.get(OFFLOAD_STATE, False), bool):
        raise ArgumentError(f"offload_state must be True or False, not {offloads!r}.")
    if not offloads:
        return
    if not isinstance(rule, KernelRule):
        raise ArgumentError(
            f"offload_state streams the state of gradkit's own rules, and {rule.name} steps by itself on "
            "whole tensors. Train with a fused optimizer, or give this group offload_state=False."
        )
    for kind in {local_tensor(p).device.type for p in options["params"]} - {"cpu", "cuda", "meta"}:
        raise ArgumentError(f"offload_state pins memory for CUDA and ROCm, and not for {kind}. Drop it.")


def options_of(group: dict[str, Any]) -> Options:
    return {key: value for key, value in group.items() if key not in _NO_OPTIONS}


def shards_in(groups: Sequence[Group]) -> list[Shard]:
    return [shard for group in groups for shard in group.shards]


def members_of(
    groups: Sequence[Group], param_groups: Sequence[Options]
) -> Iterator[tuple[Group, Options, Shard]]:
    """Each parameter, in the order that a state dict numbers them."""
    return (
        (group, options, shard)
        for group, options in zip(groups, param_groups, strict=True)
        for shard in group.shards
    )
