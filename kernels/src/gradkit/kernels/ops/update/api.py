"""The prepared call of any update, and its checks. A true `skip` changes nothing."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from gradkit.kernels.backend import Scalar, compute_dtype
from gradkit.kernels.calls import checks
from gradkit.kernels.calls.checks import checked_columns, checked_scalar, tensor_list
from gradkit.kernels.calls.column import Column
from gradkit.kernels.calls.prepared import Bound, Lists, Prepared, StepScalars
from gradkit.kernels.devices import is_capturing
from gradkit.kernels.errors import ArgumentError, DtypeError
from gradkit.kernels.formats.launching import FP32, STORED, check_scales_fit, checked_fp32, laid_out_alike
from gradkit.kernels.nested import map_leaves
from gradkit.kernels.selection import backend_of, built_in_kernel
from gradkit.kernels.torch_private import is_fake
from gradkit.kernels.tracing.formula import Formula

T = TypeVar("T")

_NOTHING: Bound = [], []
_WEIGHTS, _MASTERS, _GRADS = _NO_MOMENTS = "weights", "masters", "grads"
_ONE_STEP_EACH = "steps must hold one 0-d tensor for each weight, on that weight's device."
_MASTER_DTYPES: dict[torch.dtype, set[torch.dtype | None]] = {
    torch.bfloat16: {None, torch.float32, torch.int16, torch.int8},
    torch.float16: {None, torch.float32, torch.int8},
    torch.float32: {None},
}
_MOMENT_DTYPES = {torch.float32}, {torch.bfloat16}, {torch.int8, torch.uint8}


class UpdateTensors(NamedTuple):
    """Equally long lists, whose dtypes name the formats.

    Masters may be remainders, or None for 16-bit weights that round stochastically. Moments may be bf16, or
    codes. Such state is *lean*, and only the built-in back ends are given it.
    """

    weights: Sequence[Tensor]
    grads: Sequence[Tensor]
    masters: Sequence[Tensor] | None
    moments: Sequence[Sequence[Tensor]]
    steps: Sequence[Tensor] | None  # the updates so far, if the rule or the random bits need them
    scales: Sequence[Sequence[Tensor]] = ()  # of each moment, if they are codes
    random_offsets: Sequence[int] = ()  # for lean state: of each weight's random bits, below 2 ** 32


# Updates the tensors of one launch, with a factor and a skip flag.
Kernel = Callable[[UpdateTensors, Scalar, Tensor | None], None]


def traced_kernel(formula: Formula, options: Mapping[str, Any]) -> Kernel:
    def launch(tensors: UpdateTensors, factor: Scalar, skip: Tensor | None) -> None:
        weight = tensors.weights[0]
        program, numbers = formula.bound(options, compute_dtype(weight), factor)
        if (
            tensors.scales
            and tuple(each[0].dtype is torch.int8 for each in tensors.moments) != program.signed
        ):
            raise DtypeError("In the 8-bit format, signed moments are int8, and means of squares are uint8.")
        built_in_kernel("traced_update", weight)(tensors, program, numbers, skip)

    return launch


def checked_option(name: str, value: Any, weight: Tensor) -> Any:
    """With each tensor in it as a `Backend` takes a scalar, for the weight's device."""
    if type(value) is float:
        return value

    def beside_weight(scalar: Tensor) -> Scalar:
        return checked_scalar(
            name, scalar if scalar.is_cpu else scalar.to(weight.device), Column.of([weight])
        )

    return map_leaves(Tensor, beside_weight, value)


