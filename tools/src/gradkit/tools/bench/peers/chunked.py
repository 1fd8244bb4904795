"""Arithmetic on mixed dtypes in plain torch, at its best on a CPU.

There, `fp32.add_(bf16)` first makes a whole fp32 copy. A chunk at a time, that copy stays in the cache.
"""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

# Adding 16M bf16 values took 48 ms at once, and in chunks of 32K, 64K and 256K it took 12, 10 and 7 ms.
CHUNK = 1 << 18


def chunks(*tensors: Tensor) -> Iterator[Sequence[Tensor]]:
    """Corresponding chunks of vectors of one length."""
    if tensors[0].numel() <= CHUNK:
        return iter([tensors])
    return zip(*(tensor.split(CHUNK) for tensor in tensors), strict=True)


class Widener:
    """Works on vectors through one reused fp32 buffer. A GPU widens in registers, and needs none."""

    def __init__(self, device: torch.device) -> None:
        self._buffer = torch.empty(CHUNK) if device.type == "cpu" else None

    def add_(self, total: Tensor, narrow: Tensor, alpha: float = 1.0) -> None:
        if self._buffer is None or narrow.dtype == total.dtype:
            total.add_(narrow, alpha=alpha)
            return
        for total_chunk, narrow_chunk in chunks(total, narrow):
            total_chunk.add_(self._buffer[: narrow_chunk.numel()].copy_(narrow_chunk), alpha=alpha)

    def add_cast_(self, out: Tensor, total: Tensor, narrow: Tensor) -> None:
        if self._buffer is None or narrow.dtype == total.dtype:
            torch.add(total, narrow, out=out)
            return
        for out_chunk, total_chunk, narrow_chunk in chunks(out, total, narrow):
            out_chunk.copy_(self._buffer[: narrow_chunk.numel()].copy_(narrow_chunk).add_(total_chunk))

    def sum_rows_(self, total: Tensor, rows: Sequence[Tensor], scale: float = 1.0) -> Tensor:
        """Overwrites `total`, and returns its sum of squares, taken while each chunk is in the cache."""
        pieces = [(total, *rows)] if self._buffer is None else chunks(total, *rows)
        squares = []
        for chunk, first, *others in pieces:
            chunk.copy_(first)
            for other in others:
                self.add_(chunk, other)
            if scale != 1:
                chunk.mul_(scale)
            squares.append(torch.dot(chunk, chunk))
        return torch.stack(squares).sum()
