"""The CPU back end: vectorised loops that Numba compiles on first use and keeps on disk."""

from gradkit.kernels.cpu.backend import CpuBackend

__all__ = ["CpuBackend"]
