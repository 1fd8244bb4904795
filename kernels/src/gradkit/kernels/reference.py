"""The kernels in plain torch: for any device, and the definition that the other back ends follow."""

import math
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor
from torch.nn.functional import pad

from gradkit.kernels.backend import (
    INT8_BLOCK,
    INT8_FRAME,
    INT8_FRAME_BYTES,
    AdamWSettings,
    AdamWTensors,
    Scalar,
    compute_dtype,
    int8_bytes,
)
from gradkit.kernels.launches import SLICE_ELEMENTS
from gradkit.kernels.power_sum import merge_power_sums


class ReferenceBackend:
    """All of `Backend` in plain torch, on slices so small that no temporary is the size of a gradient."""

    name = "reference"

    @torch.no_grad()
    def accumulate(
        self, dst: Sequence[Tensor], src: Sequence[Tensor], scale: Scalar, overwrite: bool
    ) -> None:
        wide = compute_dtype(dst[0], src[0])
        for target, source in _slices(dst, src):
            value = source.to(wide) * _as(scale, wide)
            target.copy_(value if overwrite else target.to(wide) + value)

    @torch.no_grad()
    def add_cast(
        self, dst: Sequence[Tensor], first: Sequence[Tensor], second: Sequence[Tensor], scale: Scalar
    ) -> None:
        wide = compute_dtype(dst[0], first[0], second[0])
        for target, left, right in _slices(dst, first, second):
            target.copy_((left.to(wide) + right.to(wide)) * _as(scale, wide))

    @torch.no_grad()
    def scale(self, tensors: Sequence[Tensor], factor: Scalar) -> None:
        # Plain torch cannot skip work on a device value without the host reading it.
        if isinstance(factor, Tensor) or factor != 1:
            wide = compute_dtype(tensors[0])
            for (target,) in _slices(tensors):
                target.copy_(target.to(wide) * _as(factor, wide))

    @torch.no_grad()
    def power_sums(self, groups: Sequence[Sequence[Tensor]], p: float) -> Tensor:
        parts = [torch.stack([_power_sum(values, p) for (values,) in _slices(group)]) for group in groups]
        return torch.stack([merge_power_sums(sums, p) for sums in parts])

    @torch.no_grad()
    def sum_rows(
        self, dst: Tensor, rows: Tensor, own: Tensor | None, scale: float, overwrite: bool
    ) -> Tensor:
        wide = compute_dtype(dst, rows)
        squares = dst.new_zeros((), dtype=torch.float64)
        for start, stop in _ranges(dst):
            first, *others = (row[start:stop] for row in _each_row(rows, own))
            total = first.to(wide)
            for row in others:
                total = total + row.to(wide)
            squares += _store_sum(dst[start:stop], total * scale, overwrite)
        return squares

    @torch.no_grad()
    def pack_int8(self, payload: Tensor, values: Tensor, scale: float, residual: Tensor | None) -> None:
        for start, stop in _ranges(values):
            exact = values[start:stop].float() * scale
            if residual is not None:
                exact += residual[start:stop]
            blocks = pad(exact, (0, -len(exact) % INT8_FRAME)).view(-1, INT8_BLOCK)
            largest = blocks.abs().amax(1, keepdim=True)
            steps = largest / torch.full_like(largest, 127)  # by a number, a GPU multiplies by the inverse
            finite = steps.isfinite()
            levels = (blocks / steps.masked_fill(steps == 0, 1.0)).round().clamp(-127, 127)
            levels.masked_fill_(~finite, 1.0)
            frames = payload[int8_bytes(start) : int8_bytes(stop)].view(-1, INT8_FRAME_BYTES)
            frames[:, :INT8_FRAME] = levels.to(torch.int8).view(torch.uint8).view(len(frames), -1)
            frames[:, INT8_FRAME:] = steps.view(len(frames), -1).view(torch.uint8)
            if residual is not None:
                lost = (blocks - levels * steps).masked_fill(~finite, 0.0)
                residual[start:stop] = lost.view(-1)[: stop - start]

    @torch.no_grad()
    def sum_int8(
        self, dst: Tensor, rows: Tensor, own: Tensor | None, scale: float, overwrite: bool
    ) -> Tensor:
        squares = dst.new_zeros((), dtype=torch.float64)
        for start, stop in _ranges(dst):
            first, *others = (row[int8_bytes(start) : int8_bytes(stop)] for row in _each_row(rows, own))
            total = _unpack_int8(first)
            for row in others:
                total += _unpack_int8(row)
            squares += _store_sum(dst[start:stop], total[: stop - start] * scale, overwrite)
        return squares

    @torch.no_grad()
    def adamw(
        self, tensors: AdamWTensors, settings: AdamWSettings, factor: Scalar, skip: Tensor | None
    ) -> None:
        masters = tensors.masters or tensors.weights
        peaks = tensors.max_exp_avg_sqs or tensors.exp_avg_sqs
        columns = (tensors.weights, masters, tensors.exp_avgs, tensors.exp_avg_sqs, peaks, tensors.grads)
        wide = masters[0].dtype
        lr = _as(settings.lr, torch.float64)
        decay = _as(1 - lr * settings.weight_decay, wide)
        factor = _as(-factor if settings.maximize else factor, wide)
        for step, *entry in zip(tensors.steps, *columns, strict=True):
            count = step.double().reshape(()) + 1
            step_size = (lr / (1 - settings.beta1**count)).to(wide)
            correction = (1 - settings.beta2**count).rsqrt().to(wide)
            for weight, master, mean, variance, peak, grad in _slices(*([tensor] for tensor in entry)):
                scaled = grad.to(wide) * factor
                new_mean = mean + (scaled - mean) * (1 - settings.beta1)
                new_variance = variance * settings.beta2 + scaled * (1 - settings.beta2) * scaled
                new_peak = torch.maximum(peak, new_variance) if tensors.max_exp_avg_sqs else new_variance
                start = torch.where(master.to(weight.dtype) == weight, master, weight.to(wide))
                value = start * decay - step_size * new_mean / (new_peak.sqrt() * correction + settings.eps)
                targets = (mean, variance, peak, master, weight)
                for target, new in zip(
                    targets, (new_mean, new_variance, new_peak, value, value), strict=True
                ):
                    target.copy_(new if skip is None else torch.where(skip, target, new))


