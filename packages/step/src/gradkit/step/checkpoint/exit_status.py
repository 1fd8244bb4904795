"""Changing the exit status once the script has ended. Python ignores whatever an exit handler raises."""

import atexit
import ctypes
import multiprocessing
import multiprocessing.util
import os
import sys
from collections.abc import Callable

_AFTER_OTHERS = -1000


def fail_at_exit_if(has_failed: Callable[[], bool]) -> None:
    def at_exit() -> None:
        if not has_failed():
            return
        if is_main and sys.platform == "linux":
            _exit_last()
        else:
            _exit_now()

    if is_main := multiprocessing.parent_process() is None:
        atexit.register(at_exit)
    else:  # a forked one runs no exit handlers
        multiprocessing.util.Finalize(None, at_exit, exitpriority=_AFTER_OTHERS)


def _exit_last() -> None:
    """From a handler of the C library, so that Python first runs the other handlers and closes its files."""
    library = ctypes.CDLL(None)
    library["__cxa_atexit"](library["_exit"], ctypes.c_void_p(1), None)


def _exit_now() -> None:
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(1)
