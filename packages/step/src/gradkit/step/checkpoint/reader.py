"""Reading boxes and objects from a generation. It checks every byte that it uses, and unpickles no code."""

import hashlib
import importlib
import io
import math
import pickle
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from gradkit.core import CheckpointError
from gradkit.core.internal import Box, boxes_of, copy_overlap, local_tensor
from gradkit.step.checkpoint.blobs import WINDOW_BYTES, Blob
from gradkit.step.checkpoint.errors import damaged
from gradkit.step.checkpoint.index import INDEX, SET_UP, Chunk, Index, Version, dtype_named
from gradkit.step.shards.region import Region


class Reader:
    def __init__(self, folder: Path, index_sha256: str, rank: int, ranks: int, takes_first: bool) -> None:
        """With `takes_first`, another number of ranks gets the first one's value wherever one will do."""
        self._folder, self._rank, self._ranks, self._takes_first = folder, rank, ranks, takes_first
        self._checked: set[str] = set()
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
        self._blob(".metadata").check()

    def has(self, key: str) -> bool:
        return key in self.index.entries

    def is_own(self, version: Version) -> bool:
        return version.ranks is None or (self._ranks == self.index.ranks and self._rank in version.ranks)

    def version(
        self, key: str, region: Region | None = None, *, slice: str = "", or_first: bool = False
    ) -> Version:
        """This rank's value of a key. `or_first` says that the first rank's could stand in for it."""
        if not self.has(key):
            raise CheckpointError(f"The checkpoint has no {key}. Load it into what saved it.")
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
        versions = self.index.entries.get(SET_UP, ())
        return [self.read_object(SET_UP, version) for version in versions if not own or self.is_own(version)]

    def read_into(self, key: str, version: Version, boxes: Sequence[Box]) -> None:
        """For boxes on the meta device, it only checks that it could."""
        missing = sum(box.values.numel() for box in boxes)
        for number, items in _read_items(key, version, boxes).items():
            chunk, targets = version.chunks[number], [boxes[item.dest_index.index] for item in items]
            missing -= sum(math.prod(item.lengths) for item in items)
            if not targets[0].values.is_meta:
                for source in self._pieces(key, chunk, dtype_named(version.dtype)):
                    for target in targets:
                        copy_overlap(target, source)
            elif chunk.blob not in self._checked:
                self._blob(chunk.blob).check()
                self._checked.add(chunk.blob)
        if missing:
            raise CheckpointError(
                f"Ranks saved different values as {key}, and this rank now needs other elements of it. "
                "Load it on the layout that saved it."
            )

    def _pieces(self, key: str, chunk: Chunk, dtype: torch.dtype) -> Iterator[Box]:
        blob, whole = self._blob(chunk.blob), torch.empty(chunk.sizes, dtype=dtype, device="meta")
        if blob.length <= WINDOW_BYTES or (start := blob.start_of_elements(whole.nbytes)) is None:
            yield Box(chunk.offsets, self._decoded(key, chunk.blob))
            return
        done = 0
        for flat in blob.elements(start, whole.nbytes, dtype):
            yield from (box.moved_by(chunk.offsets) for box in boxes_of(flat, whole, done))
            done += len(flat)

    def _are_equal(self, key: str, versions: Sequence[Version]) -> bool:
        """Equal objects differ in their bytes if, for one, their tensors were on different devices."""
        if any(version.dtype is not None for version in versions):
            return False
        first = comparable(self.read_object(key, versions[0]))
        return all(comparable(self.read_object(key, version)) == first for version in versions[1:])

    def _of_slice(self, key: str, slice: str) -> list[Version]:
        versions = self.index.entries[key]
        if matching := [version for version in versions if version.slice == slice]:
            return matching
        then, now = (f"as slice {each}" if each else "by position" for each in (versions[0].slice, slice))
        raise CheckpointError(
            f"{key} was saved {then} and is wanted {now}. A sharded tensor with no dimension named loads "
            "only on the same layout. Name it on both sides, as in set_layout(..., sharded={'tp': 0})."
        )

    def _decoded(self, key: str, blob: str) -> Any:
        try:
            return torch.load(io.BytesIO(self._blob(blob).content()), map_location="cpu", weights_only=True)
        except pickle.UnpicklingError as error:
            raise CheckpointError(
                f"Loading {key} would run code. If you trust it, first import the library that made it, or "
                f"allow its classes with torch.serialization.safe_globals. torch says: {error}"
            ) from error

    def _blob(self, name: str) -> Blob:
        location = self.index.blobs[name]
        return Blob(self._path_of(location.file), location)

    def _path_of(self, file: str) -> Path:
        return self._folder / Path(file).name  # an index cannot point outside its folder


def _read_items(key: str, version: Version, boxes: Sequence[Box]) -> dict[int, list[Any]]:
    """torch's resharding: for each saved chunk that is needed, which of its elements go to which box."""
    from torch.distributed.checkpoint.metadata import ChunkStorageMetadata
    from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list

    from gradkit.step.checkpoint.writer import described

    wanted = [ChunkStorageMetadata(torch.Size(box.offsets), box.values.shape) for box in boxes]
    by_chunk: dict[Any, list[Any]] = {}
    for item in create_read_items_for_chunk_list(key, described(version), wanted):
        by_chunk.setdefault(item.storage_index.index, []).append(item)
    return by_chunk


def comparable(value: Any) -> Any:
    """Equal wherever the numbers and strings in it are."""
    if isinstance(value, Mapping):
        return {key: comparable(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return list(map(comparable, value))
    if isinstance(value, Tensor):
        return repr(local_tensor(value).to_dense().tolist())
    return repr(value)
