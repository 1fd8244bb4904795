"""Comparing a user's function with its trace, once, on toy tensors.

A trace cannot see all that Python does, such as `isinstance(grad, Tensor)` or a call of `random`.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from gradkit.kernels.errors import ArgumentError
from gradkit.kernels.nested import map_leaves
from gradkit.kernels.ops.update.api import UpdateTensors
from gradkit.kernels.ops.update.reference import UpdateReference
from gradkit.kernels.torch_private import makes_stand_ins
from gradkit.kernels.tracing.formula import Formula, refusal
from gradkit.kernels.tracing.terms import STEP

_LENGTH, _STEPS = 64, (1, 2, 1000)
_MOST_AT_JUMPS = _LENGTH // 4  # where a rounding may decide, as for `sign`


@torch.no_grad()
def check_trace(formula: Formula, options: Mapping[str, Any], dtype: torch.dtype) -> None:
    if makes_stand_ins():
        return
    # Reading an option on the device would make the host wait.
    options = {name: map_leaves(Tensor, lambda _: _scalar(0.5), options[name]) for name in formula.options}
    for step in _STEPS if formula.counts_steps else _STEPS[:1]:
        _compare(formula, options, _toys(formula, dtype), step)


def _eagerly(formula: Formula, options: Mapping[str, Any], before: Tensor, step: int) -> Any:
    """None if it cannot run. A trace takes more than torch does, such as a tensor's method on a number."""
    for count in (step, _scalar(step)):
        try:
            return formula.function(
                *before.clone(), **options, **({STEP: count} if formula.counts_steps else {})
            )
        except (ArithmeticError, ValueError) as error:  # where a kernel would go on with inf or NaN
            raise refusal(formula, error) from error
        except (AttributeError, RuntimeError, TypeError):
            continue
    return None


def _compare(formula: Formula, options: Mapping[str, Any], before: Tensor, step: int) -> None:
    if (returned := _eagerly(formula, options, before, step)) is None:
        return
    dtype = before.dtype
    weight, grad, *moments = before.clone()
    tensors = UpdateTensors([weight], [grad], None, [[each] for each in moments], [_scalar(step - 1)])
    UpdateReference().traced_update(tensors, *formula.bound(options, dtype), None)
    results = [returned] if isinstance(returned, Tensor) else returned
    names, olds = ("weight", *formula.moments), (before[0], *before[2:])
    for name, old, found, expected in zip(names, olds, (weight, *moments), results, strict=True):
        allowed = 1e-3 * (expected - old).abs() + 8 * torch.finfo(dtype).eps * old.abs().maximum(
            before[0].abs()
        )
        differs = ((found - expected).abs() > allowed) | (found.isnan() != expected.isnan())
        if differs.sum() > _MOST_AT_JUMPS:
            raise ArgumentError(
                f"The rule {formula.name} gives another {name} when it runs eagerly than when it is traced. "
                "Its results must follow from its arguments alone: take out random numbers, counters, "
                "`try`, and tests of a value's class."
            )


def _toys(formula: Formula, dtype: torch.dtype) -> Tensor:
    """A row for each argument. The weights are ever smaller, so that a small rate shows."""
    rows = torch.empty(2 + len(formula.moments), _LENGTH, dtype=dtype, device="cpu")
    rows.uniform_(-2, 2, generator=torch.Generator().manual_seed(0))
    rows[0] *= torch.logspace(0, -8, _LENGTH, device="cpu")
    for row, is_signed in zip(rows[2:], formula.moments.values(), strict=True):
        if not is_signed:
            row.abs_()
    return rows


def _scalar(value: float) -> Tensor:
    return torch.tensor(value, dtype=torch.float64, device="cpu")
