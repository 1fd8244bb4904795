"""Compiles a loop for given dtypes, or finds it on disk.

A *loop* is a plain function `loop(span, *pointers, *arguments)` that handles one `Span` of one entry's
tensors. What is compiled is `_run_spans` around it, which any number of threads may enter at once.
"""

import functools
import hashlib
import os
import threading
import warnings
from pathlib import Path
from types import FunctionType
from typing import Any

import numba
import torch

from gradkit.kernels.compact import COMPACT
from gradkit.kernels.cpu.casts import ELEMENT_TYPES
from gradkit.kernels.cpu.intrinsics import (
    COMPACT_POINTER,
    OPTIONS,
    data_of,
    fence,
    helper,
    pointer_reader,
    take_number,
)
from gradkit.kernels.cpu.processor import NAME
from gradkit.kernels.cpu.spans import SPAN_ELEMENTS, Loop, Span

Dtypes = tuple[torch.dtype | str | None, ...]

_POINTED_TO: dict[Any, Any] = {**ELEMENT_TYPES, COMPACT: COMPACT_POINTER, None: None}
_compiled: dict[object, Loop] = {}

# A child that is forked in the middle of a compilation would wait for Numba's lock for ever.
_lock = threading.RLock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)


def compiled(loop: Loop, dtypes: Dtypes, call: tuple[Any, int, tuple[Any, ...]]) -> Loop:
    """`_run_spans` for this loop, these dtypes of its pointers, and the argument types of this call."""
    key = (loop, dtypes, *map(type, call[2]))
    if key not in _compiled:
        with _lock:
            if key not in _compiled:
                _compiled[key] = _compile(loop, dtypes, tuple(map(numba.typeof, call)))
    return _compiled[key]


# Each compiled copy of _run_spans has its own values for these two.
_loop: Any = None
_read_pointers: Any = None


def _run_spans(table: Any, entries: int, arguments: tuple[Any, ...]) -> None:
    """Takes spans until none is left. `table` holds a counter, the lengths, then each column's addresses."""
    counter = data_of(table)
    number, first = take_number(counter), 0
    for entry in range(entries):
        length = table[1 + entry]
        end = first + (length + SPAN_ELEMENTS - 1) // SPAN_ELEMENTS
        pointers = _read_pointers(counter, 1 + entries + entry, entries)
        while number < end:
            start = (number - first) * SPAN_ELEMENTS
            span = Span(number, start, min(start + SPAN_ELEMENTS, length))
            _loop(*((span,) + pointers + arguments))  # noqa: RUF005 (Numba takes one starred argument)
            number = take_number(counter)
        first = end
    fence()


def _compile(loop: Loop, dtypes: Dtypes, signature: tuple[Any, ...]) -> Loop:
    reader = pointer_reader([_POINTED_TO[dtype] for dtype in dtypes])
    scope = {**globals(), "_loop": _as_helper(loop), "_read_pointers": reader}
    function = FunctionType(_run_spans.__code__, scope)
    # Numba names cache files after the function. A name for each variant keeps ranks that compile at once
    # from swapping their code, and the digest catches edits to other files than this, which Numba misses.
    variant = repr((loop.__module__, dtypes, signature, _sources_and_processor())).encode()
    function.__qualname__ = f"{loop.__name__}_{hashlib.sha256(variant).hexdigest()[:16]}"
    try:
        return _through_cache(function, signature)
    except (OSError, RuntimeError):
        _warn_of_no_cache()
    dispatcher: Loop = _jit(signature)(function)
    return dispatcher


def _through_cache(function: FunctionType, signature: tuple[Any, ...]) -> Loop:
    try:
        dispatcher: Loop = _jit(signature, cache=True)(function)
    except Exception:
        # A crash or a full disk leaves files cut short, and unpickling those can raise almost anything.
        _jit(cache=True)(function).recompile()  # with nothing compiled yet, this only empties its index
        dispatcher = _jit(signature, cache=True)(function)
    return dispatcher


_as_helper = functools.cache(helper)
_jit: Any = functools.partial(numba.njit, nogil=True, **OPTIONS)


@functools.cache
def _sources_and_processor() -> str:
    # The whole package, since a loop may take a constant from any file.
    sources = b"".join(map(Path.read_bytes, sorted(Path(__file__).parents[1].rglob("*.py"))))
    return f"{hashlib.sha256(sources).hexdigest()} {numba.__version__} {NAME}"


@functools.cache
def _warn_of_no_cache() -> None:
    warnings.warn(
        "gradkit cannot keep its CPU kernels on disk, so every process compiles them again. "
        "Set NUMBA_CACHE_DIR to a folder that you can write.",
        stacklevel=1,
    )
