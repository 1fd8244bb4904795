"""Runs a loop over lists of tensors, on as many threads as torch uses, and makes its other arguments.

Numba's own threading layers would not do: one aborts when two threads enter it, and another after a fork.
"""

import contextlib
import ctypes
import os
from array import array
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gradkit.kernels.backend import Scalar, compute_dtype
from gradkit.kernels.calls.column import Column
from gradkit.kernels.compact import COMPACT
from gradkit.kernels.cpu.compiling import Dtypes, compiled
from gradkit.kernels.cpu.spans import Loop

# Waking a thread takes about as long as this many elements do.
_ELEMENTS_PER_THREAD = 1 << 18
# An output this large has left a core's cache before it is read again, so it is written straight to memory.
STREAMING_BYTES = 4 << 20

_C_TYPES: dict[torch.dtype, Any] = {
    torch.float32: ctypes.c_float,
    torch.float64: ctypes.c_double,
    torch.bool: ctypes.c_bool,
}

Columns = Sequence[Sequence[Tensor] | None]
Bound = Callable[[Sequence[int], object], None]  # takes the addresses, and what keeps their memory alive

_pool: ThreadPoolExecutor


def _start_pool() -> None:
    global _pool
    _pool = ThreadPoolExecutor(os.cpu_count(), thread_name_prefix="gradkit")  # threads start when needed


_start_pool()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_start_pool)


def run(
    loop: Loop, lead: Sequence[Tensor], others: Columns, *arguments: Any, integers: Sequence[int] = ()
) -> None:
    """Calls `loop(span, lead[i], *(column[i] for column in others), *arguments)` on every span of `lead`.

    The loop gets a pointer for each tensor, and None for a column that is None. After them comes its own of
    `integers`, if there are any.
    """
    columns = (first := Column.of(lead), *[Column.of(column) if column else None for column in others])
    words = [bytes(8), first.length_words]
    for column in filter(None, columns):
        words += (
            (column.address_words, column.exponent_words)
            if COMPACT in column.formats
            else [column.address_words]
        )
    dtypes = [next(iter(column.formats)) if column else None for column in columns]
    if integers:
        words.append(array("q", integers).tobytes())
        dtypes.append(torch.int64)
    call = (np.frombuffer(bytearray().join(words), np.int64), len(lead), arguments)
    _spread(compiled(loop, tuple(dtypes), call), call, sum(first.lengths), columns)


def bound(loop: Loop, dtypes: Dtypes, length: int, *arguments: Any) -> Bound:
    """`run` for one entry that comes back at other addresses, with next to no Python."""
    kernel = compiled(loop, dtypes, (np.zeros(1, np.int64), 1, arguments))

    def run_at(addresses: Sequence[int], tensors: object) -> None:
        _spread(kernel, (np.array((0, length, *addresses), np.int64), 1, arguments), length, tensors)

    return run_at


def _spread(kernel: Loop, call: tuple[Any, ...], elements: int, columns: object) -> None:
    wanted = min(elements // _ELEMENTS_PER_THREAD, torch.get_num_threads())
    if wanted < 2:
        kernel(*call)
        return
    helpers: list[Future[None]] = []
    with contextlib.suppress(RuntimeError):  # no thread can start, as at exit: this one takes every span
        for _ in range(wanted - 1):
            helpers.append(_pool.submit(_help, kernel, call, columns))
    kernel(*call)
    for helper in helpers:
        if not helper.cancel():
            helper.result()


def _help(kernel: Loop, call: tuple[Any, ...], columns: object) -> None:
    """Holding `columns` keeps their memory alive if Ctrl-C takes the caller away."""
    kernel(*call)


def outgrows_cache(outputs: Sequence[Tensor]) -> bool:
    column = Column.of(outputs)
    return sum(column.lengths) * column.itemsize >= STREAMING_BYTES


def read_scalar(scalar: Scalar) -> float:
    """Reads through the address, so that code which counts or forbids waits for a device sees none."""
    if isinstance(scalar, Tensor):
        return float(_C_TYPES[scalar.dtype].from_address(scalar.data_ptr()).value)
    return scalar


def operand(scalar: Scalar, *tensors: Tensor) -> np.float32 | np.float64:
    """The scalar in the dtype of arithmetic on the tensors."""
    if compute_dtype(*tensors) == torch.float64:
        return np.float64(read_scalar(scalar))
    return np.float32(ctypes.c_float(read_scalar(scalar)).value)  # NumPy's own rounding warns on overflow
