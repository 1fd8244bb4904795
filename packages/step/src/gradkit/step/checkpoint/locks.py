"""Advisory locks, which end with their process. They spare work that is under way: safety never needs one."""

import contextlib
import os
import sys
from collections.abc import Iterator
from pathlib import Path

if sys.platform != "win32":
    import fcntl


@contextlib.contextmanager
def locked(file: Path, *, shared: bool = False) -> Iterator[bool]:
    """Never waits. Yields False if someone else holds it, and True even for no file or no locks here."""
    with contextlib.ExitStack() as stack:
        is_free = True
        try:
            if sys.platform != "win32":
                descriptor = os.open(file, os.O_RDONLY if shared else os.O_RDWR)  # as NFS wants them
                stack.callback(os.close, descriptor)
                fcntl.flock(descriptor, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | fcntl.LOCK_NB)
                stack.callback(_unlock, descriptor)
        except OSError as error:
            is_free = not isinstance(error, BlockingIOError)
        yield is_free


def is_locked(file: Path) -> bool:
    with locked(file) as is_free:
        return not is_free


def _unlock(descriptor: int) -> None:
    with contextlib.suppress(OSError):
        fcntl.flock(descriptor, fcntl.LOCK_UN)  # closing is not enough if a data loader has forked meanwhile
