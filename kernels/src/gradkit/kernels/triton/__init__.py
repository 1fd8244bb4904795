"""The runtime of the Triton kernels, for GPUs.

A program handles one *tile* of one tensor, which it finds in a table of addresses (`tables.py`), so one
launch serves any number of tensors. Kernels are compiled for dtypes and modes alone (`launch.py`). Each tile
picks its own path: 128-bit accesses if it is whole and aligned, and masked ones otherwise (`tiles.py`).
"""
