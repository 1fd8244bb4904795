"""Gathers each kernel's Triton form, and finds out whether Triton can build them here."""

import os
import shutil
import sys
import sysconfig
from pathlib import Path

import torch
import triton
import triton.language as tl

from gradkit.kernels.ops.elementwise import triton as elementwise
from gradkit.kernels.ops.masters import triton as masters
from gradkit.kernels.ops.muon import triton as muon
from gradkit.kernels.ops.norms import triton as norms
from gradkit.kernels.ops.rows import triton as rows
from gradkit.kernels.ops.update import triton as update
from gradkit.kernels.ops.update.adamw import TracedAdamW
from gradkit.kernels.triton.launch import INTERPRETED, kernel, launch


class TritonBackend(TracedAdamW):
    """Launches on the current stream of the tensors' device, and never waits for it."""

    name = "triton"
    uses_only_addresses = True  # so a prepared call may pass tensors that are empty, or dense in any order

    accumulate = staticmethod(elementwise.accumulate)
    add_cast = staticmethod(elementwise.add_cast)
    scale = staticmethod(elementwise.scale)
    power_sums = staticmethod(norms.power_sums)
    sum_rows = staticmethod(rows.sum_rows)
    pack_int8 = staticmethod(rows.pack_int8)
    sum_int8 = staticmethod(rows.sum_rows)
    traced_update = staticmethod(update.traced_update)
    join_master = staticmethod(masters.join_master)
    split_master = staticmethod(masters.split_master)
    push_momenta = staticmethod(muon.push_momenta)

    def serves(self, device: torch.device) -> bool:
        return device.type == "cuda" or (INTERPRETED and device.type == "cpu")

    def why_it_cannot_build(self, device: torch.device) -> str | None:
        """Triton imports without its tools, and fails only at a first launch."""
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


@kernel
def _trial(unused: tl.int64) -> None:
    pass


def _check_c_tools() -> None:
    """Where Triton compiles a C launcher for each kernel, its cache may hold the trial's and lack others."""
    driver = sys.modules[type(triton.runtime.driver.active).__module__]
    if sys.platform != "linux" or not hasattr(driver, "make_launcher") or triton.knobs.build.impl:
        return
    if not any(map(shutil.which, [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"])):
        raise FileNotFoundError("no C compiler")
    if not Path(sysconfig.get_path("include", "posix_prefix"), "Python.h").exists():
        raise FileNotFoundError("no Python.h")
