"""Arithmetic on mixed dtypes in plain torch, at its best on a CPU.

There, `fp32.add_(bf16)` first makes a whole fp32 copy. A run at a time, that copy stays in the cache.
"""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

# Adding 16M bf16 values took 48 ms at once, and in runs of 32K, 64K and 256K it took 12, 10 and 7 ms.
RUN = 1 << 18


def runs(*tensors: Tensor) -> Iterator[Sequence[Tensor]]:
    """Corresponding runs of vectors of one length."""
    if tensors[0].numel() <= RUN:
        return iter([tensors])
    return zip(*(tensor.split(RUN) for tensor in tensors), strict=True)


class Widener:
    """Works on vectors through one reused fp32 buffer. A GPU widens in registers, and needs none."""

    def __init__(self, device: torch.device) -> None:
        self._buffer = torch.empty(RUN) if device.type == "cpu" else None

    def add_(self, total: Tensor, narrow: Tensor, alpha: float = 1.0) -> None:
        if self._buffer is None or narrow.dtype == total.dtype:
            total.add_(narrow, alpha=alpha)
            return
        for total_run, narrow_run in runs(total, narrow):
            total_run.add_(self._buffer[: narrow_run.numel()].copy_(narrow_run), alpha=alpha)

    def add_cast_(self, out: Tensor, total: Tensor, narrow: Tensor) -> None:
        if self._buffer is None or narrow.dtype == total.dtype:
            torch.add(total, narrow, out=out)
            return
        for out_run, total_run, narrow_run in runs(out, total, narrow):
            out_run.copy_(self._buffer[: narrow_run.numel()].copy_(narrow_run).add_(total_run))

    def sum_rows_(self, total: Tensor, rows: Sequence[Tensor], scale: float = 1.0) -> Tensor:
        """Overwrites `total`, and returns its sum of squares, taken while each run is in the cache."""
        squares = []
        for run, first, *others in [(total, *rows)] if self._buffer is None else runs(total, *rows):
            run.copy_(first)
            for other in others:
                self.add_(run, other)
            if scale != 1:
                run.mul_(scale)
            squares.append(torch.dot(run, run))
        return torch.stack(squares).sum()
