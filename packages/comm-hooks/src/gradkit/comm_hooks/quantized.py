"""The int8 hook."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.futures import Future

from gradkit.comm_hooks.buckets import reduce_bucket, shared_transport
from gradkit.comm_hooks.feedback import Feedback
from gradkit.comm_hooks.torch_private import GradBucket
from gradkit.core import ArgumentError
from gradkit.core.internal import Team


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

    def _reduce(self, bucket: GradBucket) -> Future[Tensor]:
        values, scale = bucket.buffer(), 1 / dist.get_world_size(self.group)
        transport = shared_transport(self.group, values, torch.int8)
        # DDP rebuilds its buckets, after which an index stands for other parameters.
        residuals = self._feedback.residuals(bucket.index(), [id(each) for each in bucket.parameters()])
        reduction = transport.all_reduce(values, scale=scale, residuals=residuals)
        self._feedback.record(bucket.index(), reduction, Team.alone())
        return reduction.as_future(values)


def quantized_hook(state: QuantizedState, bucket: GradBucket) -> Future[Tensor]:
    """Averages with block-scaled int8 on the wire. What rounding loses is sent with the next step."""
    if not isinstance(state, QuantizedState):
        raise ArgumentError(f"quantized_hook's state is a QuantizedState(group), not {type(state).__name__}.")
    if bucket.buffer().is_sparse:
        return reduce_bucket(state.group, bucket, wire=None)
    return state._reduce(bucket)
