"""The work of a step, laid out once: which shards share a batch, and which buckets are gathered after it.

A plan holds parameters and the buffers' own views, and nothing that a user can replace. Weights, gradients,
state and options are looked up at each step, and the prepared kernels notice what has moved. That is work for
each tensor in each step, so it loops with `map`, which runs no Python.
"""

from collections.abc import Container, Iterator, Mapping, MutableMapping, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from itertools import chain, compress, repeat
from operator import attrgetter, is_, is_not, itemgetter
from types import NoneType
from typing import Any, NamedTuple, Protocol, cast

import torch
from torch import Tensor
from torch.autograd.graph import increment_version

from gradkit.core import DtypeError
from gradkit.core.internal import Gradient, RecurringGradients, local_tensors, profiled, stores_of
from gradkit.grad_buffers.internal import Buffers, buffers_of_table
from gradkit.kernels.internal import Views
from gradkit.step.engine.capture import BackwardWatch
from gradkit.step.engine.direct_writes import DirectWrites
from gradkit.step.engine.offload import Offload, OffloadedGroup, Streaming
from gradkit.step.engine.topology import Topology
from gradkit.step.engine.unbuffered import complete_gradients
from gradkit.step.rules.rule import FactorAndSkip, Group, JointUpdate, Options, Part, Work, shards_in
from gradkit.step.rules.streaming import PieceWatch
from gradkit.step.shards.description import OFFLOAD_STATE, State, formats_of
from gradkit.step.shards.replicas import assign_random_offsets
from gradkit.step.shards.shard import Shard, buffers_among

# Buckets share a launch until a rank has this many elements of them. That is about 1 ms of a CPU core, and
# by its bandwidth 0.3 ms of an H100: a few times the Python of a launch, and little for a gather to wait.
CPU_BATCH_ELEMENTS = 1 << 20
DEVICE_BATCH_ELEMENTS = 1 << 25

_WHOLE_FORMATS = formats_of({})
_PARAMS, _LOCAL, _LAYOUT = itemgetter("params"), attrgetter("local"), attrgetter("layout")


class Watch(PieceWatch, Protocol):
    """The stages that have `after_update`."""

    takes_pieces: bool

    def __call__(self, indices: list[int], /) -> AbstractContextManager[object]:
        """A context that surrounds the update of these shards."""


class _BatchGroup:
    """The shards of one group in one batch that this rank has elements of."""

    def __init__(self, number: int, group: Group, shards: Mapping[int, Shard]) -> None:
        self.number, self.update, self.indices = number, group.rule.prepare(group.shards), list(shards)
        self._shards = list(shards.values())
        offloads = bool(group.shards) and group.shards[0].offloads
        self.offloaded = OffloadedGroup(number, group, self._shards) if offloads else None
        self._sources = [shard.source for shard in self._shards]
        if all(shard.team for shard in self._shards):
            self._sources = Views(self._sources)
        self._views = Views(
            s.place.gradient.local for s in self._shards if s.place and s.place.gradient.local is not None
        )
        self._must_be_dense = not group.rule.takes_sparse and len(self._views) < len(shards)

    def work(self, gradients: Sequence[Tensor | None] | None, states: Sequence[State]) -> Work:
        """With None, every gradient is its buffers' view."""
        grads: list[Any] = self._views if gradients is None else [gradients[i] for i in self.indices]
        work = Work(self._shards, local_tensors(self._sources), grads, [states[i] for i in self.indices])
        if gradients is None:
            return work
        if NoneType in set(map(type, grads)):
            work = work.where([grad is not None for grad in grads])
        shards, _, grads, _ = work
        if self._must_be_dense and set(map(_LAYOUT, grads)) - {torch.strided}:
            name = next(
                s.name for s, grad in zip(shards, grads, strict=True) if grad.layout is not torch.strided
            )
            raise DtypeError(
                f"{name} has a sparse gradient, which its optimizer does not take. Put it in GradBuffers, "
                "which make it dense, or in a group with optimizer_class=torch.optim.SparseAdam."
            )
        return work


class _Batch(NamedTuple):
    groups: list[_BatchGroup]
    buckets: list[tuple[Buffers, int]]


