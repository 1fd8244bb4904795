"""The runtime of the CPU kernels: vectorised loops that Numba compiles on first use and keeps on disk."""
