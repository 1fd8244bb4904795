"""Makes Triton's interpreter treat a launch as a GPU does."""

import threading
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
