"""Operations on `.grad` that need no whole gradient: those of clips, GradScaler and pipeline schedules.

Each takes the members to do it to, and then the operation's own arguments. A write returns None, and one that
cannot serve those arguments returns NotImplemented.
"""

import functools
import math
from collections.abc import Callable, Sequence
from itertools import filterfalse
from typing import Any

import torch
from torch import Tensor

from gradkit import kernels
from gradkit.grad_buffers.grad.factors import Factor, times
from gradkit.grad_buffers.grad.reader import GradReader
from gradkit.grad_buffers.reduce.agreement import Purpose
from gradkit.grad_buffers.reduce.progress import Phase
from gradkit.grad_buffers.torch_private import OPERATIONS
from gradkit.kernels.internal import FLOATS


def _norms(reader: GradReader, numbers: list[int], grad: Tensor, ord: Any = 2, dtype: Any = None) -> Any:
    if not (ord > 0 or ord == -math.inf):
        return NotImplemented
    # In 16 bits, the norms would round a clip's factor by as much as 0.4%.
    dtype = dtype or torch.promote_types(grad.dtype, torch.float32)
    return reader.norms(numbers, float(ord)).to(dtype, copy=True).unbind()


def _norm(
    reader: GradReader, numbers: list[int], grad: Tensor, ord: Any = 2, *along: Any, **options: Any
) -> Any:
    """`along` has `dim` and `keepdim`, unless both are the defaults."""
    return NotImplemented if along else _norms(reader, numbers, grad, ord, **options)


def _multiply(
    reader: GradReader, numbers: list[int], grad: Tensor, value: Any, inverted: bool = False
) -> Any:
    if isinstance(value, complex) or (isinstance(value, Tensor) and (value.dim() or value.is_complex())):
        return NotImplemented
    factor = reader.contents.factors.own_copy(value, inverted)
    return _scale(reader, numbers, factor, is_clip=isinstance(value, Tensor) and not inverted)


def _unscale(
    reader: GradReader, numbers: list[int], grad: Tensor, found_inf: Tensor, inverse: Tensor
) -> None:
    """It finds the same on every rank, since all must skip the step, or none. All ranks must call it."""
    contents, reduction = reader.contents, reader.contents.reduction
    if contents.progress.owes or contents.has_local_pass or contents.added or reduction.shared.are_due:
        reader.settle(Purpose.FINISHING, None)
    overflowed = ~reader.norms(numbers, 2.0).isfinite().all()
    reduction.clear_residuals_if(overflowed)
    found_inf.masked_fill_(overflowed.to(found_inf.device), 1.0)
    _scale(reader, numbers, contents.factors.own_copy(inverse, inverted=False), is_clip=False)


def _scale(reader: GradReader, numbers: Sequence[int], factor: Factor, is_clip: bool) -> Any:
    """Local parts are multiplied at once. For reduced ones, the factor waits."""
    contents = reader.contents
    if len(set(numbers)) < len(numbers):  # torch scales one that is listed twice, twice
        for number in numbers:
            _scale(reader, [number], factor, is_clip)
        return None
    if contents.spent and not is_clip:  # a clip may only be logging the norm
        for number in numbers:
            contents.spent.pop(number, None)
    reduced = numbers if contents.are_results(numbers) else _scale_all_but_results(reader, numbers, factor)
    contents.factors.multiply(reduced, factor)
    if contents.in_step or (contents.in_backward and contents.is_alone):
        return contents.apply_factors(reduced)
    live = list(filterfalse(contents.spent.__contains__, reduced))
    reader.note_look(live)
    if contents.gathered:
        for number in reduced:
            contents.gathered.pop(number, None)
    if contents.is_sharded:
        contents.progress.note_edit(f"times {'a tensor' if isinstance(factor, Tensor) else factor}", live)
    elif not contents.is_alone:
        contents.note_written(live)
    if is_clip and live:
        contents.note_clip(live, factor)
    elif contents.reduction.buckets[0].contributions.are_measured:
        contents.unscaling.multiply(live, factor)
    if contents.is_handed_out:  # `main_grad` must show it
        contents.apply_factors(reduced)


