"""The one save that may be running behind the training, and what became of it."""

import logging
import os
import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import NamedTuple

LOGGER = logging.getLogger("gradkit.step.checkpoint")


class Outcome(NamedTuple):
    error: str | None = None
    was_read: bool = False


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


_last: list[tuple[_Save, threading.Thread]] = []  # at most one
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_last.clear)  # a child has no thread to wait for


def start_save(write: Callable[[], None]) -> Future[None]:
    save = _Save()
    save.set_running_or_notify_cancel()  # cancelled on one rank, it would leave the others waiting

    def run() -> None:
        try:
            write()
        except BaseException as error:
            LOGGER.error("A save in the background failed. %s", error)  # the program may never ask, or end
            save.set_exception(error)
        else:
            save.set_result(None)

    thread = threading.Thread(target=run, name="gradkit-save", daemon=False)  # Python waits for it at exit
    thread.start()
    _last.append((save, thread))
    return save


def finish_last_save() -> Outcome:
    """Waits for it. Each outcome is returned once."""
    if not _last:
        return Outcome()
    save, thread = _last[0]
    wait([save])
    if thread is not threading.current_thread():
        thread.join()  # for its callbacks, which may read the error
    _last.clear()
    was_read, error = save.was_read, save.exception()
    return Outcome(None if error is None else str(error), was_read)
