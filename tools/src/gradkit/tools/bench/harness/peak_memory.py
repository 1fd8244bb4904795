"""How much memory something takes at its peak."""

import ctypes
import gc
import os
import sys
from collections.abc import Callable
from pathlib import Path

import torch


class PeakMemory:
    """Counts from its creation: allocated bytes on a GPU, and the resident set on a CPU (Linux only)."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self.restart_peak()
        self._base = self._high_water_mark()

    def restart_peak(self) -> None:
        """Forgets temporaries so far, such as those of set-up."""
        while gc.collect():  # freeing one cycle can let another go, and the base must hold none of them
            pass
        if self._device.type == "cuda":
            torch.cuda.reset_peak_memory_stats(self._device)
        elif _can_see_resident_set():
            ctypes.CDLL(None).malloc_trim(0)
            Path("/proc/self/clear_refs").write_text("5")

    def peak_bytes(self) -> int | None:
        peak = self._high_water_mark()
        return None if peak is None or self._base is None else peak - self._base

    def peak_of_warm(self, step: Callable[[], object]) -> int | None:
        step()
        self.restart_peak()
        step()
        return self.peak_bytes()

    def _high_water_mark(self) -> int | None:
        if self._device.type == "cuda":
            return torch.cuda.max_memory_allocated(self._device)
        if not _can_see_resident_set():
            return None
        # A page that two ranks share is resident in both, and counts half for each.
        others_share = _bytes("status", "RssShmem") - _bytes("smaps_rollup", "Pss_Shmem")
        return _bytes("status", "VmHWM") - others_share


def _bytes(file: str, field: str) -> int:
    lines = Path("/proc/self", file).read_text().splitlines()
    return sum(int(line.split()[1]) * 1024 for line in lines if line.startswith(f"{field}:"))


def _can_see_resident_set() -> bool:
    on_linux = sys.platform == "linux" and os.access("/proc/self/clear_refs", os.W_OK)
    return on_linux and hasattr(ctypes.CDLL(None), "malloc_trim")
