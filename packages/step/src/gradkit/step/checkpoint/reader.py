"""Reading boxes and objects from a generation. It checks every byte that it uses, and unpickles no code.

A large tensor is never in memory whole.
"""

import hashlib
import importlib
import io
import math
import pickle
import struct
import sys
import zipfile
import zlib
from collections.abc import Iterator, Mapping, Sequence
from itertools import compress
from pathlib import Path
from typing import Any, BinaryIO

import torch
from torch import Tensor

from gradkit.core import CheckpointError
from gradkit.core.internal import Box, boxes_of, copy_overlap, local_tensor
from gradkit.step.checkpoint.index import INDEX, SET_UP, Chunk, Index, Location, Version, damaged, dtype_named
from gradkit.step.shards.region import Region

WINDOW_BYTES = 1 << 20

_ZIP_HEADER = struct.Struct("<26xHH")  # it ends with the lengths of the name and of the padding that follow


class Reader:
    def __init__(self, folder: Path, index_sha256: str, rank: int, ranks: int, takes_first: bool) -> None:
        """With `takes_first`, another number of ranks gets the first one's value wherever one will do."""
        self._folder, self._rank, self._ranks, self._takes_first = folder, rank, ranks, takes_first
        self._checked: set[str] = set()  # blobs
        # As a save does before its trial of `weights_only`, which takes DTensors only after this import.
        importlib.import_module("torch.distributed.checkpoint")
        if not (folder / INDEX).is_file():
            raise damaged(f"{folder.name}/{INDEX} is missing")
        content = (folder / INDEX).read_bytes()
        if hashlib.sha256(content).hexdigest() != index_sha256:
            raise damaged(f"{INDEX} is truncated or corrupted, for its checksum is wrong")
        self.index = Index.decode(content)

    def check_files(self) -> None:
        """Finds missing and truncated files, even those that this load has no use for."""
        sizes: dict[str, int] = {}
        for file, offset, length, _ in self.index.blobs.values():
            sizes[file] = max(sizes.get(file, 0), offset + length)
        for file, size in sizes.items():
            if not self._path_of(file).is_file():
                raise damaged(f"{file} is missing")
            if (found := self._path_of(file).stat().st_size) < size:
                raise damaged(f"{file} is truncated to {found} of its {size} bytes")
        self._check(".metadata")

    def versions(self, key: str) -> list[Version]:
        """Those of all ranks. There are none if the key was not saved."""
        return self.index.entries.get(key, [])

    def is_own(self, version: Version) -> bool:
        return version.ranks is None or (self._ranks == self.index.ranks and self._rank in version.ranks)

    def version(
        self, key: str, region: Region | None = None, *, slice: str = "", or_first: bool = False
    ) -> Version:
        """This rank's value of a key. `or_first` says that the first rank's could stand in for it."""
        versions = self._of_slice(key, region.slice if region else slice)
        version = versions[0]
        if version.ranks is not None:
            own = list(filter(self.is_own, versions))
            if not own and not or_first:
                raise CheckpointError(
                    f"The {self.index.ranks} ranks that saved {key} held different values under that name, "
                    "so it loads only on the same ranks. To reshard it, load it there, give each stage or "
                    "expert names of its own or declare the sharding with set_layout, and save again."
                )
            if not (own or self._takes_first or self._are_equal(key, versions)):
                raise CheckpointError(
                    f"{key} differed between the {self.index.ranks} ranks that saved it, so this one of "
                    f"{self._ranks} has none of its own. To give every rank the first one's, pass "
                    "if_ranks_differed='first', and derive each rank's seed and data position from that."
                )
            version = (own or versions)[0]
        if region is not None and (version.dtype is None or version.shape != region.shape):
            raise CheckpointError(
                f"{key} has shape {version.shape} in the checkpoint and {region.shape} here. "
                "Load it into the model that saved it."
            )
        return version

    def read_object(self, key: str, version: Version) -> Any:
        if version.dtype is not None:
            raise CheckpointError(
                f"{key} is a dense tensor only in the checkpoint. Load it into what saved it."
            )
        return self._decoded(key, version.chunks[0].blob)

    def set_ups(self, *, own: bool = False) -> list[dict[str, Any]]:
        """What the saving ranks, or only this one, noted of their labels and replicas."""
        versions = [version for version in self.versions(SET_UP) if not own or self.is_own(version)]
        return [self.read_object(SET_UP, version) for version in versions]

    def read_into(self, key: str, region: Region, out: Tensor, version: Version | None = None) -> Tensor:
        """Fills and returns `out`. On the meta device, it only checks that it could."""
        version, boxes = version or self.version(key, region), region.boxes(out)
        dtype, missing = dtype_named(version.dtype), sum(box.values.numel() for box in boxes)
        for chunk in version.chunks:
            counts = [_elements_in_both(chunk, box) for box in boxes]
            targets, missing = list(compress(boxes, counts)), missing - sum(counts)
            if targets and out.is_meta:
                self._check(chunk.blob)
            elif targets:
                for source in self._boxes_of(key, chunk, dtype):
                    for target in targets:
                        copy_overlap(target, source)
        if missing:
            raise CheckpointError(
                f"Ranks saved different values as {key}, and this rank now needs other elements of it. "
                "Load it on the layout that saved it."
            )
        return out

    def _are_equal(self, key: str, versions: Sequence[Version]) -> bool:
        """Equal objects differ in their bytes if, for one, their tensors were on different devices."""
        if any(version.dtype is not None for version in versions):
            return False
        first = comparable(self.read_object(key, versions[0]))
        return all(comparable(self.read_object(key, version)) == first for version in versions[1:])

    def _of_slice(self, key: str, slice: str) -> list[Version]:
        if not (versions := self.versions(key)):
            raise CheckpointError(f"The checkpoint has no {key}. Load it into what saved it.")
        if matching := [version for version in versions if version.slice == slice]:
            return matching
        then, now = (f"as slice {each}" if each else "by position" for each in (versions[0].slice, slice))
        raise CheckpointError(
            f"{key} was saved {then} and is wanted {now}. A sharded tensor with no dimension named loads "
            "only on the same layout. Name it on both sides, as in set_layout(..., sharded={'tp': 0})."
        )

    def _decoded(self, key: str, blob: str) -> Any:
        try:
            content = b"".join(self._windows(blob, [self.index.blobs[blob].length]))
            return torch.load(io.BytesIO(content), map_location="cpu", weights_only=True)
        except pickle.UnpicklingError as error:
            raise CheckpointError(
                f"Loading {key} would run code. If you trust it, first import the library that made it, or "
                f"allow its classes with torch.serialization.safe_globals. torch says: {error}"
            ) from error

    def _boxes_of(self, key: str, chunk: Chunk, dtype: torch.dtype) -> Iterator[Box]:
        """A saved chunk, a window at a time if it is large."""
        at, whole = self.index.blobs[chunk.blob], torch.empty(chunk.sizes, dtype=dtype, device="meta")
        file = self._path_of(at.file)
        if at.length <= WINDOW_BYTES or (start := _start_of_elements(file, at, whole.nbytes)) is None:
            yield Box(chunk.offsets, self._decoded(key, chunk.blob))
            return
        sizes, done = [start, *_in_windows(whole.nbytes), at.length - start - whole.nbytes], 0
        for number, window in enumerate(self._windows(chunk.blob, sizes)):
            if 0 < number < len(sizes) - 1:  # what is around the elements is read for the checksum alone
                flat = torch.frombuffer(window, dtype=torch.uint8).view(dtype)
                yield from (box.moved_by(chunk.offsets) for box in boxes_of(flat, whole, done))
                done += len(flat)

    def _check(self, blob: str) -> None:
        if blob not in self._checked:
            for _ in self._windows(blob, _in_windows(self.index.blobs[blob].length)):
                pass
            self._checked.add(blob)

    def _windows(self, blob: str, sizes: list[int]) -> Iterator[bytearray]:
        """The bytes of a blob. After the last, it raises if they were not those that were written."""
        at = self.index.blobs[blob]
        file, checksum, length = self._path_of(at.file), 0, 0
        with file.open("rb") as stream:
            stream.seek(at.offset)
            for size in sizes:
                window = bytearray(size)
                length += stream.readinto(window)
                checksum = zlib.crc32(window, checksum)
                yield window
        if (length, checksum) != (at.length, at.crc32):
            raise damaged(
                f"{file.name} is corrupted, for the checksum of {at.length} bytes at {at.offset} is wrong"
            )

    def _path_of(self, file: str) -> Path:
        return self._folder / Path(file).name  # an index cannot point outside its folder


