"""The one save that may be running behind the training, and the failures that nobody has been told of."""

import functools
import logging
import os
import threading
from collections.abc import Callable, Collection
from concurrent.futures import Future, wait
from pathlib import Path

from gradkit.step.checkpoint.exit_status import fail_at_exit_if

LOGGER = logging.getLogger("gradkit.step.checkpoint")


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
    fail_at_exit_if(_has_untold_failure)


def _has_untold_failure() -> bool:
    finish_last_save()
    untold = [cause for save, cause in _failed.values() if not save.was_read]
    for cause in untold:
        LOGGER.error("The exit status is 1, because a save in the background failed. %s", cause)
    return bool(untold)
