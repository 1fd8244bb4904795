"""What each of torch's operations means, by its name, which Python's operators and `math` mostly share.

Arguments have torch's names, so that keywords bind. `fma` stands where torch's own kernels fuse.
"""

import functools
import math
from collections.abc import Callable

import torch

from gradkit.kernels.float_bits import float_from
from gradkit.kernels.tracing.terms import (
    CONSTANT,
    Term,
    apply,
    constant,
    equal,
    floor,
    fma,
    maximum,
    minimum,
    where,
)

Table = dict[str, Callable[..., Term]]

_ZERO, _ONE = constant(0), constant(1)


def _add(input: Term, other: Term, *, alpha: Term = _ONE) -> Term:
    return input + other if alpha is _ONE else fma(other, alpha, input)


def _sub(input: Term, other: Term, *, alpha: Term = _ONE) -> Term:
    return input - other if alpha is _ONE else fma(other, -alpha, input)


def _div(input: Term, other: Term) -> Term:
    """By a number, it is a product, as on torch's GPUs. A division takes several times as long."""
    return input * (_ONE / other) if input.per_element and not other.per_element else input / other


def _sqrt(input: Term) -> Term:
    return apply("sqrt", input)


def _pow(input: Term, exponent: Term) -> Term:
    known = float_from(exponent.operands[0]) if exponent.operation == CONSTANT else math.nan
    square = input * input
    powers = {0.5: _sqrt(input), 1.0: input, 2.0: square, 3.0: square * input, 4.0: square * square}
    if known in (-0.5, -1, -2):
        return _ONE / powers[-known]
    return powers.get(known) or apply("pow", input, exponent)


def _lerp(input: Term, end: Term, weight: Term) -> Term:
    """From the nearer end, so that weights of 0 and 1 are exact."""
    is_near = abs(weight) < 0.5
    return fma(where(is_near, weight, weight - 1), end - input, where(is_near, input, end))


def _clamp(input: Term, min: Term | None = None, max: Term | None = None) -> Term:
    raised = input if min is None else maximum(input, min)
    return raised if max is None else minimum(raised, max)


def _log(input: Term, base: Term | None = None, /) -> Term:
    return apply("log", input) if base is None else _div(_log(input), _log(base))


def _is_true(input: Term) -> Term:
    return where(input, 1, 0)


def _not(input: Term) -> Term:
    return where(input, 0, 1)


def _with_aliases(table: Table) -> Table:
    return {alias: function for names, function in table.items() for alias in names.split()}


ARITHMETIC = _with_aliases(
    {
        "add": _add,
        "sub subtract": _sub,
        "mul multiply": lambda input, other: input * other,
        "div divide true_divide truediv": _div,
        "addcmul": lambda input, tensor1, tensor2, *, value=_ONE: fma(value * tensor1, tensor2, input),
        "addcdiv": lambda input, tensor1, tensor2, *, value=_ONE: input + value * tensor1 / tensor2,
        "neg negative": lambda input: -input,
        "abs absolute fabs": lambda input: abs(input),
        "sign sgn": lambda input: where(input > 0, 1, where(input < 0, -1, 0)),
        "reciprocal": lambda input: _ONE / input,
        "square": lambda input: input * input,
        "pow": _pow,
        "sqrt": _sqrt,
        "rsqrt": lambda input: _ONE / _sqrt(input),
        "lerp": _lerp,
        "clamp clip": _clamp,
        "clamp_min": lambda input, min: maximum(input, min),
        "clamp_max": lambda input, max: minimum(input, max),
        "relu": lambda input: maximum(input, 0),
        "maximum max": lambda input, other: maximum(input, other),
        "minimum min": lambda input, other: minimum(input, other),
        "where": lambda condition, input, other: where(condition, input, other),
        "masked_fill": lambda input, mask, value: where(mask, value, input),
        "exp": lambda input: apply("exp", input),
        "log": _log,
        "tanh": lambda input: apply("tanh", input),
        "sigmoid": lambda input: _ONE / (apply("exp", -input) + 1),
        "atan2 arctan2": lambda input, other: apply("atan2", input, other),
        "atan arctan": lambda input: apply("atan2", input, 1),
        "clone": lambda input: input,
        "copy fill": lambda input, value: value,
        "zero zeros_like": lambda input: _ZERO,
        "ones_like": lambda input: _ONE,
        "full_like": lambda input, fill_value: fill_value,
        "tensor as_tensor scalar_tensor": lambda data: data,
    }
)

# Their results are masks.
TESTS = _with_aliases(
    {
        "lt less": lambda input, other: input < other,
        "gt greater": lambda input, other: input > other,
        "le less_equal": lambda input, other: apply("le", input, other),
        "ge greater_equal": lambda input, other: apply("le", other, input),
        "eq": lambda input, other: equal(input, other),
        "ne not_equal": lambda input, other: _not(equal(input, other)),
        "isnan": lambda input: _not(equal(input, input)),
        "isinf": lambda input: equal(abs(input), math.inf),
        "isfinite": lambda input: abs(input) < math.inf,
        "bool": _is_true,
        "logical_not": _not,
        "logical_and": lambda input, other: where(input, _is_true(other), 0),
        "logical_or": lambda input, other: where(input, 1, _is_true(other)),
        "logical_xor": lambda input, other: where(input, _not(other), _is_true(other)),
    }
)

# Where all operands are masks, so is the result.
ON_MASKS = _with_aliases(
    {
        "invert bitwise_not": _not,
        "and bitwise_and mul multiply minimum": TESTS["logical_and"],
        "or bitwise_or maximum": TESTS["logical_or"],
        "xor bitwise_xor": TESTS["logical_xor"],
        **{name: ARITHMETIC[name] for name in ("where", "clone", "zeros_like", "ones_like")},
    }
)

# For schedules and counting steps.
ON_NUMBERS = _with_aliases(
    {
        "item": lambda input: input,
        "cos": lambda input: apply("cos", input),
        "floor": floor,
        "ceil": lambda input: -floor(-input),
        "floordiv": lambda input, other: floor(input / other),
        "mod": lambda input, other: input - floor(input / other) * other,
    }
)


@functools.cache
def arithmetic_in(dtype: torch.dtype) -> Table:
    """With the one operation that depends on the dtype."""
    largest = constant(torch.finfo(dtype).max)

    def nan_to_num(input: Term, nan: Term = _ZERO, posinf: Term = largest, neginf: Term = -largest) -> Term:
        finite = where(equal(input, math.inf), posinf, where(equal(input, -math.inf), neginf, input))
        return where(equal(input, input), finite, nan)

    return {**ARITHMETIC, "nan_to_num": nan_to_num}
