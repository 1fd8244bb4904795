"""The checkpoint's folder: generations, and the pointer whose atomic replacement completes a save.

Jobs can share a folder without a lock. A generation starts with a ticket, and becomes current only by the
renaming of that ticket to the pointer. Whoever deletes a generation first sees to it that the ticket is gone,
and only then reads the pointer. So what is deleted is not current, and can never become so.

Advisory locks, which end with their process, only spare work that is under way. Safety never needs one.
"""

import contextlib
import errno
import json
import os
import re
import secrets
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from gradkit.core import CheckpointError, NoCheckpointError
from gradkit.step.checkpoint.index import INDEX, damaged

if sys.platform != "win32":
    import fcntl

FORMAT = 2  # which added narrow masters and moments, and changed nothing else
POINTER = "gradkit-checkpoint.json"

_GENERATION = re.compile(r"generation-[0-9a-f]{16}")
_UNDER_WAY = re.compile(r"generation-[0-9a-f]{16}\.(ticket|lock)")
_FIRST_POINTER = re.compile(r"gradkit-checkpoint\.json(\.[0-9a-f]{16})?\.tmp")
_OWN_FILE = re.compile(r"__\d+_\d+\.distcp|\.metadata(\.tmp)?|index\.json")


class _Pointer(NamedTuple):
    generation: str | None  # None until the first save completes
    index_sha256: str | None

    def encode(self) -> bytes:
        return json.dumps({"format": FORMAT, **self._asdict()}).encode() + b"\n"


class _NewerFormatError(CheckpointError):
    pass


@contextlib.contextmanager
def current_generation(path: Path) -> Iterator[tuple[Path, str]]:
    """The generation to load, and the checksum of its index. Where locks work, it stays meanwhile."""
    pointer = _read_pointer(path)
    if pointer is None or pointer.generation is None:
        raise NoCheckpointError("There is no checkpoint: no save to this path has completed.")
    with _locked(path / pointer.generation / INDEX, shared=True):
        yield path / pointer.generation, str(pointer.index_sha256)


@contextlib.contextmanager
def new_generation(path: Path) -> Iterator[Path]:
    """An empty generation beside the current one. Afterwards, only the one that is then current stays."""
    _give_pointer(path)
    _sweep(path, revoke=True)  # first, because the debris of a killed save may be what fills the disk
    while True:
        generation = path / f"generation-{secrets.token_hex(8)}"
        _lock_of(generation).touch(exist_ok=False)
        try:
            with _locked(_lock_of(generation)) as is_ours:
                if is_ours and _lock_of(generation).exists():  # or else another job's sweep came first
                    _ticket_of(generation).touch(exist_ok=False)
                    generation.mkdir()
                    yield generation
                    return
        finally:
            _revoke(generation)
            _sweep(path, revoke=False)


def switch_to(generation: Path, index_sha256: str) -> None:
    _sync_folder(generation)
    ticket = _ticket_of(generation)
    write_durably(ticket, _Pointer(generation.name, index_sha256).encode(), "r+b")  # never creates it again
    _sync_folder(generation.parent)
    os.replace(ticket, generation.parent / POINTER)
    _sync_folder(generation.parent)


@contextlib.contextmanager
def naming_rivals(generation: Path) -> Iterator[None]:
    """Explains files that go missing while they are written."""
    try:
        yield
    except (OSError, CheckpointError) as error:
        if _ticket_of(generation).exists() or _is_current(generation):
            raise
        raise CheckpointError(
            "Another job began a save to this folder, and with no file locks here took this one for debris. "
            f"Give each job a folder of its own, on a file system that all its ranks share. ({error})"
        ) from error


def write_durably(file: Path, content: bytes, mode: str = "wb") -> None:
    with file.open(mode) as stream:
        stream.write(content)
        stream.flush()
        os.fsync(stream.fileno())


def _give_pointer(path: Path) -> None:
    """Gives a new folder a pointer to nothing, so that a killed first save is recognised."""
    try:
        is_new = _read_pointer(path) is None
    except CheckpointError as error:
        if isinstance(error, _NewerFormatError) or not (path / POINTER).is_file():
            raise
        is_new = False  # a damaged checkpoint may be saved over
    if is_new:
        path.mkdir(parents=True, exist_ok=True)
        _sync_folder(path.parent)
        first = path / f"{POINTER}.{secrets.token_hex(8)}.tmp"
        write_durably(first, _Pointer(None, None).encode())
        with contextlib.suppress(FileNotFoundError):
            if not (path / POINTER).exists():
                os.replace(first, path / POINTER)
        _sync_folder(path)
    # A slower job may be just before that rename, which must not undo the save that begins here.
    for name in filter(_FIRST_POINTER.fullmatch, os.listdir(path)):
        (path / name).unlink(missing_ok=True)


