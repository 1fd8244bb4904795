"""Following a schedule of `torch.distributed.pipelining`, to know which backward is the last."""

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from gradkit.core import ArgumentError
from gradkit.core.internal import store_of
from gradkit.grad_buffers.grad.backward import Backward
from gradkit.grad_buffers.reduce.progress import Phase
from gradkit.grad_buffers.torch_private import (
    RUNS_MICROBATCHES,
    check_can_follow,
    is_schedule,
    local_stages,
    microbatches,
    runs_backward,
)
from gradkit.kernels.internal import untraced

_Find = Callable[[Iterable[Tensor]], list[Backward]]  # those of the buffers that hold any of some parameters


def follow_schedule(schedule: Any, find: _Find) -> None:
    if not is_schedule(schedule):
        raise ArgumentError(
            f"attach_schedule takes a schedule of torch.distributed.pipelining, not {schedule!r}."
        )
    check_can_follow(schedule)
    if not isinstance(getattr(schedule, RUNS_MICROBATCHES), _Run):
        setattr(schedule, RUNS_MICROBATCHES, _Run(schedule, find))
    for stage in local_stages(schedule):
        for backward in find(stage.submod.parameters()):
            backward.is_scheduled = True


class _Follower:
    """One set of buffers during one step of a schedule. Stages go by their index among this rank's."""

    def __init__(self, backward: Backward, parameter_ids: Sequence[set[int]], count: int) -> None:
        self._backward, self._reduction, self._parameter_ids = backward, backward.reduction, parameter_ids
        backward.is_scheduled = True
        by_bucket = [[id(member.parameter) for member in each.members] for each in self._reduction.buckets]
        own = {key for keys in by_bucket for key in keys}
        # For each stage that has some of these parameters, the backward passes still to come.
        self.remaining = {stage: count for stage, ids in enumerate(parameter_ids) if not own.isdisjoint(ids)}
        self._strays = own.difference(*parameter_ids)  # such as the loss's own, which any pass may reach
        self._reachable, self._first_bucket = dict[int, list[set[int]]](), dict[int, int]()
        for stage in self.remaining:
            ids = parameter_ids[stage] | self._strays
            self._reachable[stage] = [{at for at, key in enumerate(keys) if key in ids} for keys in by_bucket]
            self._first_bucket[stage] = next(at for at, found in enumerate(self._reachable[stage]) if found)

    @contextmanager
    def around_backward(self, stage: int, early: bool) -> Iterator[None]:
        """Buckets leave if no later pass will reach them: with `early`, before this one is over.

        The stage may also set `.grad` by hand.
        """
        backward, progress, end = self._backward, self._reduction.progress, len(self._reduction.buckets)
        self.remaining[stage] -= 1
        if not (sends_each_pass := self._reduction.settings.shards_accumulator):
            end = min([end, *(self._first_bucket[each] for each, left in self.remaining.items() if left > 0)])
        syncs = backward.syncing or sends_each_pass
        with torch.no_grad():
            backward.grads.notice()
            backward.grads.drop_spent()
            if end and syncs:
                backward.open_round()
        progress.end_bucket, backward.intake.reachable = end if early else 0, self._reachable[stage]
        try:
            yield
        finally:
            progress.end_bucket, backward.intake.reachable = 0, None
        self._after_backward(end, syncs)

    @untraced
    @torch.no_grad()
    def _after_backward(self, end: int, syncs: bool) -> None:
        reduction = self._reduction
        self._backward.grads.notice()
        while reduction.progress.phase is Phase.SENDING and reduction.progress.next_bucket < end:
            reduction.send_next()
        if ends_round := syncs and end == len(reduction.buckets):
            reduction.end_round()
        for bucket in reduction.buckets:
            bucket.accumulate()
        self._backward.note_pass(syncs=ends_round)

    @torch.no_grad()
    def divide(self, divisors: dict[int, int]) -> None:
        """When all stages have sent theirs. One that several share is divided once, as is a loss's own."""
        by_parameter = dict.fromkeys(self._strays, max(divisors.values(), default=1))
        for stage, divisor in divisors.items():
            by_parameter.update(dict.fromkeys(self._parameter_ids[stage], divisor))
        for parameter in self._reduction.members.parameters:
            if (divisor := by_parameter.get(id(parameter), 1)) != 1 and parameter.grad is not None:
                parameter.grad.div_(divisor)


class _Run:
    """Stands in for the schedule's loop over microbatches."""

    def __init__(self, schedule: Any, find: _Find) -> None:
        self._schedule, self._run, self._find = schedule, getattr(schedule, RUNS_MICROBATCHES), find

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        stages, count = local_stages(self._schedule), microbatches(self._schedule)
        parameters = [list(stage.submod.parameters()) for stage in stages]
        ids = [set(map(id, each)) for each in parameters]
        # Found anew each time, since buffers may be closed and built again.
        followers = [_Follower(each, ids, count) for each in self._find(chain.from_iterable(parameters))]
        if not followers:
            return self._run(*args, **kwargs)
        divisors: dict[int, int] = {}  # by stage, once the schedule has asked to divide
        with ExitStack() as stack:
            for index, stage in enumerate(stages):
                own = [follower for follower in followers if index in follower.remaining]
                stack.enter_context(_following(stage, index, own, divisors))
                if own and isinstance(stage.submod, torch.nn.parallel.DistributedDataParallel):
                    # Or the forward that infers the shapes arms DDP for the first backward, which breaks it.
                    stack.enter_context(stage.submod.no_sync())
            result = self._run(*args, **kwargs)
        if runs_backward(self._schedule):  # torch divides after an evaluation too
            for follower in followers:
                follower.divide(divisors)
        return result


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
                stack.enter_context(follower.around_backward(index, early=stage.dw_builder is None))
            return backward(*args, **kwargs)

    def backward_one_chunk(
        bwd_chunk_id: int, loss: Any = None, full_backward: bool = True, *args: Any, **kwargs: Any
    ) -> Any:
        backward = functools.partial(whole_or_inputs, bwd_chunk_id, loss, full_backward, *args, **kwargs)
        return followed(backward) if full_backward else backward()

    def scale_grads(grad_scale_factor: int) -> None:
        divisors[index] = divisors.get(index, 1) * grad_scale_factor
        if grad_scale_factor != 1:
            for parameter in stage.submod.parameters():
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
