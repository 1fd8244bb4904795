"""A traced rule in plain torch. It runs the program, since a branch in the function would wait."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from gradkit.kernels.backend import Scalar, compute_dtype
from gradkit.kernels.float_bits import float_from
from gradkit.kernels.formats import reference as formats
from gradkit.kernels.formats.definition import blocks_of
from gradkit.kernels.ops.update.api import UpdateTensors
from gradkit.kernels.reference.slices import runs_of
from gradkit.kernels.tracing.program import NUMBER, Program
from gradkit.kernels.tracing.terms import CONSTANT, OPTION, STEP, TENSOR

_ALIKE = "add", "sub", "mul", "div", "neg", "abs", "floor", "sqrt", "exp", "log", "pow", "tanh", "atan2"
_OPERATIONS: dict[str, Callable[..., Tensor]] = {
    **{name: getattr(torch, name) for name in (*_ALIKE, "cos")},
    "lt": lambda left, right: (left < right).to(left.dtype),
    "le": lambda left, right: (left <= right).to(left.dtype),
    "eq": lambda left, right: (left == right).to(left.dtype),
    "fma": lambda left, right, addend: torch.addcmul(addend, left, right),
    "where": lambda condition, chosen, otherwise: torch.where(condition != 0, chosen, otherwise),
}


class UpdateReference:
    @torch.no_grad()
    def traced_update(
        self, tensors: UpdateTensors, program: Program, options: Sequence[Scalar], skip: Tensor | None
    ) -> None:
        wide, device = compute_dtype(tensors.weights[0]), tensors.weights[0].device
        in_fp64: dict[str, Callable[..., Tensor]] = {
            **_OPERATIONS,
            CONSTANT: _constants(torch.float64, device),
            OPTION: lambda index: _as_tensor(options[index], torch.float64, device),
            STEP: lambda: torch.stack([step.reshape(()) for step in tensors.steps or ()]).double() + 1,
        }
        numbers = [each.to(wide).expand(len(tensors.weights)) for each in program.numbers.run(in_fp64)]
        table = _OPERATIONS | {CONSTANT: _constants(wide, device)}
        for index, weight in enumerate(tensors.weights):
            table[NUMBER] = [each[index] for each in numbers].__getitem__
            for run in runs_of(weight):
                _update(tensors, index, run, program, table, skip)


def _update(
    tensors: UpdateTensors,
    index: int,
    run: slice,
    program: Program,
    table: dict[str, Any],
    skip: Tensor | None,
) -> None:
    weight, grad, *moments = (
        column[index].view(-1)[run] for column in (tensors.weights, tensors.grads, *tensors.moments)
    )
    master = tensors.masters[index].view(-1)[run] if tensors.masters else None
    scales: list[Any] = [column[index][blocks_of(run)] for column in tensors.scales]
    scales = scales or [None] * len(moments)
    for_mean = for_variance = for_weight = None
    if tensors.random_offsets and tensors.steps:
        first = tensors.random_offsets[index] + run.start
        for_mean, for_variance, for_weight = formats.random_bits(first, len(grad), tensors.steps[index])

    value = formats.load_master(weight, master)
    inputs = [value, grad.to(value.dtype), *map(formats.load_moment, moments, scales)]
    results = program.elements.run(table | {TENSOR: inputs.__getitem__})
    # A result may be an input's own memory, which is about to be written.
    value, *new = (
        each.clone() if any(each is old for old in inputs) else each.expand_as(grad) for each in results
    )

    for moment, scale, values, is_signed in zip(moments, scales, new, program.signed, strict=True):
        formats.store_moment(moment, scale, values, for_mean if is_signed else for_variance, skip)
    formats.store_master(weight, master, value, for_weight, skip)


def _constants(dtype: torch.dtype, device: torch.device) -> Callable[[int], Tensor]:
    return functools.cache(lambda bits: _as_tensor(float_from(bits), torch.float64, device).to(dtype))


def _as_tensor(scalar: Scalar, dtype: torch.dtype, device: torch.device) -> Tensor:
    return (
        scalar.to(dtype) if isinstance(scalar, Tensor) else torch.full((), scalar, dtype=dtype, device=device)
    )
