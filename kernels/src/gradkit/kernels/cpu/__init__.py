"""The runtime of the CPU kernels: vectorised loops that Numba compiles on first use and keeps on disk."""

import importlib


def __getattr__(name: str) -> object:
    """The back end imports every kernel, and they import this package. So it is found only when asked for."""
    if name != "CpuBackend":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return importlib.import_module(f"{__name__}.backend").CpuBackend
