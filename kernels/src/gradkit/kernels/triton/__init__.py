"""The runtime of the Triton kernels, for GPUs.

A program handles one *tile* of one tensor, which it finds in a table of addresses (`tables.py`), so one
launch serves any number of tensors. Kernels are compiled for dtypes and modes alone (`launch.py`). Each tile
picks its own path: 128-bit accesses if it is whole and aligned, and masked ones otherwise (`tiles.py`).
"""

import importlib


def __getattr__(name: str) -> object:
    """The back end imports every kernel, and they import this package. So it is found only when asked for."""
    if name != "TritonBackend":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return importlib.import_module(f"{__name__}.backend").TritonBackend
