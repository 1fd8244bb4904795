"""The int8 hook, and the error feedback that it shares with FSDP's."""

from collections.abc import Hashable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.futures import Future

from gradkit.comm_hooks.reducing import reduce_bucket, shared_transport
from gradkit.comm_hooks.torch_private import GradBucket
from gradkit.core import ArgumentError, Residuals
from gradkit.core.internal import Pending, Team, clear_residuals_if, gather_values
from gradkit.kernels.internal import refuse_capture


class Feedback:
    """The residuals of each piece. A pass in which any piece overflowed clears them all.

    The finite values of such a pass are huge, and so is what their rounding left. Neither DDP nor FSDP says
    when a pass is over, so it is taken to be when a piece comes for the second time.
    """

    def __init__(self) -> None:
        self._residuals: dict[Hashable, tuple[object, Residuals]] = {}
        self._this_pass: dict[Hashable, tuple[Pending[Tensor | None], Team]] = {}

    def residuals(self, piece: Hashable, contents: object = None) -> Residuals:
        """Those of `piece`, which start from zero whenever its `contents` change."""
        refuse_capture(
            "A replay of an int8 hook would not see that the pass before it overflowed. Use a 16-bit wire, "
            "or GradBuffers with wire=torch.int8."
        )
        if piece in self._this_pass:
            self._end_pass()
        if piece not in self._residuals or self._residuals[piece][0] != contents:
            self._residuals[piece] = contents, Residuals()
        return self._residuals[piece][1]

    def record(self, piece: Hashable, reduction: Pending[Tensor | None], holders: Team) -> None:
        """`holders` are the ranks that each get a different shard of the result."""
        self._this_pass[piece] = reduction, holders

    def _end_pass(self) -> None:
        reductions, self._this_pass = self._this_pass, {}
        by_holders: dict[Team, list[Tensor]] = {}
        for reduction, holders in reductions.values():
            if (squares := reduction.wait()) is not None:
                by_holders.setdefault(holders, []).append(squares)
        totals = [gather_values(team, torch.stack(each).sum()).sum() for team, each in by_holders.items()]
        if totals:
            overflowed = ~torch.stack(totals).sum().isfinite()
            clear_residuals_if(overflowed, [residuals for _, residuals in self._residuals.values()])


class QuantizedState:
    """The group to average over, and what error feedback still owes: 4 + 4/N bytes a parameter.

    An overflow clears the residuals on every rank. Each model needs a state of its own.
    """

    def __init__(self, group: dist.ProcessGroup | None = None) -> None:
        if group is not None and not isinstance(group, dist.ProcessGroup):
            raise ArgumentError(f"QuantizedState takes a process group or None, not {type(group).__name__}.")
        self.group = group
        self._feedback = Feedback()

    def reset(self) -> None:
        """Forgets the residuals. Call it after loading a checkpoint or setting the loss scale."""
        self._feedback = Feedback()

    def __reduce__(self) -> tuple[Any, ...]:
        # DDP keeps its hooks' states, so copying or pickling it comes here. A copy owes nothing.
        return type(self), (None if self.group is dist.group.WORLD else self.group,)


def quantized_hook(state: QuantizedState, bucket: GradBucket) -> Future[Tensor]:
    """Averages with block-scaled int8 on the wire. What rounding loses is sent with the next step."""
    if not isinstance(state, QuantizedState):
        raise ArgumentError(f"quantized_hook's state is a QuantizedState(group), not {type(state).__name__}.")
    if bucket.buffer().is_sparse:
        return reduce_bucket(state.group, bucket, wire=None)
    values, scale = bucket.buffer(), 1 / dist.get_world_size(state.group)
    transport = shared_transport(state.group, values, torch.int8)
    # DDP rebuilds its buckets, after which an index stands for other parameters.
    residuals = state._feedback.residuals(bucket.index(), [id(each) for each in bucket.parameters()])
    reduction = transport.all_reduce(values, scale=scale, residuals=residuals)
    state._feedback.record(bucket.index(), reduction, Team.alone())
    return reduction.as_future(values)