def _sweep(path: Path, *, revoke: bool) -> None:
    """Deletes old generations, and with `revoke` those of saves that died. What resists is left."""
    with contextlib.suppress(OSError, CheckpointError):
        names = os.listdir(path)
        if revoke:
            for name in filter(_UNDER_WAY.fullmatch, names):
                with _locked(_lock_of(path / name)) as is_abandoned:
                    if is_abandoned:
                        _revoke(path / name)
        for generation in (path / name for name in filter(_GENERATION.fullmatch, names)):
            if generation.is_symlink() or _ticket_of(generation).exists():
                continue
            pointer = _read_pointer(path)
            if pointer is None or not (path / (pointer.generation or "")).is_dir():
                return  # a damaged pointer is no guide to what is worth keeping
            if pointer.generation != generation.name and not _is_being_loaded(generation):
                _delete_generation(generation)


def _revoke(generation: Path) -> None:
    for file in (_ticket_of(generation), _lock_of(generation)):
        with contextlib.suppress(OSError):
            file.unlink()


def _lock_of(generation: Path) -> Path:
    return generation.with_suffix(".lock")  # not the ticket itself: on SMB, a lock would bar writing to that


def _ticket_of(generation: Path) -> Path:
    return generation.with_suffix(".ticket")


def _is_current(generation: Path) -> bool:
    with contextlib.suppress(OSError, CheckpointError):
        pointer = _read_pointer(generation.parent)
        return pointer is not None and pointer.generation == generation.name
    return False


def _is_being_loaded(generation: Path) -> bool:
    with _locked(generation / INDEX) as is_free:
        return not is_free


def _delete_generation(folder: Path) -> None:
    with contextlib.suppress(OSError):
        for name in filter(_OWN_FILE.fullmatch, os.listdir(folder)):
            (folder / name).unlink(missing_ok=True)
        folder.rmdir()


def _read_pointer(path: Path) -> _Pointer | None:
    """None where nothing is in the way of a first save."""
    if not (path / POINTER).exists():
        try:
            _check_vacant(path)
            return None
        except CheckpointError:
            if not (path / POINTER).exists():  # or else another job's first save has just begun
                raise
    content = (path / POINTER).read_bytes()
    try:
        fields = json.loads(content)
        if fields["format"] > FORMAT:
            raise _NewerFormatError(
                f"The checkpoint has the newer format {fields['format']}, and this gradkit knows up to "
                f"{FORMAT}. Upgrade gradkit."
            )
        pointer = _Pointer(fields["generation"], fields["index_sha256"])
        is_valid = fields["format"] in range(1, FORMAT + 1) and (
            pointer == (None, None) or _GENERATION.fullmatch(fields["generation"])
        )
    except (ValueError, KeyError, TypeError):
        is_valid = False
    if not is_valid:
        raise damaged(f"{POINTER} is truncated or corrupted")
    return pointer


def _check_vacant(path: Path) -> None:
    if not path.exists():
        return
    if not path.is_dir():
        raise CheckpointError("That is a file, and a checkpoint is a folder. Pass another path.")
    names = sorted(n for n in os.listdir(path) if n != "lost+found" and not _FIRST_POINTER.fullmatch(n))
    if any(map(_GENERATION.fullmatch, names)):
        raise damaged(f"{POINTER} is missing")
    if names:
        raise CheckpointError(
            f"The folder is not a gradkit checkpoint, and not empty: it holds {names[0]}. "
            "Give each checkpoint a folder of its own."
        )


def _sync_folder(folder: Path) -> None:
    try:
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
    except OSError as error:
        if error.errno not in (errno.EACCES, errno.EINVAL, errno.ENOTSUP):  # where folders cannot be synced
            raise


@contextlib.contextmanager
def _locked(file: Path, *, shared: bool = False) -> Iterator[bool]:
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


def _unlock(descriptor: int) -> None:
    with contextlib.suppress(OSError):
        fcntl.flock(descriptor, fcntl.LOCK_UN)  # closing is not enough if a data loader has forked meanwhile
