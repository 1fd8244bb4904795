"""What one rank has to save: a claim to each key, and the blobs that the claims consist of."""

import ctypes
import hashlib
import io
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradkit.core import CheckpointError
from gradkit.core.internal import Box
from gradkit.step.checkpoint.index import Chunk, dtype_name
from gradkit.step.checkpoint.regions import Region


class Holders(NamedTuple):
    team: tuple[int, ...] = ()  # the ranks among which ZeRO shares out this optimizer state
    tied: bool = False


ALONE = Holders()


class Claim(NamedTuple):
    key: str
    region: Region
    dtype: str | None  # None for an object
    chunks: tuple[Chunk, ...]
    holders: Holders
    is_share: bool = False  # whether the chunks of all holders together make one copy


class Blob(NamedTuple):
    """Named by a hash of its content, so that equal ones are written once and different ones never merge."""

    name: str
    size: int
    content: Tensor | bytes


class Contents:
    def __init__(self) -> None:
        self.claims: list[Claim] = []
        self.blobs: dict[str, Blob] = {}

    def add_tensor(
        self,
        key: str,
        dtype: torch.dtype,
        region: Region,
        boxes: Sequence[Box],
        holders: Holders = ALONE,
        *,
        is_share: bool = False,
    ) -> None:
        chunks = tuple(
            Chunk(box.offsets, tuple(box.values.shape), self._keep(_tensor_blob(box.values))) for box in boxes
        )
        self.claims.append(Claim(key, region, dtype_name(dtype), chunks, holders, is_share))

    def add_object(
        self, keys: Iterable[str], value: Any, what: str, holders: Holders = ALONE, slice: str = ""
    ) -> None:
        content = _encoded(value, what)
        name = self._keep(Blob(hashlib.sha256(content).hexdigest()[:32], len(content), content))
        self.claims += [
            Claim(key, Region.whole((), slice), None, (Chunk((), (), name),), holders) for key in keys
        ]

    def _keep(self, blob: Blob) -> str:
        return self.blobs.setdefault(blob.name, blob).name


def is_dense(value: object) -> bool:
    """Whether it can be cut into boxes. Anything else is stored as an object."""
    return isinstance(value, Tensor) and value.layout is torch.strided and not value.is_quantized


def on_host(values: Tensor) -> Tensor:
    return values.resolve_conj().resolve_neg().contiguous().cpu()


def _tensor_blob(values: Tensor) -> Blob:
    host = on_host(values)
    if not host.data_ptr():
        raise CheckpointError(
            f"A {type(values).__name__} has no memory of its own. Convert it to a plain tensor."
        )
    digest = hashlib.sha256(f"{host.dtype}{tuple(host.shape)}".encode())
    digest.update((ctypes.c_char * host.nbytes).from_address(host.data_ptr()))  # needs no NumPy, and no copy
    return Blob(digest.hexdigest()[:32], host.nbytes, values)


def _encoded(value: Any, what: str) -> bytes:
    stream = io.BytesIO()
    try:
        torch.save(value, stream)
        stream.seek(0)
        torch.load(stream, map_location="cpu", weights_only=True)
    except Exception as error:
        cause = next((line.strip() for line in str(error).splitlines() if "Unsupported" in line), repr(error))
        raise CheckpointError(
            f"{what} could not be loaded without running code (weights_only). Use only tensors, numbers, "
            f"strings, lists, tuples and dicts, such as an object's state_dict(). torch says: {cause}"
        ) from error
    return stream.getvalue()
