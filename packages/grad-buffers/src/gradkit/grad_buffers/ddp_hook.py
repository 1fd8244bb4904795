"""What a communication hook does for buffers under DDP."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.futures import Future

from gradkit.core import ArgumentError
from gradkit.grad_buffers.buffers import GradBuffers, store_behind


def serve_ddp(buffers: Sequence[GradBuffers]) -> None:
    """From now on, only a backward pass that calls the hook communicates."""
    for each in buffers:
        store_behind(each).intake.serve_ddp()


def sync_in_place_of(bucket: Any, buffers: Sequence[GradBuffers]) -> Future[Tensor]:
    """Lets the buffers reduce during this backward pass. DDP's own bucket is not sent."""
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
