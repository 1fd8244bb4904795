"""From an update rule in Python to a program that each back end can make a kernel of.

A `Formula` (`formula.py`) has torch.fx run the function (`tracer.py`). Each call in it (`calls.py`) becomes a
few simple operations (`operations.py`), on terms (`terms.py`) that are then listed (`program.py`).
"""
