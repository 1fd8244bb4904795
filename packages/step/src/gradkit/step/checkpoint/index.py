"""index.json: what a generation holds, and where. Every field is part of the stored format."""

import json
from typing import Any, NamedTuple

import torch

from gradkit.core import CheckpointError

INDEX = "index.json"
EXTRA = "extra"
SET_UP = "set-up"  # optional: it only lets a load accept more


class Chunk(NamedTuple):
    offsets: tuple[int, ...]
    sizes: tuple[int, ...]
    blob: str


class Version(NamedTuple):
    """The value of a key. It has several if cut along no named dimension, or if ranks differ."""

    shape: tuple[int, ...]
    dtype: str | None  # None for an object, which is one chunk
    chunks: tuple[Chunk, ...]
    slice: str
    ranks: tuple[int, ...] | None  # whose it is, if ranks differ


class Location(NamedTuple):
    """Of one blob: the output of `torch.save`."""

    file: str
    offset: int
    length: int
    crc32: int


class Index(NamedTuple):
    ranks: int
    entries: dict[str, list[Version]]
    blobs: dict[str, Location]

    def encode(self) -> bytes:
        entries = {key: [version._asdict() for version in versions] for key, versions in self.entries.items()}
        return json.dumps({**self._asdict(), "entries": entries}, separators=(",", ":")).encode() + b"\n"

    @classmethod
    def decode(cls, content: bytes) -> "Index":
        fields = json.loads(content)
        entries = {key: list(map(_version, versions)) for key, versions in fields["entries"].items()}
        return cls(fields["ranks"], entries, {name: Location(*at) for name, at in fields["blobs"].items()})


def damaged(cause: str) -> CheckpointError:
    return CheckpointError(f"The checkpoint is damaged: {cause}. Restore it from a copy, or load another.")


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def dtype_named(name: str | None) -> torch.dtype:
    dtype = vars(torch).get(str(name))
    if not isinstance(dtype, torch.dtype):
        raise ValueError(f"This version of torch has no dtype {name}.")
    return dtype


def _version(saved: dict[str, Any]) -> Version:
    chunks = tuple(Chunk(tuple(offsets), tuple(sizes), blob) for offsets, sizes, blob in saved["chunks"])
    ranks = None if saved["ranks"] is None else tuple(saved["ranks"])
    return Version(tuple(saved["shape"]), saved["dtype"], chunks, saved["slice"], ranks)
