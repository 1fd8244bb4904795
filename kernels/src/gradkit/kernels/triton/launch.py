"""Declares and launches kernels.

Every run-time argument is an int64 that Triton is told not to specialise: a count, an address, or the bits of
an fp64 number. So no length, alignment or value compiles anything new, and no float is cut to fp32.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.compiler import CompiledKernel

from gradkit.kernels.compact import COMPACT
from gradkit.kernels.errors import StateError

# Triton decides when a kernel is declared, so a later change of TRITON_INTERPRET does not count.
INTERPRETED: bool = triton.knobs.runtime.interpret

# bf16 is handled as its bits, because the interpreter's casts to and from it are wrong.
DTYPES: dict[object, tl.dtype] = {
    torch.bfloat16: tl.uint16,
    torch.float16: tl.float16,
    torch.float32: tl.float32,
    torch.float64: tl.float64,
    torch.int16: tl.int16,
    torch.int8: tl.int8,
    torch.uint8: tl.uint8,
    COMPACT: tl.uint32,  # only a mark, which nothing else uses
}

# For each kernel, device and choice of constants: the build, and the constants in their declared order.
_builds: dict[tuple[object, ...], tuple[Any, list[object]]] = {}


def kernel(function: Callable[..., None]) -> Any:
    """Declares a kernel, whose parameters are some `tl.int64` and then some `tl.constexpr`."""
    parameters = inspect.signature(function).parameters.values()
    words = [parameter.name for parameter in parameters if parameter.annotation is not tl.constexpr]
    return triton.jit(function, do_not_specialize=words)


device_function: Callable[[Callable[..., Any]], Any] = triton.jit
compile_time_function: Callable[[Callable[..., Any]], Any] = triton.constexpr_function


def register_budget(registers: int = 168) -> dict[str, int]:
    """Launch options for heavy kernels, which ptxas otherwise spills to fit in more programs."""
    return {"maxnreg": registers} if _is_nvidia() else {}


def keeping_denormals() -> dict[str, bool]:
    """Launch options for kernels that call libdevice, which would otherwise take such numbers for zero."""
    return {"enable_reflect_ftz": False} if _is_nvidia() else {}


@functools.cache
def _is_nvidia() -> bool:
    return not INTERPRETED and triton.runtime.driver.active.get_current_target().backend == "cuda"


@functools.cache
def warps_for(threads: int) -> int:
    """A warp has 32 threads on NVIDIA's GPUs, and 64 on most of AMD's."""
    return threads // (
        32 if INTERPRETED else int(triton.runtime.driver.active.get_current_target().warp_size)
    )


def launch(
    function: Any, device: torch.device, programs: int, *arguments: Tensor | int | None, **constants: object
) -> None:
    """Queues a kernel on the device's current stream. A tensor is passed as its address, and None as 0."""
    words = [argument.data_ptr() if isinstance(argument, Tensor) else argument or 0 for argument in arguments]
    runner(function, device, programs, words, constants)


def _run(
    function: Any, device: torch.device, programs: int, words: list[int], constants: dict[str, object]
) -> None:
    """Triton's search for a build costs more than the launch itself. No word can change what it finds."""
    key = (function.fn, device.index, *constants.items())
    # Triton launches on the current device, which is per thread and need not be that of the tensors.
    with torch.cuda.device(device.index if device.type == "cuda" else -1):
        if known := _builds.get(key):
            build, ordered = known
            build[programs, 1, 1](*words, *ordered)
            return
        build = function[(programs,)](*words, **constants, enable_fp_fusion=False)
    if isinstance(build, CompiledKernel):  # a hook of Triton's may have held the compiler back
        _builds[key] = build, [constants[name] for name in function.arg_names[len(words) :]]


def _interpret(
    function: Any, device: torch.device, programs: int, words: list[int], constants: dict[str, object]
) -> None:
    if device.type != "cpu":
        raise StateError(
            f"Triton's interpreter cannot follow addresses on {device}. Unset TRITON_INTERPRET, or run "
            'under use_backend("reference").'
        )
    from gradkit.kernels.triton.interpreter import interpret  # needs NumPy, which a GPU run does not

    interpret(function, programs, words, constants)


# What carries a launch out. Tests on a GPU that is not real put their own here.
runner = _interpret if INTERPRETED else _run
