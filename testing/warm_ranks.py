"""What every test rank would repeat, done once in the process that ranks are forked from.

Only that process imports it.
"""

import fcntl
import tempfile

import numba

import gradkit.step  # noqa: F401
from gradkit.kernels.cpu import compiling
from testing.memory import freeze_heap

_turns, _compile = tempfile.TemporaryFile(), compiling._compile  # noqa: SIM115 (the ranks inherit it)


def _compile_in_turn(*arguments):
    """Ranks share the cores, so one compiles a kernel, and the others then find it on disk."""
    fcntl.lockf(_turns, fcntl.LOCK_EX)  # which ends with a rank that is killed
    try:
        return _compile(*arguments)
    finally:
        fcntl.lockf(_turns, fcntl.LOCK_UN)


compiling._compile = _compile_in_turn
numba.njit(lambda: 0)()  # Numba loads most of itself in its first compilation
freeze_heap()