def comparable(value: Any) -> Any:
    """Equal wherever the numbers and strings in it are."""
    if isinstance(value, Mapping):
        return {key: comparable(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return list(map(comparable, value))
    if isinstance(value, Tensor):
        return repr(local_tensor(value).to_dense().tolist())
    return repr(value)


def _elements_in_both(chunk: Chunk, box: Box) -> int:
    dims = zip(chunk.offsets, chunk.sizes, box.offsets, box.values.shape, strict=True)
    return math.prod(max(0, min(a + m, b + n) - max(a, b)) for a, m, b, n in dims)


def _start_of_elements(file: Path, at: Location, nbytes: int) -> int | None:
    """Where in a blob those of its one tensor lie. None unless they can be read as they are."""
    with file.open("rb") as stream:
        part = _Part(stream, at.offset, at.length)
        with zipfile.ZipFile(part) as archive:
            records = {info.filename.partition("/")[2]: info for info in archive.infolist()}
            data, order = records.get("data/0"), records.get("byteorder")
            has_our_order = order is not None and archive.read(order) == sys.byteorder.encode()
            if data is None or data.file_size != nbytes or not has_our_order:
                return None
        part.seek(data.header_offset)
        name_and_padding: int = sum(_ZIP_HEADER.unpack(part.read(_ZIP_HEADER.size)))
        return data.header_offset + _ZIP_HEADER.size + name_and_padding


class _Part(io.RawIOBase):
    """A stretch of a file, as a file."""

    def __init__(self, stream: BinaryIO, offset: int, length: int) -> None:
        self._stream, self._offset, self._length, self._position = stream, offset, length, 0

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._length)[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        self._stream.seek(self._offset + self._position)
        content = self._stream.read(max(0, min(len(buffer), self._length - self._position)))
        buffer[: len(content)] = content
        self._position += len(content)
        return len(content)


def _in_windows(nbytes: int) -> list[int]:
    return [min(WINDOW_BYTES, nbytes - done) for done in range(0, nbytes, WINDOW_BYTES)]
