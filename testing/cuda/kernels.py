"""Gives gradkit's Triton kernels their values. Its launchers, tables and pinned copies run as they are.

Triton compiles and launches each kernel, and the stream then runs the reference on the same bytes. With
TRITON_INTERPRET=1, the stream runs the kernel itself in the interpreter, which takes far longer.
"""

import ctypes
import dataclasses
import functools
import itertools
import traceback
from array import array
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from gradkit.kernels import ReferenceBackend, selection
from gradkit.kernels.backends.triton import TritonBackend
from gradkit.kernels.compact import Compact
from gradkit.kernels.compact_tensor import compact_of
from gradkit.kernels.internal import Column, block_count, span_of
from gradkit.kernels.triton import launch

runtime = ctypes.CDLL("libcudart.so.13")
runtime.stand_in_is_capturing.restype = ctypes.c_bool
runtime.stand_in_pinned_bytes.restype = ctypes.c_size_t

_numbers = itertools.count(1)
_works: dict[int, tuple[Callable[[], object], bool]] = {}  # and whether a graph may run it again


def give_values() -> None:
    if launch.INTERPRETED:
        launch.runner = _interpret_on_stream
    else:
        selection.loaded["triton"] = TritonWithValues()


def _enqueue(work: Callable[[], object], device: torch.device) -> None:
    stream, number = ctypes.c_void_p(torch.cuda.current_stream(device).cuda_stream), next(_numbers)
    _works[number] = work, runtime.stand_in_is_capturing(stream)
    with torch.cuda.device(device):
        torch.cuda.check_error(runtime.cudaLaunchHostFunc(stream, _run, ctypes.c_void_p(number)))


@ctypes.CFUNCTYPE(None, ctypes.c_void_p)
def _run(number: int) -> None:
    work, is_kept = _works[number]
    if not is_kept:
        del _works[number]
    try:
        with torch.inference_mode():
            work()
    except Exception:
        runtime.stand_in_break_device(traceback.format_exc().encode())


def _interpret_on_stream(function: Any, device: torch.device, *arguments: Any) -> None:
    from gradkit.kernels.triton.interpreter import interpret

    _enqueue(functools.partial(interpret, function, *arguments), device)


def _memory(address: int, count: int, dtype: torch.dtype) -> Tensor:
    """Like a kernel's pointer, it keeps nothing alive."""
    if not count:
        return torch.empty(0, dtype=dtype, device="cpu")
    return torch.frombuffer((ctypes.c_byte * (count * dtype.itemsize)).from_address(address), dtype=dtype)


def _compact_memory(address: int, count: int, exponents: int) -> Tensor:
    codes = _memory(address, count, torch.float16)
    return compact_of(codes, _memory(exponents, block_count(count), torch.uint8), {count})


def _on_cpu(value: Any) -> Any:
    if isinstance(value, Compact):
        return _on_cpu([value])[0]
    if isinstance(value, Tensor):
        flat = _memory(value.data_ptr(), span_of(value) // value.itemsize, value.dtype)
        return flat.as_strided(value.shape, value.stride())
    if isinstance(value, list | tuple) and value and all(isinstance(each, Tensor) for each in value):
        column = Column.of(value)  # the table gets its addresses and lengths, which need not be its tensors'
        places = zip(array("q", column.address_words), array("q", column.length_words), strict=True)
        if isinstance(column[0], Compact):
            exponents = array("q", column.exponent_words)
            return [_compact_memory(*place, first) for place, first in zip(places, exponents, strict=True)]
        return [_memory(*place, column[0].dtype) for place in places]
    if dataclasses.is_dataclass(value):
        return dataclasses.replace(value, **{name: _on_cpu(each) for name, each in vars(value).items()})
    if isinstance(value, list | tuple):
        return getattr(value, "_make", list)(map(_on_cpu, value))
    return value


def _first_tensor(value: Any) -> Tensor:
    while not isinstance(value, Tensor):
        value = value.weights if dataclasses.is_dataclass(value) else value[0]
    return value


def _with_values(name: str) -> Any:
    launcher, reference = getattr(TritonBackend, name), getattr(ReferenceBackend(), name)

    def call(*arguments: Any, **options: Any) -> Any:
        result = launcher(*arguments, **options)
        aliases, target = list(map(_on_cpu, arguments)), _on_cpu(result)

        def work() -> None:
            values = reference(*aliases, **options)
            if target is not None:
                target.copy_(values)

        _enqueue(work, _first_tensor(arguments).device)
        return result

    call.__kwdefaults__ = launcher.__kwdefaults__  # which say whether it takes `squares`
    return staticmethod(call)


TritonWithValues = type(
    "TritonWithValues",
    (TritonBackend,),
    {name: _with_values(name) for name, each in vars(TritonBackend).items() if type(each) is staticmethod}
    | {"uses_only_addresses": True},
)
