"""Whether Triton can build kernels here. It imports without its tools, and fails only at a first launch."""

import os
import shutil
import sys
import sysconfig
from pathlib import Path

import torch
import triton
import triton.language as tl

from gradkit.kernels.triton.launch import INTERPRETED, kernel, launch


@kernel
def _trial(unused: tl.int64) -> None:
    pass


def why_it_cannot_build(device: torch.device) -> str | None:
    if INTERPRETED or not torch.cuda.is_available():
        return None
    try:
        _check_c_tools()
        launch(_trial, device, 1, 0)
    except Exception as error:  # a compiler, the driver, the cache or ptxas may each raise anything
        return (
            f"Triton cannot build kernels for {device} ({type(error).__name__}: {error}). It needs a C "
            "compiler, Python.h, a cache that it can write to, and a GPU that it supports. On Debian or "
            "Ubuntu, run `apt install gcc python3-dev`."
        )
    return None


def _check_c_tools() -> None:
    """Where Triton compiles a C launcher for each kernel, its cache may hold the trial's and lack others."""
    driver = sys.modules[type(triton.runtime.driver.active).__module__]
    if sys.platform != "linux" or not hasattr(driver, "make_launcher") or triton.knobs.build.impl:
        return
    if not any(map(shutil.which, [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"])):
        raise FileNotFoundError("no C compiler")
    if not Path(sysconfig.get_path("include", "posix_prefix"), "Python.h").exists():
        raise FileNotFoundError("no Python.h")
