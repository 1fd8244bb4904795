"""From an update rule in Python to a program that each back end can make a kernel of.

A `Formula` (`formula.py`) has torch.fx run the function (`tracer.py`). Each of torch's operations becomes a
few simple ones (`operations.py`), on terms (`terms.py`) that are then listed as a `Program` (`program.py`).
"""