class PreparedUpdate:
    """Runs a kernel on the same weights and state step after step, and advances their counts.

    `names` are what messages call the lists of moments. None may be "weights", "masters" or "grads".
    """

    def __init__(self, names: Sequence[str], *, once: bool = False, lean: bool = False) -> None:
        self._names, self._is_lean = names, lean
        self._update = Prepared(_checked_lean if lean else _checked, read=1, once=once)
        self._count = Prepared(_checked_steps, read=0, once=once)
        self._scales = Prepared(checked_fp32, read=0, once=once)
        self._ones = Column([])  # one for each step count, all the same tensor
        self._ones_for: object = None
        self._one: dict[object, Tensor] = {}

    def __call__(self, tensors: UpdateTensors, kernel: Kernel, scalars: StepScalars) -> None:
        lists, scales = self._lists(tensors), _scale_lists(tensors)
        update = self._update.bind(lists)
        count = _NOTHING if tensors.steps is None else self._count.bind({"steps": tensors.steps})
        scaled = self._scales.bind(scales) if scales else _NOTHING
        if self._is_lean and not self._update.is_prepared:
            # Or a launch might take a slice of a tensor.
            with laid_out_alike(lists, (*self._names, _WEIGHTS)[0], [_GRADS]) as alike:
                self._run(tensors, (self._update.bind(alike), count, scaled), kernel, scalars)
        else:
            self._run(tensors, (update, count, scaled), kernel, scalars)

    def repeat(self, tensors: UpdateTensors, kernel: Kernel, scalars: StepScalars) -> bool:
        """Runs only if the tensors are as prepared, and says whether it did. The lists may hold anything."""
        update, scales = self._update.rebind(self._lists(tensors)), _scale_lists(tensors)
        count = update and (
            _NOTHING if tensors.steps is None else self._count.rebind({"steps": tensors.steps})
        )
        scaled = count and (self._scales.rebind(scales) if scales else _NOTHING)
        if update and count and scaled:
            self._run(tensors, (update, count, scaled), kernel, scalars)
        return scaled is not None

    def _lists(self, tensors: UpdateTensors) -> Lists:
        lists = {_WEIGHTS: tensors.weights, **dict(zip(self._names, tensors.moments, strict=True))}
        if tensors.masters is not None:
            lists[_MASTERS] = tensors.masters
        return lists | {_GRADS: tensors.grads}

    def _run(
        self, tensors: UpdateTensors, bound: Sequence[Bound], kernel: Kernel, scalars: StepScalars
    ) -> None:
        ((weights, *others), updates), (counted, counts), (scales, _) = bound
        steps, moment_count = counted[0] if counted else None, len(self._names)
        if steps is not None and steps.devices != weights.devices:
            raise ArgumentError(_ONE_STEP_EACH)
        if steps is not None and steps.fakeness != weights.fakeness:
            checks.check_all_fake_or_none({"steps": steps[0], _WEIGHTS: weights[0]})
        for index, moments in enumerate(others[:moment_count]):
            check_scales_fit(moments, scales[index] if index < len(scales) else None)
        for (own, *state, grads), entries in updates:
            masters = state.pop() if len(state) > moment_count else None
            own_steps, own_scales = (
                steps and _chosen(steps, entries),
                [_chosen(each, entries) for each in scales],
            )
            offsets = tensors.random_offsets and _chosen(tensors.random_offsets, entries)
            launch = UpdateTensors(own, grads, masters, state, own_steps, own_scales, offsets)
            kernel(launch, scalars.factor, scalars.skip)
        for (column,), _ in counts:
            backend_of(column[0]).accumulate(column, self._ones_beside(column), scalars.advance, False)

    def _ones_beside(self, steps: Sequence[Tensor]) -> Column:
        # The class too, since a fake tensor names a real device but has no memory to read.
        wanted = len(steps), steps[0].device, type(steps[0])
        if self._ones_for == wanted:
            return self._ones
        if is_capturing():  # what a graph makes has no value until a replay, so it is not kept
            return Column([steps[0].new_ones(())] * len(steps))
        # It is never replaced, since a graph may go on reading it.
        one = self._one.setdefault(wanted[1:], steps[0].new_ones(()))
        self._ones, self._ones_for = Column([one] * len(steps), maybe_fake=is_fake(one)), wanted
        return self._ones


def _scale_lists(tensors: UpdateTensors) -> Lists:
    return {f"scales[{index}]": column for index, column in enumerate(tensors.scales)}


def _chosen(column: Sequence[T], entries: Sequence[int]) -> Sequence[T]:
    return column if len(entries) == len(column) else [column[index] for index in entries]


def _checked(lists: Lists, written: int) -> list[Column]:
    columns = dict(zip(lists, checked_columns(lists, written), strict=True))
    weights = columns[_WEIGHTS]
    for dtype in weights.dtypes:
        if (dtype.itemsize == 2) != (_MASTERS in columns):
            raise DtypeError(
                "16-bit weights need masters, and wider ones take none. Make one call for each kind."
            )
    for name in list(columns)[1:-1]:
        if columns[name].dtypes == FP32 and torch.float64 not in weights.dtypes:
            continue  # the usual case needs no look at each tensor
        if [state.dtype for state in columns[name]] != list(map(compute_dtype, weights)):
            raise DtypeError(f"{name} must be float32, or float64 for float64 weights.")
    return list(columns.values())


def _checked_lean(lists: Lists, written: int) -> list[Column]:
    columns = dict(zip(lists, checked_columns(lists, written, STORED), strict=True))
    found = {name: next(iter(column.dtypes)) for name, column in columns.items() if len(column.dtypes) == 1}
    moments = {dtype for name, dtype in found.items() if name not in _NO_MOMENTS}
    if not (
        len(found) == len(columns)
        and found.get(_MASTERS) in _MASTER_DTYPES.get(found[_WEIGHTS], ())
        and any(moments <= dtypes for dtypes in _MOMENT_DTYPES)
        and found[_GRADS] in checks.FLOATS
    ):
        dtypes = {name: sorted(map(str, column.dtypes)) for name, column in columns.items()}
        raise DtypeError(f"The update has no format with these dtypes: {dtypes}.")
    return list(columns.values())


def _checked_steps(lists: Lists, written: int) -> list[Column]:
    steps = tensor_list("steps", lists["steps"], FP32)
    if set(steps.lengths) - {1}:
        raise ArgumentError(_ONE_STEP_EACH)
    return [steps]
