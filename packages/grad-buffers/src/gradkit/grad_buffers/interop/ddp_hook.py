"""What gradkit's other packages need to put buffers under DDP."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.futures import Future

from gradkit.core import ArgumentError
from gradkit.grad_buffers.buffers import GradBuffers, store_behind
from gradkit.grad_buffers.interop.ddp import take_over


def reduce_for(ddp: Any, buffers: GradBuffers) -> None:
    """Until they close, the DDP keeps no gradients and sends none."""
    store = store_behind(buffers)
    take_over(ddp, [store.intake])
    store.before_forward.remove_if_needless()


def serve_ddp(buffers: Sequence[GradBuffers]) -> None:
    """From now on, only a backward pass that DDP would reduce communicates."""
    for each in buffers:
        store_behind(each).intake.is_hooked_into_ddp = True


def sync_in_place_of(bucket: Any, buffers: Sequence[GradBuffers]) -> Future[Tensor]:
    """For a DDP that the buffers have not found in a forward, so that its reducer still runs."""
    intakes = [store_behind(each).intake for each in buffers]
    for parameter in bucket.parameters():
        if not any(intake.serves(parameter) for intake in intakes):
            raise ArgumentError(
                f"DDP has a parameter of shape {tuple(parameter.shape)} that is in none of the hook's "
                "buffers, so nothing would reduce it. Build the buffers from the whole model."
            )
    for intake in intakes:
        intake.sync_this_backward()
    untouched: Future[Tensor] = Future()
    untouched.set_result(bucket.buffer())
    return untouched
