"""Finding out before the work begins that it cannot fit in memory, or that its results cannot be written."""

import os
import sys
import tempfile
from pathlib import Path

from gradkit.tools.errors import CommandError

# Beyond any real use, and small enough for torch's and Python's own integers.
MOST = 2**40
MOST_THREADS = 4096
MOST_RANKS = 2**17


def memory_bytes() -> int:
    """This node's, where the system says."""
    try:
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    except (AttributeError, ValueError, OSError):
        return sys.maxsize


def check_memory(nbytes: float, what: str, way_out: str) -> None:
    """`nbytes` is a lower bound. Linux grants far more than it has, and then kills the process in silence."""
    if nbytes > memory_bytes():
        raise CommandError(
            f"{what} would run out of memory: this node has {memory_bytes() / 2**30:.0f} GiB. {way_out}"
        )


def check_writable(path: Path, flag: str) -> None:
    """It leaves the file, or its absence, as it is."""
    try:
        target = Path(os.path.realpath(path))
        if not path.exists() and not target.is_symlink():  # which only a loop of links still is
            with tempfile.TemporaryFile(dir=target.parent, buffering=0) as probe:
                probe.write(b"\n")
        elif not path.is_fifo():  # whose reader would take this for the end
            with path.open("ab", buffering=0) as file:
                file.write(b"")  # a full device refuses even that
    except OSError as error:
        raise cannot_write(path, flag, error) from None


def beginning_of(path: Path) -> bytes:
    """Enough to tell what wrote a file. Empty if there is none, or if it is a pipe or a device."""
    if not path.is_file():
        return b""
    with path.open("rb") as file:
        return file.read(256).strip()


def cannot_write(path: Path, flag: str, error: OSError) -> CommandError:
    return CommandError(f"Cannot write {path}: {error.strerror}. Pass another {flag}.")
