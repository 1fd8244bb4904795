"""Writing a generation with torch.distributed.checkpoint, so that torch's own tools can open it too.

torch's planner gets the blobs under their hashes, so what it takes for replicas are. It shares them out.
"""

import dataclasses
import hashlib
import io
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed.checkpoint import metadata, planner
from torch.distributed.checkpoint.default_planner import DefaultSavePlanner
from torch.distributed.checkpoint.filesystem import FileSystemWriter
from torch.distributed.checkpoint.storage import WriteResult

from gradkit.core import CheckpointError
from gradkit.step.checkpoint.contents import Blobs, on_host
from gradkit.step.checkpoint.folder import write_durably
from gradkit.step.checkpoint.index import INDEX, Index, Location, Version, dtype_named

_DCP_METADATA = ".metadata"
_READ_BYTES = 1 << 24


class Written(NamedTuple):
    result: WriteResult
    location: Location


class _Writer(FileSystemWriter):
    def storage_meta(self) -> metadata.StorageMeta:
        return metadata.StorageMeta()  # torch's records the path, in a class that depends on Python's version


class BlobPlanner(DefaultSavePlanner):
    def __init__(self, blobs: Blobs) -> None:
        super().__init__(flatten_state_dict=False, flatten_sharded_tensors=False)
        self.set_up_planner(dict(blobs))

    def transform_object(self, write_item: planner.WriteItem, object: Any) -> Tensor | io.BytesIO:
        return _with_own_storage(on_host(object)) if isinstance(object, Tensor) else io.BytesIO(object)


def share_out_blobs(
    folder: Path, entries: Mapping[str, Sequence[Version]], plans: Sequence[planner.SavePlan]
) -> list[planner.SavePlan]:
    """From what each rank has, what it writes."""
    needed = {chunk.blob for versions in entries.values() for version in versions for chunk in version.chunks}
    offered = [planner.SavePlan([item for item in plan.items if item.index.fqn in needed]) for plan in plans]
    return _Writer(folder).prepare_global_plan(BlobPlanner({}).create_global_plan(offered)[0])


def write_blobs(folder: Path, plan: planner.SavePlan, blobs: BlobPlanner) -> dict[str, Written]:
    """Writes and syncs this rank's file."""
    if not plan.items:
        return {}
    folder.mkdir(parents=True, exist_ok=True)  # if that was needed, rank 0 will say that it is not shared
    written = {}
    for result in _Writer(folder, per_thread_copy_ahead=0).write_data(plan, blobs).wait():
        at = result.storage_data
        written[result.index.fqn] = Written(result, _located(folder / at.relative_path, at.offset, at.length))
    return written


def write_index(
    folder: Path, ranks: int, entries: dict[str, list[Version]], written: Mapping[str, Written]
) -> str:
    """Completes the generation, and returns the checksum of its index."""
    blobs = {name: each.location for name, each in written.items()}
    for file in sorted({location.file for location in blobs.values()}):
        if not (folder / file).exists():
            raise CheckpointError(f"Rank 0 cannot see {file}. Save to a file system that all ranks share.")
    _write_dcp_metadata(folder, entries, written)
    blobs[_DCP_METADATA] = _located(folder / _DCP_METADATA, 0, (folder / _DCP_METADATA).stat().st_size)
    content = Index(ranks, entries, blobs).encode()
    write_durably(folder / INDEX, content)
    return hashlib.sha256(content).hexdigest()


def _with_own_storage(values: Tensor) -> Tensor:
    """The same memory. torch's writer would clone a view, and keep the clone until the file is complete."""
    start = values.storage_offset() * values.itemsize
    storage = values.untyped_storage()[start : start + values.nbytes]
    return values.new_empty(0).set_(storage, 0, values.shape, values.stride())


def _located(file: Path, offset: int, length: int) -> Location:
    checksum = 0
    with file.open("rb") as stream:
        stream.seek(offset)
        for done in range(0, length, _READ_BYTES):
            checksum = zlib.crc32(stream.read(min(_READ_BYTES, length - done)), checksum)
        if stream.tell() != offset + length:
            raise CheckpointError(f"{file.name} is shorter than what was written to it. Is the disk full?")
    return Location(file.name, offset, length, checksum)


def _write_dcp_metadata(
    folder: Path, entries: Mapping[str, Sequence[Version]], written: Mapping[str, Written]
) -> None:
    by_name, results = {}, []
    for key, versions in entries.items():
        for version in versions:
            name = key + (f" (slice {version.slice})" if version.slice else "")
            name += f" (rank {version.ranks[0]})" if version.ranks else ""
            by_name[name] = _metadata_of(version)
            for chunk in version.chunks:
                index = metadata.MetadataIndex(name, chunk.offsets if version.dtype else None)
                results.append(dataclasses.replace(written[chunk.blob].result, index=index))
    writer = _Writer(folder)
    writer.set_up_storage_writer(True)
    writer.finish(metadata.Metadata(by_name), [results])


def _metadata_of(version: Version) -> metadata.STORAGE_TYPES:
    if version.dtype is None:
        return metadata.BytesStorageMetadata()
    chunks = [metadata.ChunkStorageMetadata(*map(torch.Size, (c.offsets, c.sizes))) for c in version.chunks]
    properties = metadata.TensorProperties(dtype_named(version.dtype))
    return metadata.TensorStorageMetadata(properties, torch.Size(version.shape), chunks)
