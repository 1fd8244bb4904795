"""Makes Triton's interpreter treat a launch as a GPU does."""

import threading
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import numpy as np
import triton.language as tl
from triton.runtime.interpreter import TensorHandle

# The interpreter keeps the program's index in a global, and patches `tl` while it runs.
_one_at_a_time = threading.Lock()


def interpret(function: Any, programs: int, words: list[int], constants: dict[str, object]) -> None:
    # Left alone, it ignores annotations and gives each integer the narrowest type that holds it.
    typed = [tl.tensor(TensorHandle(np.array([word], np.int64), tl.int64), tl.int64) for word in words]
    with _one_at_a_time, np.errstate(all="ignore"):
        function[(programs,)](*typed, **constants)


def _by_numpy(function: Callable[..., Any]) -> Callable[..., Any]:
    def call(*tensors: Any) -> Any:
        first = tensors[0]
        return tl.tensor(
            TensorHandle(function(*(each.handle.data for each in tensors)), first.dtype), first.type
        )

    return call


# The interpreter cannot call the GPU's library of functions.
_FUNCTIONS = {"exp": np.exp, "log": np.log, "pow": np.power, "tanh": np.tanh, "atan2": np.arctan2}
libdevice = SimpleNamespace(**{name: _by_numpy(function) for name, function in _FUNCTIONS.items()})