def _as(scalar: Scalar, dtype: torch.dtype) -> Scalar:
    return scalar.to(dtype) if isinstance(scalar, Tensor) else scalar


def _ranges(tensor: Tensor) -> Iterator[tuple[int, int]]:
    numel = tensor.numel()
    # Meta temporaries cost nothing, and slices cost time.
    length = numel if tensor.is_meta else SLICE_ELEMENTS
    return ((start, min(start + length, numel)) for start in range(0, numel, length))


def _slices(*columns: Sequence[Tensor]) -> Iterator[list[Tensor]]:
    for entry in zip(*columns, strict=True):
        for start, stop in _ranges(entry[0]):
            yield [tensor.view(-1)[start:stop] for tensor in entry]


def _each_row(rows: Tensor, own: Tensor | None) -> list[Tensor]:
    received = [rows[0]] if rows.is_meta else list(rows)  # meta rows hold nothing to add, however many
    return received if own is None else [own, *received]


def _store_sum(dst: Tensor, total: Tensor, overwrite: bool) -> Tensor:
    dst.copy_(total if overwrite else dst.to(total.dtype) + total)
    return dst.double().square().sum()


def _unpack_int8(payload: Tensor) -> Tensor:
    frames = payload.view(-1, INT8_FRAME_BYTES)
    levels = frames[:, :INT8_FRAME].view(torch.int8).float().reshape(-1, INT8_BLOCK)
    steps = frames[:, INT8_FRAME:].contiguous().view(torch.float32).reshape(-1, 1)
    return (levels * steps).view(-1)


def _power_sum(values: Tensor, p: float) -> Tensor:
    sizes = values.double().abs()
    largest = sizes.amax()
    one, finite = torch.ones_like(largest), largest.isfinite()
    if p == math.inf:
        return torch.stack([largest, one])
    if p == -math.inf:
        return torch.stack([sizes.amin().where(finite, math.nan), one])
    if p == 0:
        return torch.stack([one, (sizes != 0).sum().double().where(finite, math.nan)])
    fits_unscaled = p in (1, 2) and values.dtype != torch.float64
    scale = one if fits_unscaled else largest.where(finite & (largest > 0), one)
    return torch.stack([scale, ((sizes / scale) ** p).sum()])