def _scale_all_but_results(reader: GradReader, numbers: Sequence[int], factor: Factor) -> list[int]:
    """Returns those whose results still lack the factor."""
    contents = reader.contents
    if contents.is_alone:
        return list(numbers)
    if wholes := _needing_wholes(reader, numbers, factor):
        for number, values in zip(wholes, reader.read(wholes), strict=True):
            contents.put(number, times(values, factor))
        numbers = sorted(set(numbers).difference(wholes))
    reduced = list(filter(contents.shows_reduced, numbers))
    if unsent := [values for values in map(contents.unsent, numbers) if values is not None]:
        kernels.scale_(unsent, factor)
    return reduced


def _needing_wholes(reader: GradReader, numbers: Sequence[int], factor: Factor) -> list[int]:
    """The sharded ones whose shards cannot take the factor, since they or it differ between the ranks."""
    contents = reader.contents
    sharded = list(filter(contents.shows_reduced, numbers)) if contents.is_sharded else []
    if contents.in_step:
        return []
    if any(map(contents.is_only_shards, sharded)) and not reader.is_same_on_all_ranks(factor):
        return sharded
    return [number for number in sharded if not contents.is_only_shards(number)]


def _clamp(reader: GradReader, numbers: list[int], grad: object, min: Any = None, max: Any = None) -> Any:
    if min is None and max is None:
        return NotImplemented
    contents = reader.contents
    reader.before_reading(numbers)
    shards = dict.fromkeys(filter(contents.is_only_shards, numbers))
    if shards and contents.progress.phase is Phase.SENT:  # only then are HSDP's replicas summed
        reader.settle(Purpose.READING, "clamp")
    contents.apply_factors(shards)
    for number in shards:
        contents.result(number)[0].clamp_(min, max)
        contents.bucket(number).contributions.spoil()
    contents.note_change(shards)
    if not contents.in_step:
        contents.progress.note_edit(f"clamp {min} {max}", shards.keys() - contents.spent.keys())
    others = [number for number in numbers if number not in shards]
    for number, values in zip(others, reader.read_each(others), strict=True):
        was_spent = {number: contents.spent[number]} if number in contents.spent else {}
        contents.put(number, values.clamp_(min, max))
        contents.spent.update(was_spent)
    if not contents.in_step and (live := [number for number in numbers if number not in contents.spent]):
        contents.note_clip(live, None)
        contents.clamped.update(live)


def zero(reader: GradReader, numbers: list[int], grad: object = None) -> Any:
    if reader.contents.in_step:  # which has found its gradients already
        return _clamp(reader, numbers, grad, 0.0, 0.0)
    return reader.contents.zero(numbers)


def _add(reader: GradReader, numbers: list[int], grad: Any, other: Any, alpha: float = 1) -> Any:
    is_alike = type(other) in (Tensor, torch.nn.Parameter) and other.dtype in FLOATS
    if not (is_alike and (other.shape, other.device) == (grad.shape, grad.device) and grad.is_as_parameter):
        return NotImplemented
    wide = torch.promote_types(other.dtype, torch.float32)
    term = other.detach() if alpha == 1 else other.detach().to(wide) * alpha
    if reader.contents.in_step:  # which has sent all that it will
        return reader.contents.put(numbers[0], reader.read(numbers)[0].add_(term))
    return reader.contents.add([(numbers[0], term)])


_BY_NAME: dict[str, Callable[..., Any]] = {
    "norm": _norm,
    "each norm": _norms,
    "multiply": _multiply,
    "divide": functools.partial(_multiply, inverted=True),
    "clamp": _clamp,
    "clamp max": lambda reader, numbers, grad, max: _clamp(reader, numbers, grad, max=max),
    "zero": zero,
    "add": _add,
    "subtract": lambda reader, numbers, grad, other, alpha=1: _add(reader, numbers, grad, other, -alpha),
    "unscale": _unscale,
}
SHORTCUTS = {operation: _BY_NAME[name] for name, operations in OPERATIONS.items() for operation in operations}
ZEROING = frozenset(OPERATIONS["zero"])
