"""The checkpoint's folder: generations, and the pointer whose atomic replacement completes a save."""

import contextlib
import errno
import json
import os
import re
import secrets
from pathlib import Path
from typing import NamedTuple

from gradkit.core import CheckpointError, NoCheckpointError
from gradkit.step.checkpoint.errors import damaged

FORMAT = 1
POINTER = "gradkit-checkpoint.json"

_NEXT_POINTER = POINTER + ".tmp"
_GENERATION = re.compile(r"generation-[0-9a-f]{16}")
_OWN_FILE = re.compile(r"__\d+_\d+\.distcp|\.metadata(\.tmp)?|index\.json")


class Pointer(NamedTuple):
    generation: str | None  # None until the first save completes
    index_sha256: str | None


class _NewerFormatError(CheckpointError):
    pass


def current_generation(path: Path) -> tuple[str, str]:
    """The name of the generation to load, and the checksum of its index."""
    pointer = _read_pointer(path)
    if pointer is None or pointer.generation is None:
        raise NoCheckpointError("There is no checkpoint: no save to this path has completed.")
    return pointer.generation, str(pointer.index_sha256)


def begin_generation(path: Path) -> str:
    """Makes an empty generation beside the current one."""
    try:
        is_new = _read_pointer(path) is None
    except CheckpointError as error:
        if isinstance(error, _NewerFormatError) or not (path / POINTER).is_file():
            raise
        is_new = False  # a damaged checkpoint may be saved over
    if is_new:
        path.mkdir(parents=True, exist_ok=True)
        _sync_folder(path.parent)
        switch_to(path, Pointer(None, None))  # marks the folder, so that a killed first save is recognised
    sweep(path)  # first, because the debris of a killed save may be what fills the disk
    name = f"generation-{secrets.token_hex(8)}"
    (path / name).mkdir()
    return name


def switch_to(path: Path, pointer: Pointer) -> None:
    if pointer.generation is not None:
        _sync_folder(path / pointer.generation)
    write_durably(path / _NEXT_POINTER, json.dumps({"format": FORMAT, **pointer._asdict()}).encode() + b"\n")
    _sync_folder(path)
    os.replace(path / _NEXT_POINTER, path / POINTER)
    _sync_folder(path)


def sweep(path: Path) -> None:
    """Deletes what saves wrote into all generations but the current one. What resists is left."""
    with contextlib.suppress(OSError, CheckpointError):
        pointer = _read_pointer(path)
        if pointer is None or not (path / (pointer.generation or "")).is_dir():
            return  # a damaged pointer is no guide to what is worth keeping
        for folder in list(path.iterdir()):
            if (
                _GENERATION.fullmatch(folder.name)
                and folder.name != pointer.generation
                and not folder.is_symlink()
            ):
                _delete_generation(folder)


def write_durably(file: Path, content: bytes) -> None:
    with file.open("wb") as stream:
        stream.write(content)
        stream.flush()
        os.fsync(stream.fileno())


def _delete_generation(folder: Path) -> None:
    with contextlib.suppress(OSError):
        for file in list(folder.iterdir()):
            if _OWN_FILE.fullmatch(file.name):
                file.unlink()
        folder.rmdir()


def _read_pointer(path: Path) -> Pointer | None:
    """None where nothing is in the way of a first save."""
    if not (path / POINTER).exists():
        _check_vacant(path)
        return None
    content = (path / POINTER).read_bytes()
    try:
        fields = json.loads(content)
        if fields["format"] > FORMAT:
            raise _NewerFormatError(
                f"The checkpoint has the newer format {fields['format']}, and this gradkit knows up to "
                f"{FORMAT}. Upgrade gradkit."
            )
        pointer = Pointer(fields["generation"], fields["index_sha256"])
        is_valid = fields["format"] == FORMAT and (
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
    names = sorted({file.name for file in path.iterdir()} - {_NEXT_POINTER, "lost+found"})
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
