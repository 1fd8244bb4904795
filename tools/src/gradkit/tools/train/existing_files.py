"""Refusing a run that would write over earlier work. It needs no torch, so the answer comes at once."""

import contextlib
import json
import os
from collections.abc import Iterator
from pathlib import Path

from gradkit.tools.errors import CommandError
from gradkit.tools.limits import beginning_of
from gradkit.tools.train.options import Options


@contextlib.contextmanager
def reserved(folder: Path | None) -> Iterator[None]:
    """Keeps other runs out of the folder of `--save`, which may hold no checkpoint until the last step."""
    with contextlib.ExitStack() as held:
        try:
            if folder and os.environ.get("RANK", "0") == "0":  # under torchrun, every rank comes here
                import fcntl

                folder.mkdir(parents=True, exist_ok=True)
                descriptor = os.open(folder, os.O_RDONLY)
                held.callback(os.close, descriptor)
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise CommandError(f"Another run is saving to {folder}. Pass another folder to --save.") from None
        except (ImportError, OSError):
            pass  # there are no locks here, or it is no place for a checkpoint, which the run will explain
        yield


def check_keeps_checkpoint(options: Options) -> None:
    if options.save and not options.resumes_in_place and _holds_checkpoint(options.save):
        raise CommandError(
            f"{options.save} already holds a checkpoint, which this run would replace. Go on from it with "
            f"--resume {options.save}, pass another folder to --save, or delete that one."
        )


def check_keeps_metrics_file(path: Path | None) -> None:
    if path and (beginning := beginning_of(path)) and b'{"step"' not in beginning:
        raise CommandError(f"{path} holds something other than metrics. Pass another file to --metrics.")


def _holds_checkpoint(folder: Path) -> bool:
    """A run that ended before its first save leaves a pointer to no generation."""
    pointer = folder / "gradkit-checkpoint.json"
    if not pointer.is_file():
        return False
    try:
        return json.loads(pointer.read_bytes())["generation"] is not None
    except (ValueError, KeyError, TypeError):
        return True  # a damaged one may still be worth restoring
