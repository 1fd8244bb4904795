"""Following a schedule of `torch.distributed.pipelining`, to know which backward is the last."""

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, cast

import torch

from gradkit.core import ArgumentError
from gradkit.core.internal import store_of, stores_of
from gradkit.grad_buffers.store import Store
from gradkit.grad_buffers.torch_private import (
    RUNS_MICROBATCHES,
    check_can_follow,
    is_schedule,
    local_stages,
    microbatches,
    runs_backward,
)


def attach_schedule(schedule: Any) -> None:
    """Makes the gradient buffers of a pipeline schedule's stages follow it. Call it once, on every rank.

    The buffers then reduce once a `schedule.step()`, during each stage's last backward, and not in every one.

    Args:
        schedule: Any schedule of `torch.distributed.pipelining`. Its stages may have buffers of their own,
            share some, or have none.
    """
    if not is_schedule(schedule):
        raise ArgumentError(
            f"attach_schedule takes a schedule of torch.distributed.pipelining, not {schedule!r}."
        )
    check_can_follow(schedule)
    if not isinstance(getattr(schedule, RUNS_MICROBATCHES), _Run):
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
        if not stores:
            return self._run(*args, **kwargs)
        ids = [set(map(id, stage.submod.parameters())) for stage in stages]
        followers = [_Follower(store, ids, microbatches(schedule)) for store in stores]
        divisors: dict[int, int] = {}  # by stage, once the schedule has asked to divide
        with ExitStack() as stack:
            for store in stores:
                store.intake.serve_schedule()
            for index, stage in enumerate(stages):
                own = [follower for follower in followers if index in follower.remaining]
                stack.enter_context(_following(stage, index, own, divisors))
                if own and isinstance(stage.submod, torch.nn.parallel.DistributedDataParallel):
                    # Or the forward that infers the shapes arms DDP for the first backward, which breaks it.
                    stack.enter_context(stage.submod.no_sync())
            result = self._run(*args, **kwargs)
        for store in stores if runs_backward(schedule) else ():  # torch divides after an evaluation too
            _divide(store, ids, divisors)
        return result


def _stores(stage: Any) -> list[Store]:
    return cast("list[Store]", stores_of(stage.submod.parameters()))


@torch.no_grad()
def _divide(store: Store, ids: Sequence[set[int]], divisors: dict[int, int]) -> None:
    """When all stages have sent theirs. One that several stages share is divided once, as is a loss's own."""
    by_parameter = {key: divisor for stage, divisor in divisors.items() for key in ids[stage]}
    of_stages, of_strays = set[int]().union(*ids), max(divisors.values(), default=1)
    for parameter in store.members.parameters:
        divisor = by_parameter.get(id(parameter), 1) if id(parameter) in of_stages else of_strays
        if divisor != 1 and parameter.grad is not None:
            parameter.grad.div_(divisor)


@contextmanager
def _following(
    stage: Any, index: int, followers: Sequence[_Follower], divisors: dict[int, int]
) -> Iterator[None]:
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

    def scale_grads(grad_scale_factor: int) -> None:
        divisors[index] = divisors.get(index, 1) * grad_scale_factor
        for parameter in stage.submod.parameters() if grad_scale_factor != 1 else ():
            if store_of(parameter) is None and parameter.grad is not None:
                parameter.grad.div_(grad_scale_factor)

    ours = {
        "scale_grads": scale_grads,
        "backward_one_chunk": backward_one_chunk,
        "backward_weight_one_chunk": functools.partial(followed, weights),
    }
    theirs = {name: vars(stage)[name] for name in ours.keys() & vars(stage).keys()}
    vars(stage).update(ours)
    try:
        yield
    finally:
        for name in ours:
            delattr(stage, name)
        vars(stage).update(theirs)