class Plan:
    def __init__(self, groups: Sequence[Group]) -> None:
        self.groups = groups
        self.shards = shards_in(groups)
        self.group_numbers = [number for number, group in enumerate(groups) for _ in group.shards]
        self.parameters = [shard.parameter for shard in self.shards]
        self._unbuffered_indices = [index for index, shard in enumerate(self.shards) if shard.buffers is None]
        self.unbuffered = [self.parameters[index] for index in self._unbuffered_indices]
        of_tables = dict.fromkeys(filter(None, map(buffers_of_table, self.unbuffered)))
        self.tables = [table for buffers in of_tables for table in buffers.tables_among(self.unbuffered)]
        self.buffers = list(dict.fromkeys([*buffers_among(self.shards), *of_tables]))
        # By their buffers, the parameters' numbers in those.
        self.numbers = {
            buffers: sorted(s.place.number for s in self.shards if s.place and s.buffers is buffers)
            for buffers in self.buffers
        }
        self.on_device = all(group.rule.on_device for group in groups)
        self.topology: Topology | None = None
        self._has_random_offsets = False
        self._sizes = [len(group.shards) for group in groups]
        self._passed_over = stores_of(self.unbuffered)  # by a rule that runs alone
        self.backward_watch = BackwardWatch(self.unbuffered)
        self._buffered: list[Any] = RecurringGradients(
            cast(Gradient, shard.place and shard.place.gradient) for shard in self.shards
        )
        self._buffered_dtypes = {shard.parameter.dtype for shard in self.shards if shard.buffers}
        self._views = [gradient and gradient.local for gradient in self._buffered]
        self._layouts = [gradient and gradient.layout for gradient in self._buffered]
        self._starts = [shard.start for shard in self.shards]
        self._sources: list[Any] = [
            (shard.buffers, shard.place and shard.place.number) for shard in self.shards
        ]
        self._batches = self._make_batches()
        self._offloads = [group.shards[0].offloads if group.shards else None for group in groups]
        self._offload = Offload() if any(self._offloads) else None
        by_bucket = {(s.buffers, s.place.bucket): s.place.gradient.local for s in self.shards if s.place}
        self.direct_writes = DirectWrites(
            [each for each in by_bucket.values() if each is not None], self.unbuffered, self.buffers
        )
        self._keys: list[Any] = []  # of the optimizer's state, and where each parameter stands among them
        self._positions, self._all_have_state = [-1] * len(self.shards), False

    def is_current(self, param_groups: Sequence[Options]) -> bool:
        """False once parameters or buffers have come or gone, as when a framework builds those late."""
        listed = list(map(_PARAMS, param_groups))
        return (
            list(map(len, listed)) == self._sizes
            and all(map(is_, chain.from_iterable(listed), self.parameters))
            and not any(buffers.closed for buffers in self.buffers)
            and stores_of(self.unbuffered) == self._passed_over
            and all(
                offloads in (None, options.get(OFFLOAD_STATE, False))
                for offloads, options in zip(self._offloads, param_groups, strict=True)
            )
        )

    def dtypes(self) -> set[torch.dtype]:
        return self._buffered_dtypes.union(map(attrgetter("dtype"), self.unbuffered))

    def gradients(self) -> Sequence[Gradient]:
        """Each shard's, once the buffers have begun the step."""
        unbuffered = complete_gradients(self.unbuffered) if self.unbuffered else []
        if not self.buffers:
            return unbuffered
        if all(buffers.is_flat and all(buffers.used) for buffers in self.buffers):
            gradients = list(self._buffered) if unbuffered else self._buffered
        else:
            stored = {buffers: buffers.stored() for buffers in self.buffers}
            own = [buffers and stored[buffers][number] for buffers, number in self._sources]
            rows = zip(self.parameters, own, self._layouts, self._starts, strict=True)
            gradients = list(map(tuple.__new__, repeat(Gradient), rows))
        for index, gradient in zip(self._unbuffered_indices, unbuffered, strict=True):
            gradients[index] = gradient
        return gradients

    def relisted(self, gradients: Sequence[Gradient]) -> Sequence[Gradient]:
        """The same, from where their buffers have them now."""
        if gradients is self._buffered:
            return gradients
        pairs = zip(self.shards, gradients, strict=True)
        return [shard.buffers.gradient(shard.parameter) if shard.buffers else own for shard, own in pairs]

    def only_buffers(self, gradients: Sequence[Gradient]) -> Buffers | None:
        """Those that hold all the gradients. Any other parameter must be frozen, as it is on all ranks."""
        if len(self.buffers) != 1 or any(map(attrgetter("requires_grad"), self.unbuffered)):
            return None
        return self.buffers[0] if all(gradients[i].local is None for i in self._unbuffered_indices) else None

    def locals_of(self, gradients: Sequence[Gradient]) -> list[Tensor | None]:
        return self._views if gradients is self._buffered else list(map(_LOCAL, gradients))

    def update(
        self,
        param_groups: Sequence[Options],
        state: MutableMapping[Any, State],
        gradients: Sequence[Tensor | None],
        pending: FactorAndSkip,
        watch: Watch | None = None,
    ) -> None:
        """Each batch is updated, shown to the stages, and gathered while the next one is updated."""
        if not self._has_random_offsets and any(formats_of(each) != _WHOLE_FORMATS for each in param_groups):
            assign_random_offsets(self.shards)
            self._has_random_offsets = True
        states = self._states_in(state, gradients)
        work = [
            [group.work(None if gradients is self._views else gradients, states) for group in batch.groups]
            for batch in self._batches
        ]
        failures: list[Exception] = []
        with ExitStack() as stack:
            streaming = None
            try:
                for batch, works in zip(self._batches, work, strict=True):
                    for group, own in zip(batch.groups, works, strict=True):
                        rule, options = self.groups[group.number].rule, param_groups[group.number]
                        stack.enter_context(rule.updating(options, own, pending))
                if self._offload is not None:
                    streaming = stack.enter_context(self._streaming(work, param_groups, state, watch))
            except Exception as error:
                failures.append(error)
            for (groups, buckets), works in zip(self._batches, work, strict=True):
                try:
                    if not failures:
                        with watch(_watched(groups, streaming)) if watch else nullcontext():
                            self._update_batch(groups, works, param_groups, state, pending, streaming)
                except Exception as error:  # the gathers go on, or ranks would hang or keep different weights
                    failures.append(error)
                for buffers, bucket in buckets:
                    buffers.weights.gather(bucket)
        for buffers in self.buffers:
            buffers.weights.end_step()
        updated = compress(self.parameters, map(is_not, gradients, repeat(None)))
        increment_version(self.parameters if gradients is self._views else list(updated))
        if failures:
            raise failures.pop()  # in a variable, it would form a cycle with its traceback

    def _streaming(
        self,
        work: Sequence[Sequence[Work]],
        param_groups: Sequence[Options],
        state: MutableMapping[Any, State],
        watch: Watch | None,
    ) -> AbstractContextManager[Streaming]:
        assert self._offload is not None
        offloaded = {
            group.offloaded: own
            for batch, works in zip(self._batches, work, strict=True)
            for group, own in zip(batch.groups, works, strict=True)
            if group.offloaded is not None
        }
        by_pieces = watch if watch and watch.takes_pieces else None
        return self._offload.streaming(offloaded, param_groups, state, by_pieces)

    def _update_batch(
        self,
        groups: Sequence[_BatchGroup],
        works: Sequence[Work],
        param_groups: Sequence[Options],
        state: MutableMapping[Any, State],
        pending: FactorAndSkip,
        streaming: Streaming | None,
    ) -> None:
        joint: dict[JointUpdate, list[Part]] = {}
        for group, work in zip(groups, works, strict=True):
            (rule, shards, _), options = self.groups[group.number], param_groups[group.number]
            if streaming and group.offloaded and group.offloaded in streaming.groups:
                with profiled("update"):
                    streaming.update(group.offloaded, options, work, pending)
            elif rule.joint_update is None:
                with profiled("update"):
                    group.update(options, work, pending)
            elif pending.skip is None:
                joint.setdefault(rule.joint_update, []).append(Part(options, shards, work.grads_by_shard()))
        for update, parts in joint.items():
            with profiled("update"):
                update(parts, state)

    def _states_in(self, state: Mapping[Any, State], gradients: Sequence[Tensor | None]) -> list[Any]:
        """Each shard's state, if it has a gradient. Hashing a tensor is slow, so positions are kept."""
        if len(state) == len(self._keys) and all(map(is_, state, self._keys)):
            values = [*state.values(), None]
            states = [values[position] for position in self._positions]
            if self._all_have_state or all(
                g is None for s, g in zip(states, gradients, strict=True) if s is None
            ):
                return states
        states = [None if g is None else state[p] for p, g in zip(self.parameters, gradients, strict=True)]
        self._keys = list(state)
        positions = {id(key): position for position, key in enumerate(self._keys)}
        self._positions = [positions.get(id(parameter), -1) for parameter in self.parameters]
        self._all_have_state = -1 not in self._positions
        return states

    def _make_batches(self) -> list[_Batch]:
        """The same on all ranks that share the buffers. The last one has what needs no gather."""
        own = {(shard.buffers, shard.place.bucket) for shard in self.shards if shard.place}
        batches = [_Batch([], buckets) for buffers in self.buffers for buckets in _batched(buffers, own)]
        batch_of = {bucket: batch for batch in batches for bucket in batch.buckets}
        last, index = _Batch([], []), 0
        first = batches[0] if batches else last
        for number, (rule, shards, _) in enumerate(self.groups):
            members: dict[int, tuple[_Batch, dict[int, Shard]]] = {}
            if not shards:
                batch = first if rule.joint_update else last
                members[id(batch)] = batch, {}
            for shard in shards:
                bucket: Any = (shard.buffers, shard.place and shard.place.bucket)
                batch = batch_of.get(bucket, last) if rule.piecewise else first
                here = members.setdefault(id(batch), (batch, {}))[1]
                if not shard.is_elsewhere:
                    here[index] = shard
                index += 1
            for batch, here in members.values():
                batch.groups.append(_BatchGroup(number, self.groups[number], here))
        return [*batches, last] if last.groups else batches


def _watched(groups: Sequence[_BatchGroup], streaming: Streaming | None) -> list[int]:
    """The shards that stages see after their batch, and not while their state is on the device."""
    shown = streaming.groups if streaming and streaming.watch else ()
    return [index for group in groups if group.offloaded not in shown for index in group.indices]


def _batched(buffers: Buffers, own: Container[object]) -> Iterator[list[tuple[Buffers, int]]]:
    limit = CPU_BATCH_ELEMENTS if buffers.device.type == "cpu" else DEVICE_BATCH_ELEMENTS
    batch, elements = [], 0
    # Buckets are numbered as backward fills them, and the next forward needs the last one first.
    for bucket, row_length in reversed(list(enumerate(buffers.weights.row_lengths))):
        if (buffers, bucket) in own:
            batch.append((buffers, bucket))
            elements += row_length
        if elements >= limit or (batch and not bucket):
            yield batch
            batch, elements = [], 0
