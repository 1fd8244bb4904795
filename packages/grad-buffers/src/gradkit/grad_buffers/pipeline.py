"""Following a schedule of `torch.distributed.pipelining`: its divisor, and which backward is the last."""

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, cast

import torch

from gradkit.core import ArgumentError, StateError
from gradkit.core.internal import stores_of, warn_caller
from gradkit.grad_buffers.schedule_watch import attached, divided_by, watch_schedules
from gradkit.grad_buffers.store import Store
from gradkit.grad_buffers.torch_private import (
    RUNS_MICROBATCHES,
    gradient_divisor,
    local_stages,
    microbatches,
    pipeline_classes,
    runs_backward,
)


def attach_schedule(schedule: Any) -> None:
    """Makes the gradient buffers of a pipeline schedule's stages follow it. Call it once, on every rank.

    The buffers then divide by the microbatches if the schedule has `scale_grads`, and reduce once a
    `schedule.step()`, during each stage's last backward. They also take the weight gradients that zero-bubble
    schedules add to `.grad` by hand, so that those too accumulate in fp32.

    Args:
        schedule: Any schedule of `torch.distributed.pipelining`. Its stages may have buffers of their own,
            share some, or have none.
    """
    if not isinstance(schedule, pipeline_classes()[0]):
        raise ArgumentError(
            f"attach_schedule takes a schedule of torch.distributed.pipelining, not {schedule!r}."
        )
    watch_schedules()
    if schedule not in attached:
        attached.add(schedule)
        setattr(schedule, RUNS_MICROBATCHES, _Run(schedule))
    for stage in local_stages(schedule):
        for store in _stores(stage):
            store.intake.serve_schedule()


class _Follower:
    """One set of buffers during one step of a schedule. Stages go by their index among this rank's."""

    def __init__(self, store: Store, parameter_ids: Sequence[set[int]], count: int) -> None:
        self._store = store
        places = [[id(member.parameter) for member in bucket.members] for bucket in store.buckets]
        own = {key for keys in places for key in keys}
        # For each stage that has some of these parameters, the backward passes still to come.
        self.remaining = {stage: count for stage, ids in enumerate(parameter_ids) if not own.isdisjoint(ids)}
        strays = own.difference(*parameter_ids)  # such as the loss's own, which any pass may reach
        self._reachable = {
            stage: [
                {at for at, key in enumerate(keys) if key in parameter_ids[stage] or key in strays}
                for keys in places
            ]
            for stage in self.remaining
        }
        self._first_bucket = {
            stage: next(index for index, positions in enumerate(reachable) if positions)
            for stage, reachable in self._reachable.items()
        }

    def backward(self, stage: int, early: bool) -> Any:
        self.remaining[stage] -= 1
        unfinished = (self._first_bucket[each] for each, left in self.remaining.items() if left > 0)
        complete = min(unfinished, default=len(self._store.buckets))
        return self._store.intake.scheduled_pass(self._reachable[stage], complete, early)


class _Run:
    """Stands in for the schedule's loop over microbatches."""

    def __init__(self, schedule: Any) -> None:
        self._schedule, self._run = schedule, getattr(schedule, RUNS_MICROBATCHES)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        schedule = self._schedule
        stages = local_stages(schedule)
        # Found anew each time, since buffers may be closed and built again.
        stores = list(dict.fromkeys(store for stage in stages for store in _stores(stage)))
        if not (stores and runs_backward(schedule)):
            return self._run(*args, **kwargs)
        divisor = gradient_divisor(schedule)
        for store in stores:
            store.progress.check_open("The pipeline's model")
        if divisor != 1 and any(any(store.used) for store in stores):
            warn_caller(
                f"The buffers already hold gradients, and this schedule divides those by {divisor} too, as "
                "it does `.grad` in torch. To accumulate over several steps of a schedule, give it "
                f"scale_grads=False and the buffers scale=1/{divisor}."
            )
        ids = [set(map(id, stage.submod.parameters())) for stage in stages]
        followers = [_Follower(store, ids, microbatches(schedule)) for store in stores]
        with ExitStack() as stack:
            for store in stores:
                stack.enter_context(_dividing(store, divisor))
            for index, stage in enumerate(stages):
                own = [follower for follower in followers if index in follower.remaining]
                stack.enter_context(_following(stage, index, own, divisor))
                if own and isinstance(stage.submod, torch.nn.parallel.DistributedDataParallel):
                    # Or the forward that infers the shapes arms DDP for the first backward, which breaks it.
                    stack.enter_context(stage.submod.no_sync())
            return self._run(*args, **kwargs)


def _stores(stage: Any) -> list[Store]:
    return cast("list[Store]", stores_of(stage.submod.parameters()))


@contextmanager
def _dividing(store: Store, divisor: int) -> Iterator[None]:
    """Divides all that the buffers hold by the end of the block. The usual step pays no pass for it."""
    store.intake.serve_schedule()
    if divisor == 1:
        yield
        return
    # The factor is applied in packing, or with nothing to pack in accumulating. The rest takes a pass.
    packs, factor = store.reduction.communicates, 1 / divisor
    store.intake.add(store.intake.drain())
    store.reduction.scale_sent(factor)
    if not packs:
        _scale_unsent(store, factor)
    for bucket in store.buckets:
        bucket.factor = factor
    try:
        yield
        if packs:
            _scale_unsent(store, factor)
    finally:
        for bucket in store.buckets:
            bucket.factor = 1.0


@torch.no_grad()
def _scale_unsent(store: Store, factor: float) -> None:
    for bucket in store.buckets:
        bucket.scale_unsent(factor)


@contextmanager
def _following(stage: Any, index: int, followers: Sequence[_Follower], divisor: int) -> Iterator[None]:
    """Surrounds each backward of the stage that yields weight gradients. Other schedules may share it."""
    whole_or_inputs, weights = stage.backward_one_chunk, stage.backward_weight_one_chunk

    def followed(backward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with ExitStack() as stack:
            for follower in followers:
                # A user's `dw_builder` adds gradients after autograd's pass, so no bucket is full before.
                stack.enter_context(follower.backward(index, early=stage.dw_builder is None))
            return backward(*args, **kwargs)

    def backward_one_chunk(
        bwd_chunk_id: int, loss: Any = None, full_backward: bool = True, *args: Any, **kwargs: Any
    ) -> Any:
        backward = functools.partial(whole_or_inputs, bwd_chunk_id, loss, full_backward, *args, **kwargs)
        return followed(backward) if full_backward else backward()

    ours = {
        "backward_one_chunk": backward_one_chunk,
        "backward_weight_one_chunk": functools.partial(followed, weights),
    }
    theirs = {name: vars(stage)[name] for name in ours.keys() & vars(stage).keys()}
    vars(stage).update(ours)
    divided_by[id(stage)] = 1
    try:
        yield
    finally:
        actual = divided_by.pop(id(stage))
        for name in ours:
            delattr(stage, name)
        vars(stage).update(theirs)
    if followers and actual != divisor:
        raise StateError(
            f"This schedule divided the `.grad` of stage {stage.stage_index} by {actual}, but the buffers "
            f"expected {divisor} and divided by that. Discard this step, give the schedule "
            "scale_grads=False, and scale with the buffers' scale=."
        )
