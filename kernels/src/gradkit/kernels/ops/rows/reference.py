"""Packing and summing rows in plain torch."""

import functools
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from gradkit.kernels.backend import INT8_BLOCK, INT8_FRAME, INT8_FRAME_BYTES, compute_dtype, int8_bytes
from gradkit.kernels.reference.slices import for_storing, runs_of


class RowsReference:
    def sum_rows(
        self,
        dst: Tensor,
        rows: Tensor,
        own: Tensor | None,
        scale: float,
        overwrite: bool,
        *,
        squares: bool = True,
    ) -> Any:
        wide = compute_dtype(dst, rows)
        found = dst.new_zeros((), dtype=torch.float64) if squares else None
        with torch.no_grad():  # as a decorator it would hide `squares` from the caller
            received = [rows[0]] if rows.is_meta else list(rows)  # meta rows hold nothing to add
            each_row = received if own is None else [own, *received]
            for run in runs_of(dst):
                parts, target = (_values(row, run).to(wide) for row in each_row), dst[run]
                total = functools.reduce(torch.add, parts) * scale
                target.copy_(for_storing(total if overwrite else target.to(wide) + total, target))
                if found is not None:
                    found += target.double().square().sum()
        return found

    sum_int8 = sum_rows  # the rows' dtype tells them apart

    @torch.no_grad()
    def pack_int8(self, payload: Tensor, values: Tensor, scale: float, residual: Tensor | None) -> None:
        for run in runs_of(values):
            exact = values[run].float() * scale
            if residual is not None:
                exact += residual[run]
            blocks = pad(exact, (0, -len(exact) % INT8_FRAME)).view(-1, INT8_BLOCK)
            largest = blocks.abs().amax(1, keepdim=True)
            # A GPU would divide by a plain number by multiplying with its inverse.
            block_scales = largest / torch.full_like(largest, 127)
            finite = block_scales.isfinite()
            levels = (blocks / block_scales.masked_fill(block_scales == 0, 1.0)).round().clamp(-127, 127)
            levels.masked_fill_(~finite, 1.0)
            frames = _frames(payload, run)
            frames[:, :INT8_FRAME] = levels.to(torch.int8).view(torch.uint8).view(len(frames), -1)
            frames[:, INT8_FRAME:] = block_scales.view(len(frames), -1).view(torch.uint8)
            if residual is not None:
                lost = (blocks - levels * block_scales).masked_fill(~finite, 0.0)
                residual[run] = lost.view(-1)[: run.stop - run.start]


def _frames(payload: Tensor, run: slice) -> Tensor:
    return payload[int8_bytes(run.start) : int8_bytes(run.stop)].view(-1, INT8_FRAME_BYTES)


def _values(row: Tensor, run: slice) -> Tensor:
    """A slice of a row of floats, or of int8 frames if it holds bytes."""
    if row.dtype != torch.uint8:
        return row[run]
    frames = _frames(row, run)
    levels = frames[:, :INT8_FRAME].view(torch.int8).float().reshape(-1, INT8_BLOCK)
    block_scales = frames[:, INT8_FRAME:].contiguous().view(torch.float32).reshape(-1, 1)
    return (levels * block_scales).view(-1)[: run.stop - run.start]
