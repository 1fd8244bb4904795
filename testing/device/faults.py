"""What the simulation finds. Faults are collected and raised at its end, so that no rank is left waiting."""

import sys

_NOT_THE_CAUSE = ("testing.device", "torch.", "contextlib", "weakref", "unittest")


class DeviceFault(AssertionError):
    """A real device could compute something else, stall or hang."""


def callers():
    frame = sys._getframe(1)
    while frame is not None:
        module = frame.f_globals.get("__name__", "")
        if not module.startswith(_NOT_THE_CAUSE):
            yield module, frame
        frame = frame.f_back


def place():
    """The nearest callers outside torch, the kernels and the simulation."""
    found = []
    for module, frame in callers():
        if not module.startswith("gradkit.kernels"):
            found.append(f"{module.rpartition('.')[2]}.{frame.f_code.co_name}:{frame.f_lineno}")
        if len(found) == 2:
            break
    return " < ".join(found)
