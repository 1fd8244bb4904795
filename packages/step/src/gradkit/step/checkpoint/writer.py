"""Writing a generation with torch.distributed.checkpoint, so that torch's own tools can open it too."""

import dataclasses
import hashlib
import io
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor
from torch.distributed.checkpoint import metadata, planner
from torch.distributed.checkpoint.default_planner import DefaultSavePlanner
from torch.distributed.checkpoint.filesystem import FileSystemWriter
from torch.distributed.checkpoint.storage import WriteResult

from gradkit.core import CheckpointError
from gradkit.step.checkpoint.contents import Blob, on_host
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


class _BlobSource(DefaultSavePlanner):
    def __init__(self, blobs: Sequence[Blob]) -> None:
        super().__init__()
        self._contents = {blob.name: blob.content for blob in blobs}

    def resolve_data(self, write_item: planner.WriteItem) -> Tensor | io.BytesIO:
        content = self._contents[write_item.index.fqn]
        return on_host(content) if isinstance(content, Tensor) else io.BytesIO(content)


def write_blobs(folder: Path, rank: int, blobs: Sequence[Blob]) -> dict[str, Written]:
    """Writes and syncs this rank's file."""
    if not blobs:
        return {}
    writer = _Writer(folder, per_thread_copy_ahead=0)
    writer.set_up_storage_writer(rank == 0)
    plan = writer.prepare_local_plan(planner.SavePlan([_write_item(blob) for blob in blobs]))
    plan = writer.prepare_global_plan([plan] * (rank + 1))[rank]  # all that it does is number the files
    results = writer.write_data(plan, _BlobSource(blobs)).wait()
    places = {result.index.fqn: result.storage_data for result in results}
    locations = {
        name: _located(folder / at.relative_path, at.offset, at.length) for name, at in places.items()
    }
    return {result.index.fqn: Written(result, locations[result.index.fqn]) for result in results}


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


def _write_item(blob: Blob) -> planner.WriteItem:
    index = metadata.MetadataIndex(blob.name)
    if not isinstance(blob.content, Tensor):
        return planner.WriteItem(index, planner.WriteItemType.BYTE_IO)
    shape = blob.content.shape
    chunk = metadata.ChunkStorageMetadata(torch.Size([0] * len(shape)), shape)
    data = planner.TensorWriteData(chunk, metadata.TensorProperties(blob.content.dtype), shape)
    return planner.WriteItem(index, planner.WriteItemType.TENSOR, tensor_data=data)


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
    described: dict[str, metadata.STORAGE_TYPES] = {}
    results = []
    for key, versions in entries.items():
        for version in versions:
            name = key + (f" (slice {version.slice})" if version.slice else "")
            name += f" (rank {version.ranks[0]})" if version.ranks else ""
            described[name] = _described(version)
            for chunk in version.chunks:
                index = metadata.MetadataIndex(name, chunk.offsets if version.dtype else None)
                results.append(dataclasses.replace(written[chunk.blob].result, index=index))
    writer = _Writer(folder)
    writer.set_up_storage_writer(True)
    writer.finish(metadata.Metadata(described), [results])


def _described(version: Version) -> metadata.STORAGE_TYPES:
    if version.dtype is None:
        return metadata.BytesStorageMetadata()
    chunks = [
        metadata.ChunkStorageMetadata(torch.Size(c.offsets), torch.Size(c.sizes)) for c in version.chunks
    ]
    properties = metadata.TensorProperties(dtype_named(version.dtype))
    return metadata.TensorStorageMetadata(properties, torch.Size(version.shape), chunks)
