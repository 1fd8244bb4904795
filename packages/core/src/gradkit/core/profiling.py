"""Ranges in torch's profiler."""

from contextlib import AbstractContextManager, nullcontext

import torch

from gradkit.core.torch_private import is_profiling

_NOTHING = nullcontext()


def profiled(name: str) -> AbstractContextManager[object]:
    """`record_function` takes microseconds even with no profiler, so it is used only with one."""
    return torch.profiler.record_function(f"gradkit::{name}") if is_profiling() else _NOTHING
