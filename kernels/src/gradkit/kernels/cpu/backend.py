"""Hands tensors and scalars to the loops."""

import ctypes
import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gradkit.kernels.backend import AdamWSettings, AdamWTensors, Scalar, compute_dtype
from gradkit.kernels.column import Column
from gradkit.kernels.cpu import adamw, elementwise, power_sums
from gradkit.kernels.cpu import rows as row_loops
from gradkit.kernels.cpu.spans import SPAN_ELEMENTS, Loop
from gradkit.kernels.cpu.threads import run

# An output this large has left a core's cache before it is read again, so it is written straight to memory.
STREAMING_BYTES = 4 << 20

_C_TYPES: dict[torch.dtype, Any] = {
    torch.float32: ctypes.c_float,
    torch.float64: ctypes.c_double,
    torch.bool: ctypes.c_bool,
}


class CpuBackend:
    """Numba loops over the tensors' own memory."""

    name = "cpu"
    uses_only_addresses = True  # so a prepared call may pass tensors that are empty, or dense in any order

    def serves(self, device: torch.device) -> bool:
        return device.type == "cpu"

    def accumulate(
        self, dst: Sequence[Tensor], src: Sequence[Tensor], scale: Scalar, overwrite: bool
    ) -> None:
        operand = _operand(scale, dst[0], src[0])
        if overwrite:
            run(elementwise.cast, dst, [src], operand, _outgrows_cache(dst))
        else:
            run(elementwise.accumulate, dst, [src], operand)

    def add_cast(
        self, dst: Sequence[Tensor], first: Sequence[Tensor], second: Sequence[Tensor], scale: Scalar
    ) -> None:
        run(
            elementwise.add_cast,
            dst,
            [first, second],
            _operand(scale, dst[0], first[0], second[0]),
            _outgrows_cache(dst),
        )

    def scale(self, tensors: Sequence[Tensor], factor: Scalar) -> None:
        operand = _operand(factor, tensors[0])
        if operand != 1:
            run(elementwise.scale, tensors, [], operand)

    def power_sums(self, groups: Sequence[Sequence[Tensor]], p: float) -> Tensor:
        tensors = groups[0] if len(groups) == 1 else list(itertools.chain.from_iterable(groups))
        spans = [-sum([-length // SPAN_ELEMENTS for length in Column.of(group).lengths]) for group in groups]
        sums = np.empty((sum(spans), 2))
        run(power_sums.loop_for(p, tensors[0].dtype == torch.float64), tensors, [], float(p), sums)
        return torch.from_numpy(sums if len(sums) == len(groups) else _merge_spans(sums, spans, p))

    def sum_rows(
        self, dst: Tensor, rows: Tensor, own: Tensor | None, scale: float, overwrite: bool
    ) -> Tensor:
        return _sum(row_loops.sum_rows, dst, rows, own, scale, overwrite)

    def pack_int8(self, payload: Tensor, values: Tensor, scale: float, residual: Tensor | None) -> None:
        others = [[payload], None if residual is None else [residual]]
        run(row_loops.pack_int8, [values], others, _operand(scale, values))

    def sum_int8(
        self, dst: Tensor, rows: Tensor, own: Tensor | None, scale: float, overwrite: bool
    ) -> Tensor:
        return _sum(row_loops.sum_int8, dst, rows, own, scale, overwrite)

    def adamw(
        self, tensors: AdamWTensors, settings: AdamWSettings, factor: Scalar, skip: Tensor | None
    ) -> None:
        if skip is not None and _read(skip):
            return
        state = [tensors.masters, tensors.exp_avgs, tensors.exp_avg_sqs, tensors.max_exp_avg_sqs]
        signed = _operand(-_read(factor) if settings.maximize else factor, tensors.weights[0])
        numbers = (_read(settings.lr), settings.beta1, settings.beta2, settings.eps, settings.weight_decay)
        others = [*state, tensors.grads, tensors.steps]
        run(adamw.adamw, tensors.weights, others, signed, tuple(map(float, numbers)))


def _outgrows_cache(outputs: Sequence[Tensor]) -> bool:
    return sum(Column.of(outputs).lengths) * outputs[0].element_size() >= STREAMING_BYTES


def _read(scalar: Scalar) -> float:
    """Reads through the address, so that code which counts or forbids waits for a device sees none."""
    if isinstance(scalar, Tensor):
        return float(_C_TYPES[scalar.dtype].from_address(scalar.data_ptr()).value)
    return scalar


def _operand(scalar: Scalar, *tensors: Tensor) -> np.float32 | np.float64:
    """The scalar in the dtype of arithmetic on the tensors."""
    if compute_dtype(*tensors) == torch.float64:
        return np.float64(_read(scalar))
    return np.float32(ctypes.c_float(_read(scalar)).value)  # NumPy's own rounding warns on overflow


def _sum(loop: Loop, dst: Tensor, rows: Tensor, own: Tensor | None, scale: float, overwrite: bool) -> Tensor:
    squares = np.empty(-(-dst.numel() // SPAN_ELEMENTS))
    first, offsets = rows if own is None else own, (int(own is None), rows.shape[0], rows.stride(0))
    run(
        loop,
        [dst],
        [[first], [rows]],
        offsets,
        _operand(scale, dst, rows),
        (bool(overwrite), _outgrows_cache([dst])),
        squares,
    )
    with np.errstate(all="ignore"):
        return torch.from_numpy(np.asarray(squares.sum()))


def _merge_spans(sums: Any, spans: list[int], p: float) -> Any:
    """As `merge_power_sums`, for consecutive runs of `spans[i]` rows."""
    firsts = [0, *itertools.accumulate(spans[:-1])]
    scales, totals = sums.T
    with np.errstate(all="ignore"):
        if math.isinf(p):
            scale = (np.maximum if p > 0 else np.minimum).reduceat(scales, firsts)
        elif (scales == 1).all():
            scale = scales[: len(spans)]
        else:
            scales[totals == 0] = 0.0  # the scale of a span of zeros must not drown a tiny one
            scale = np.maximum.reduceat(scales, firsts)
            scale[scale == 0] = 1.0
            totals = totals * (scales / scale.repeat(spans)) ** p
        return np.stack([scale, np.add.reduceat(totals, firsts)], 1)
