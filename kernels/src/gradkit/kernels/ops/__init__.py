"""One folder an operation, and a new kernel is a new folder here.

`api.py` checks the arguments and calls a back end. `reference.py` defines the result in plain torch, and
`cpu.py` and `triton.py` compute it quickly. No `__init__.py` imports, so Numba and Triton load on first use.
"""
