"""The int8 hook."""

import torch
import torch.distributed as dist
from torch import Tensor
from torch.futures import Future

from gradkit.comm_hooks.buckets import real_values, reduce_bucket, shared_transport
from gradkit.core.transport.lanes import Pending
from gradkit.core.transport.wires import Residuals, clear_residuals_if
from gradkit.kernels.errors import ArgumentError


class QuantizedState:
    """The group to average over, and what error feedback still owes: 4 + 4/N bytes a parameter.

    An overflow clears the residuals on every rank. Each model needs a state of its own.
    """

    def __init__(self, group: dist.ProcessGroup | None = None) -> None:
        self.group = group
        # By bucket index. DDP rebuilds its buckets, so each records whose gradients it is for.
        self._residuals: dict[int, tuple[list[int], Residuals]] = {}
        self._this_step: dict[int, Pending[Tensor | None]] = {}

    def reset(self) -> None:
        """Forgets the residuals. Call it after loading a checkpoint or setting the loss scale."""
        self._residuals.clear()

    def _reduce(self, bucket: dist.GradBucket) -> Future[Tensor]:
        if bucket.index() in self._this_step:
            self._end_step()
        parameters = [id(parameter) for parameter in bucket.parameters()]
        if bucket.index() not in self._residuals or self._residuals[bucket.index()][0] != parameters:
            self._residuals[bucket.index()] = parameters, Residuals()
        values, scale = real_values(bucket.buffer()), 1 / dist.get_world_size(self.group)
        transport = shared_transport(self.group, values, torch.int8)
        pending = transport.all_reduce(values, scale=scale, residuals=self._residuals[bucket.index()][1])
        self._this_step[bucket.index()] = pending
        return pending.as_future(bucket.buffer())

    def _end_step(self) -> None:
        # The finite values of a step that overflowed are huge, and so is what their rounding left.
        squares = [total for pending in self._this_step.values() if (total := pending.wait()) is not None]
        self._this_step.clear()
        if squares:
            overflowed = ~torch.stack(squares).sum().isfinite()
            clear_residuals_if(overflowed, [residuals for _, residuals in self._residuals.values()])


def quantized_hook(state: QuantizedState, bucket: dist.GradBucket) -> Future[Tensor]:
    """Averages with block-scaled int8 on the wire. What rounding loses is sent with the next step."""
    if not isinstance(state, QuantizedState):
        raise ArgumentError(f"quantized_hook's state is a QuantizedState(group), not {type(state).__name__}.")
    if bucket.buffer().is_sparse:
        return reduce_bucket(state.group, bucket, wire=None)
    return state._reduce(bucket)
