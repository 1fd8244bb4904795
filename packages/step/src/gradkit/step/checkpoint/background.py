"""The one save that may be running behind the training, and the failures that nobody has been told of."""

import atexit
import ctypes
import functools
import logging
import multiprocessing
import multiprocessing.util
import os
import sys
import threading
from collections.abc import Callable, Collection
from concurrent.futures import Future, wait
from pathlib import Path

LOGGER = logging.getLogger("gradkit.step.checkpoint")

_AFTER_OTHERS = -1000


class _Save(Future[None]):
    """Knows whether anyone has been told how it ended."""

    was_read = False

    def result(self, timeout: float | None = None) -> None:
        self.exception(timeout)
        super().result()

    def exception(self, timeout: float | None = None) -> BaseException | None:
        error = super().exception(timeout)
        self.was_read = True
        return error


_running: list[tuple[_Save, threading.Thread]] = []  # at most one
_failed: dict[Path, tuple[_Save, str]] = {}  # where the last save failed, and why
if hasattr(os, "register_at_fork"):
    for _table in (_running, _failed):  # a child has no thread to wait for, and has saved nothing
        os.register_at_fork(after_in_child=_table.clear)


def start_save(path: Path, write: Callable[[], None]) -> Future[None]:
    save = _Save()
    save.set_running_or_notify_cancel()  # cancelled on one rank, it would leave the others waiting
    _watch_exit(os.getpid())

    def run() -> None:
        try:
            write()
        except BaseException as error:
            LOGGER.error("A save in the background failed. %s", error)  # the program may never ask, or end
            _failed[path] = save, str(error)
            save.set_exception(error)
        else:
            save.set_result(None)

    thread = threading.Thread(target=run, name="gradkit-save", daemon=False)  # Python waits for it at exit
    thread.start()
    _running.append((save, thread))
    return save


def finish_last_save() -> None:
    for save, thread in _running:
        wait([save])
        if thread is not threading.current_thread():
            thread.join()  # for its callbacks, which may read the error
    _running.clear()


def read_failures() -> list[Path]:
    """Where a save failed, and this rank has asked its future."""
    return [path for path, (save, _) in _failed.items() if save.was_read]


def forget_failures(paths: Collection[Path]) -> list[str]:
    """Returns their causes."""
    return [_failed.pop(path)[1] for path in paths if path in _failed]


@functools.cache
def _watch_exit(process: int) -> None:
    """Once for each process."""
    if multiprocessing.parent_process() is None:
        atexit.register(_fail_if_untold, can_wait=sys.platform == "linux")
    else:  # a forked one runs no exit handlers
        multiprocessing.util.Finalize(None, _fail_if_untold, exitpriority=_AFTER_OTHERS)


def _fail_if_untold(can_wait: bool = False) -> None:
    """Changes the exit status once the script has ended. Python ignores whatever an exit handler raises."""
    finish_last_save()
    untold = [cause for save, cause in _failed.values() if not save.was_read]
    for cause in untold:
        LOGGER.error("The exit status is 1, because a save in the background failed. %s", cause)
    if untold and can_wait:
        # From a handler of the C library, so that Python first runs the other handlers and closes its files.
        library = ctypes.CDLL(None)
        library["__cxa_atexit"](library["_exit"], ctypes.c_void_p(1), None)
    elif untold:
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(1)
