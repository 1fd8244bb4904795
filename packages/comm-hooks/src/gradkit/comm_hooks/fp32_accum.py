"""fp32 accumulation and ZeRO for an unmodified DistributedDataParallel.

A hook alone cannot accumulate: DDP does not call it under `no_sync`, and then shows it a sum that was already
rounded to 16 bits. So gradient buffers take each gradient before DDP does, and the hook only tells them when.
"""

from collections.abc import Iterable

from torch import Tensor
from torch.futures import Future

from gradkit.comm_hooks.torch_private import GradBucket
from gradkit.core import ArgumentError
from gradkit.grad_buffers import GradBuffers
from gradkit.grad_buffers.internal import serve_ddp, sync_in_place_of


class Fp32AccumState:
    """Puts buffers (one, or several that share the model) under DDP's `no_sync`.

    The buffers alone reduce, with their own mesh, path and wire.
    """

    def __init__(self, buffers: GradBuffers | Iterable[GradBuffers]) -> None:
        self.buffers = list(buffers) if isinstance(buffers, Iterable) else [buffers]
        if not all(isinstance(each, GradBuffers) for each in self.buffers):
            raise ArgumentError(f"Fp32AccumState takes the model's GradBuffers, not {buffers!r}.")
        serve_ddp(self.buffers)


def fp32_accum_hook(state: Fp32AccumState, bucket: GradBucket) -> Future[Tensor]:
    """Lets the buffers reduce during this backward pass. DDP's own bucket is not sent."""
    if not isinstance(state, Fp32AccumState):
        raise ArgumentError(
            f"fp32_accum_hook's state is Fp32AccumState(buffers), not {type(state).__name__}."
        )
    return sync_in_place_of(bucket, state.buffers)
