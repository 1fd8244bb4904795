"""`adamw_`, its prepared form, and their checks."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import torch
from torch import Tensor

from gradkit.kernels.backend import AdamWSettings, AdamWTensors, Scalar, compute_dtype
from gradkit.kernels.calls import checks
from gradkit.kernels.calls.checks import checked_columns, checked_scalar, tensor_list
from gradkit.kernels.calls.column import Column
from gradkit.kernels.calls.prepared import Bound, Lists, Prepared, StepScalars
from gradkit.kernels.devices import is_capturing
from gradkit.kernels.errors import ArgumentError, DtypeError
from gradkit.kernels.formats.launching import FP32, STORED, check_scales_fit, checked_fp32, laid_out_alike
from gradkit.kernels.selection import backend_of, built_in_kernel
from gradkit.kernels.torch_private import is_fake, untraced

T = TypeVar("T")

_NOTHING: Bound = [], []
_STATE = ("exp_avgs", "exp_avg_sqs", "masters", "max_exp_avg_sqs")
_COLUMNS = ("weights", *_STATE, "grads")
_ONE_STEP_EACH = "steps must hold one 0-d tensor for each weight, on that weight's device."
_MASTERS: dict[torch.dtype, set[torch.dtype | None]] = {
    torch.bfloat16: {None, torch.float32, torch.int16, torch.int8},
    torch.float16: {None, torch.float32, torch.int8},
    torch.float32: {None},
}
_MOMENTS = {(torch.float32, torch.float32), (torch.bfloat16, torch.bfloat16), (torch.int8, torch.uint8)}


@dataclass(frozen=True)
class LeanTensors(AdamWTensors):
    """State that may be narrow, which only the built-in back ends are given. Its dtypes name the formats.

    Masters may be remainders, or None for weights that round stochastically. Moments may be bf16, or codes.
    """

    random_offsets: Sequence[int] = ()  # of each weight's random bits, below 2 ** 32
    scales: Sequence[Sequence[Tensor] | None] = (None, None, None)  # of the three moments, if they are codes

    @classmethod
    def of(cls, tensors: AdamWTensors) -> "LeanTensors":
        if isinstance(tensors, cls):
            return tensors
        return cls(**vars(tensors), random_offsets=[0] * len(tensors.weights))


@untraced
def adamw_(
    tensors: AdamWTensors, settings: AdamWSettings, *, factor: Scalar = 1.0, skip: Tensor | None = None
) -> None:
    """One AdamW step (Loshchilov and Hutter, 2019) on `grads * factor`. The gradients are only read.

    If the 0-d bool tensor `skip` is true, nothing changes, not even the steps. Where a 16-bit weight is no
    longer its master rounded, it was set from outside, and the update starts from the weight.
    """
    weights = tensor_list("weights", tensors.weights)
    if skip is not None:
        is_flag = isinstance(skip, Tensor) and skip.dtype == torch.bool and not skip.dim()
        if not (is_flag and weights.distinct_devices <= {skip.device}):
            raise ArgumentError("skip must be a 0-d bool tensor on the device of the weights.")
        checks.check_tensor("skip", skip, frozenset({torch.bool}))
        checks.check_scalar_memory("skip", skip, weights)
    scalars = StepScalars.of(checked_scalar("factor", factor, weights), skip)
    grads, steps = tensor_list("grads", tensors.grads), tensor_list("steps", tensors.steps, FP32)
    PreparedAdamW(once=True)(replace(tensors, weights=weights, grads=grads, steps=steps), settings, scalars)


class PreparedAdamW:
    """`adamw_` on the same weights and state step after step. With `lean`, it takes `LeanTensors`."""

    def __init__(self, *, once: bool = False, lean: bool = False) -> None:
        self._update = Prepared(_checked_lean if lean else _checked, read=1, once=once)
        self._count = Prepared(_checked_steps, read=0, once=once)
        self._scales = Prepared(checked_fp32, read=0, once=once)
        self._ones = Column([])  # one for each step count, all the same tensor
        self._ones_for: object = None
        self._one: dict[object, Tensor] = {}

    def __call__(self, tensors: AdamWTensors, settings: AdamWSettings, scalars: StepScalars) -> None:
        lists, scales = _lists(tensors), _scale_lists(tensors)
        update, count = self._update.bind(lists), self._count.bind({"steps": tensors.steps})
        scaled = self._scales.bind(scales) if scales else _NOTHING
        if isinstance(tensors, LeanTensors) and not self._update.is_prepared:
            # Or a launch might take a slice of a tensor.
            with laid_out_alike(lists, "exp_avgs", ["grads"]) as alike:
                self._run(tensors, (self._update.bind(alike), count, scaled), settings, scalars)
        else:
            self._run(tensors, (update, count, scaled), settings, scalars)

    def repeat(self, tensors: AdamWTensors, settings: AdamWSettings, scalars: StepScalars) -> bool:
        """Runs only if the tensors are as prepared, and says whether it did. The lists may hold anything."""
        update, scales = self._update.rebind(_lists(tensors)), _scale_lists(tensors)
        count = update and self._count.rebind({"steps": tensors.steps})
        scaled = count and (self._scales.rebind(scales) if scales else _NOTHING)
        if update and count and scaled:
            self._run(tensors, (update, count, scaled), settings, scalars)
        return scaled is not None

    def _run(
        self, tensors: AdamWTensors, bound: Sequence[Bound], settings: AdamWSettings, scalars: StepScalars
    ) -> None:
        ((weights, means, *_), updates), ((steps,), counts), (scale_columns, _) = bound
        if steps.devices != weights.devices:
            raise ArgumentError(_ONE_STEP_EACH)
        if steps.fakeness != weights.fakeness:
            checks.check_all_fake_or_none({"steps": steps[0], "weights": weights[0]})
        _check_settings(settings)
        if type(settings.lr) is not float:
            settings = replace(settings, lr=checked_scalar("lr", settings.lr, weights))
        scales = [*scale_columns, None, None, None][:3]
        for column in scales[: 2 + (tensors.max_exp_avg_sqs is not None)]:
            check_scales_fit(means, column)
        for columns, entries in updates:
            named: Any = dict(zip(_lists(tensors), columns, strict=True), steps=_chosen(steps, entries))
            if isinstance(tensors, LeanTensors):
                own = [column and _chosen(column, entries) for column in scales]
                lean = LeanTensors(
                    **named, random_offsets=_chosen(tensors.random_offsets, entries), scales=own
                )
                built_in_kernel("lean_adamw", lean.weights[0])(lean, settings, scalars.factor, scalars.skip)
            else:
                batch = AdamWTensors(**named)
                backend_of(batch.weights[0], batch.grads[0]).adamw(
                    batch, settings, scalars.factor, scalars.skip
                )
        for (counted,), _ in counts:
            backend_of(counted[0]).accumulate(counted, self._ones_beside(counted), scalars.advance, False)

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


def _lists(tensors: AdamWTensors) -> Lists:
    return {name: column for name in _COLUMNS if (column := getattr(tensors, name)) is not None}


def _scale_lists(tensors: AdamWTensors) -> Lists:
    scales = tensors.scales if isinstance(tensors, LeanTensors) else ()
    return {f"scales[{index}]": column for index, column in enumerate(scales) if column is not None}


def _chosen(column: Sequence[T], entries: Sequence[int]) -> Sequence[T]:
    return column if len(entries) == len(column) else [column[index] for index in entries]


def _checked(lists: Lists, written: int) -> list[Column]:
    columns = dict(zip(lists, checked_columns(lists, written), strict=True))
    weights = columns["weights"]
    for dtype in weights.dtypes:
        if (dtype.itemsize == 2) != ("masters" in columns):
            raise DtypeError(
                "16-bit weights need masters, and wider ones take none. Make one call for each kind."
            )
    for name in _STATE:
        if name not in columns or (columns[name].dtypes == FP32 and torch.float64 not in weights.dtypes):
            continue  # the usual case needs no look at each tensor
        if [state.dtype for state in columns[name]] != list(map(compute_dtype, weights)):
            raise DtypeError(f"{name} must be float32, or float64 for float64 weights.")
    return list(columns.values())


def _checked_lean(lists: Lists, written: int) -> list[Column]:
    columns = dict(zip(lists, checked_columns(lists, written, STORED), strict=True))
    found = {name: next(iter(column.dtypes)) for name, column in columns.items() if len(column.dtypes) == 1}
    variance = found.get("exp_avg_sqs")
    if not (
        len(found) == len(columns)
        and found.get("masters") in _MASTERS.get(found["weights"], ())
        and (found["exp_avgs"], variance) in _MOMENTS
        and found.get("max_exp_avg_sqs", variance) == variance
        and found["grads"] in checks.FLOATS
    ):
        dtypes = {name: sorted(map(str, column.dtypes)) for name, column in columns.items()}
        raise DtypeError(f"AdamW has no format with these dtypes: {dtypes}.")
    return list(columns.values())


def _checked_steps(lists: Lists, written: int) -> list[Column]:
    steps = tensor_list("steps", lists["steps"], FP32)
    if set(steps.lengths) - {1}:
        raise ArgumentError(_ONE_STEP_EACH)
    return [steps]


def _check_settings(settings: AdamWSettings) -> None:
    for name, limit in (("beta1", 1), ("beta2", 1), ("eps", math.inf), ("weight_decay", math.inf)):
        value = getattr(settings, name)
        if not 0 <= value < limit:
            raise ArgumentError(f"{name} must be at least 0 and below {limit}, not {value}.")
