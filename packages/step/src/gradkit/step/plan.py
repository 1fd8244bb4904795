"""The work of a step, laid out once: which shards share a batch, and which buckets are gathered after it.

A plan holds parameters and the buffers' own views, and nothing that a user can replace. Weights, gradients,
state and options are looked up at each step, and the prepared kernels notice what has moved.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from itertools import chain, compress
from operator import attrgetter, is_, itemgetter
from types import NoneType
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import increment_version

from gradkit.core import DtypeError
from gradkit.core.internal import Gradient, local_tensors, plain_gradients, stores_of
from gradkit.grad_buffers.internal import Buffers
from gradkit.step.loose import complete_gradients
from gradkit.step.rules.rule import Decided, Group, Options, Rule, Work
from gradkit.step.shard import Shard
from gradkit.step.state.description import State

# Buckets share a launch until a rank has this many elements of them. That is about 1 ms of a CPU core, and
# by its bandwidth 0.3 ms of an H100: a few times the Python of a launch, and little for a gather to wait.
CPU_BATCH_ELEMENTS = 1 << 20
DEVICE_BATCH_ELEMENTS = 1 << 25

Watch = Callable[[list[int]], AbstractContextManager[object]]  # surrounds the update of these shards

_PARAMS, _LOCAL, _LAYOUT = itemgetter("params"), attrgetter("local"), attrgetter("layout")


class _Run:
    """The shards of one group in one batch that this rank has elements of."""

    def __init__(self, group: int, rule: Rule, shards: Mapping[int, Shard]) -> None:
        self.group, self.update, self.indices = group, rule.prepare(), list(shards)
        self._shards = list(shards.values())
        self._parameters = [shard.parameter for shard in self._shards]
        self._sources = [shard.source for shard in self._shards]
        self._must_be_dense = not rule.takes_sparse and any(shard.buffers is None for shard in self._shards)

    def work(self, gradients: Sequence[Tensor | None], state: Mapping[Any, State]) -> Work:
        grads: list[Any] = list(map(gradients.__getitem__, self.indices))
        shards, parameters, sources = self._shards, self._parameters, self._sources
        if NoneType in set(map(type, grads)):
            has_one = [grad is not None for grad in grads]
            shards, parameters, sources, grads = (
                list[Any](compress(each, has_one)) for each in (shards, parameters, sources, grads)
            )
        if self._must_be_dense and set(map(_LAYOUT, grads)) - {torch.strided}:
            name = next(
                s.name for s, grad in zip(shards, grads, strict=True) if grad.layout is not torch.strided
            )
            raise DtypeError(
                f"{name} has a sparse gradient, which its optimizer does not take. Put it in GradBuffers, "
                "which make it dense, or in a group with optimizer_class=torch.optim.SparseAdam."
            )
        return Work(shards, local_tensors(sources), grads, list(map(state.__getitem__, parameters)))


class _Batch(NamedTuple):
    runs: list[_Run]
    buckets: list[tuple[Buffers, int]]


class Plan:
    def __init__(self, groups: Sequence[Group]) -> None:
        self.groups = groups
        self.shards = [shard for group in groups for shard in group.shards]
        self.group_numbers = [number for number, group in enumerate(groups) for _ in group.shards]
        self.parameters = [shard.parameter for shard in self.shards]
        self.buffers = buffers_among(self.shards)
        self.on_device = all(group.rule.on_device for group in groups)
        self._sizes = [len(group.shards) for group in groups]
        self._loose_indices = [index for index, shard in enumerate(self.shards) if shard.buffers is None]
        self.loose = [self.parameters[index] for index in self._loose_indices]  # those in no buffers
        self._buffered: list[Any] = [shard.place and shard.place.gradient for shard in self.shards]
        self._batches = self._make_batches()

    def is_current(self, param_groups: Sequence[Options]) -> bool:
        """False once parameters or buffers have come or gone, as when a framework builds those late."""
        listed = list(map(_PARAMS, param_groups))
        return (
            list(map(len, listed)) == self._sizes
            and all(map(is_, chain.from_iterable(listed), self.parameters))
            and not any(buffers.closed for buffers in self.buffers)
            and not stores_of(self.loose)
        )

    def gradients(self) -> list[Gradient]:
        """Finishes the reduction, and returns each shard's gradient."""
        for buffers in self.buffers:
            buffers.finish()
        loose = complete_gradients(self.loose)
        if not self.buffers:
            return list(loose)
        if all(all(buffers.used) for buffers in self.buffers):
            gradients = list(self._buffered)
        else:
            gradients = [shard.buffers and shard.buffers.gradient(shard.parameter) for shard in self.shards]
        for index, gradient in zip(self._loose_indices, loose, strict=True):
            gradients[index] = gradient
        return gradients

    def local_gradients(self) -> list[Tensor | None]:
        return plain_gradients(self.parameters) or list(map(_LOCAL, self.gradients()))

    def update(
        self,
        param_groups: Sequence[Options],
        state: Mapping[Any, State],
        gradients: Sequence[Tensor | None],
        decided: Decided,
        watch: Watch | None = None,
    ) -> None:
        """Each batch is updated, shown to the stages, and gathered while the next one is updated."""
        work = [[run.work(gradients, state) for run in batch.runs] for batch in self._batches]
        failure: Exception | None = None
        for (runs, buckets), works in zip(self._batches, work, strict=True):
            try:
                if failure is None:
                    with watch([index for run in runs for index in run.indices]) if watch else nullcontext():
                        for run, each in zip(runs, works, strict=True):
                            run.update(param_groups[run.group], each, decided)
            except Exception as error:  # the gathers go on, or ranks would hang or keep different weights
                failure = error
            for buffers, bucket in buckets:
                buffers.weights.gather(bucket)
        for buffers in self.buffers:
            buffers.weights.end_step()
        increment_version(
            [p for p, gradient in zip(self.parameters, gradients, strict=True) if gradient is not None]
        )
        if failure is not None:
            raise failure

    def _make_batches(self) -> list[_Batch]:
        """The same on all ranks that share the buffers. The last one has what needs no gather."""
        batches = [_Batch([], buckets) for buffers in self.buffers for buckets in _batched(buffers)]
        batch_of = {bucket: batch for batch in batches for bucket in batch.buckets}
        last, index = _Batch([], []), 0
        first = batches[0] if batches else last
        for number, (rule, shards, _) in enumerate(self.groups):
            members: dict[int, tuple[_Batch, dict[int, Shard]]] = {} if shards else {id(last): (last, {})}
            for shard in shards:
                bucket: Any = (shard.buffers, shard.place and shard.place.bucket)
                batch = batch_of.get(bucket, last) if rule.piecewise else first
                own = members.setdefault(id(batch), (batch, {}))[1]
                if not shard.is_elsewhere:
                    own[index] = shard
                index += 1
            for batch, own in members.values():
                batch.runs.append(_Run(number, rule, own))
        return [*batches, last] if last.runs else batches


def buffers_among(shards: Sequence[Shard]) -> list[Buffers]:
    return list(dict.fromkeys(shard.buffers for shard in shards if shard.buffers is not None))


def _batched(buffers: Buffers) -> Iterator[list[tuple[Buffers, int]]]:
    limit = CPU_BATCH_ELEMENTS if buffers.device.type == "cpu" else DEVICE_BATCH_ELEMENTS
    batch, elements = [], 0
    # Buckets are numbered as backward fills them, and the next forward needs the last one first.
    for bucket, row_length in reversed(list(enumerate(buffers.weights.row_lengths))):
        batch.append((buffers, bucket))
        elements += row_length
        if elements >= limit or not bucket:
            yield batch
            batch, elements = [], 0
