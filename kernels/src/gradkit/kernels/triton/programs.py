"""A traced program inside a Triton kernel. It is a constant, so the loop over it is unrolled."""

import functools

import triton.language as tl

from gradkit.kernels.tracing.program import Listing
from gradkit.kernels.triton.launch import INTERPRETED, compile_time_function, device_function
from gradkit.kernels.triton.tiles import fma

if INTERPRETED:
    from gradkit.kernels.triton.interpreter import libdevice
else:
    from triton.language.extra import libdevice  # type: ignore[no-redef]


@functools.cache
def calls_libdevice(listing: Listing) -> bool:
    return any(operation in ("exp", "log", "pow", "tanh", "atan2") for operation, *_ in listing.instructions)


@device_function
def results_of(LISTING: tl.constexpr, inputs: tl.tuple, numbers: tl.tensor) -> tl.tuple:
    """`inputs` are the tensors, beside a pointer to the `numbers`. Or they are the step, then the options."""
    like = inputs[0]
    values: tl.tuple = ()
    for index in tl.static_range(_length(LISTING, 0)):
        if _part(LISTING, index, 0) == "constant":
            bits = tl.full(like.shape, _part(LISTING, index, 1), tl.int64)
            value = bits.to(tl.float64, bitcast=True).to(like.dtype)
        elif _part(LISTING, index, 0) == "tensor":
            value = inputs[_part(LISTING, index, 1)]
        elif _part(LISTING, index, 0) == "number":
            value = tl.broadcast_to(tl.load(numbers + _part(LISTING, index, 1)), like.shape)
        elif _part(LISTING, index, 0) == "step":
            value = inputs[0]
        elif _part(LISTING, index, 0) == "option":
            value = inputs[1 + _part(LISTING, index, 1)]
        else:
            x, y, z = (
                values[_part(LISTING, index, 1)],
                values[_part(LISTING, index, 2)],
                values[_part(LISTING, index, 3)],
            )
            value = _apply(_part(LISTING, index, 0), x, y, z)
        values += (value,)
    results: tl.tuple = ()
    for index in tl.static_range(_length(LISTING, 1)):
        results += (values[_result(LISTING, index)],)
    return results


@device_function
def _apply(OPERATION: tl.constexpr, x: tl.tensor, y: tl.tensor, z: tl.tensor) -> tl.tensor:
    """In fp32, the plain division and root are approximate, and flush tiny values to zero."""
    if OPERATION == "add":
        value = x + y
    elif OPERATION == "sub":
        value = x - y
    elif OPERATION == "mul":
        value = x * y
    elif OPERATION == "div":
        value = x / y if x.dtype == tl.float64 else tl.div_rn(x, y)
    elif OPERATION == "fma":
        value = fma(x, y, z)
    elif OPERATION == "neg":
        value = x * -1.0  # Triton's own is 0 - x, which gives a zero the wrong sign
    elif OPERATION == "abs":
        value = tl.abs(x)
    elif OPERATION == "floor":
        value = tl.floor(x)
    elif OPERATION == "sqrt":
        value = tl.sqrt(x) if x.dtype == tl.float64 else tl.sqrt_rn(x)
    elif OPERATION == "exp":
        value = libdevice.exp(x)
    elif OPERATION == "log":
        value = libdevice.log(x)
    elif OPERATION == "pow":
        value = libdevice.pow(x, y)
    elif OPERATION == "tanh":
        value = libdevice.tanh(x)
    elif OPERATION == "atan2":
        value = libdevice.atan2(x, y)
    elif OPERATION == "cos":
        value = tl.cos(x)
    elif OPERATION == "lt":
        value = tl.where(x < y, 1.0, 0.0).to(x.dtype)
    elif OPERATION == "le":
        value = tl.where(x <= y, 1.0, 0.0).to(x.dtype)
    elif OPERATION == "eq":
        value = tl.where(x == y, 1.0, 0.0).to(x.dtype)
    else:
        tl.static_assert(OPERATION == "where")
        value = tl.where(x == 0, z, y)
    return value


# Triton refuses `typing.Any` in these on Python 3.10, where it is no class.
@compile_time_function
def _length(listing: Listing, field: int) -> int:
    return len(listing[field])


@compile_time_function
def _part(listing: Listing, index: int, position: int) -> str | int:
    """Of an instruction. Past its end, it is the last."""
    instruction = listing[0][index]
    part: str | int = instruction[min(position, len(instruction) - 1)]
    return part


@compile_time_function
def _result(listing: Listing, index: int) -> int:
    return listing[1][index]
