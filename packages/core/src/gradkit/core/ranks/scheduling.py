"""How threads that communicate share the cores with those that compute."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import torch


@contextmanager
def batch_scheduled_threads() -> Iterator[None]:
    """Threads that start inside do not take a core from another thread when they wake.

    gloo's thread spins while a sender holds a connection's lock. If it has just taken that sender's core, it
    spins for a whole time slice, which is ten times what a small message takes.
    """
    is_changed = False
    with suppress(AttributeError, OSError):  # not Linux, or a sandbox that forbids it
        if os.sched_getscheduler(0) == os.SCHED_OTHER:
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
            is_changed = True
    try:
        yield
    finally:
        if is_changed:
            os.sched_setscheduler(0, os.SCHED_OTHER, os.sched_param(0))


def has_spare_cores(ranks: int) -> bool:
    """Whether this many ranks on a Linux node leave each other a core for work in the background."""
    return len(os.sched_getaffinity(0)) >= ranks * (torch.get_num_threads() + 1)
