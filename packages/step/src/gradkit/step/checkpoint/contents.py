"""What one rank has to save. Listing it is quick. Cutting and hashing it can wait until training goes on."""

import ctypes
import hashlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from gradkit.core import CheckpointError
from gradkit.step.checkpoint.index import Chunk, dtype_name
from gradkit.step.checkpoint.loadable import encoded, plain_values
from gradkit.step.checkpoint.staging import snapshot_of
from gradkit.step.shards.region import Region

# By a hash of their content, so that equal ones are written once and different ones never merge.
Blobs = dict[str, Tensor | bytes]


class Holders(NamedTuple):
    team: tuple[int, ...] = ()  # the ranks among which ZeRO shares out this optimizer state
    tied: bool = False
    leader: int | None = None  # the rank whose value of this module buffer all replicas go on from


ALONE = Holders()


class Claim(NamedTuple):
    key: str
    region: Region
    dtype: str | None  # None for an object
    chunks: tuple[Chunk, ...]
    holders: Holders
    is_share: bool = False  # whether the chunks of all holders together make one copy


class Share(NamedTuple):
    """Where state with a value for each element lies in its weight."""

    weight: Tensor  # on the meta device: only its shape and strides
    start: int | None


class _Tensor(NamedTuple):
    keys: Sequence[str]
    region: Region
    holders: Holders
    share: Share | None
    is_computed: bool  # whether its values are known to come from floating-point arithmetic


class _Object(NamedTuple):
    keys: Sequence[str]
    value: Any
    what: str | None  # None once the value is encoded
    holders: Holders
    slice: str


class Contents:
    def __init__(self) -> None:
        self._tensors: list[_Tensor] = []
        self._values: list[Tensor] = []  # of each of those
        self._objects: list[_Object] = []

    def add_tensor(
        self,
        keys: Sequence[str],
        values: Tensor,
        region: Region,
        holders: Holders = ALONE,
        share: Share | None = None,
        *,
        is_computed: bool = False,
    ) -> None:
        self._values.append(plain_values(values, keys[0]))
        self._tensors.append(_Tensor(keys, region, holders, share, is_computed))

    def add_object(
        self,
        keys: Sequence[str],
        value: Any,
        what: str,
        holders: Holders = ALONE,
        slice: str = "",
        *,
        later: bool = False,
    ) -> None:
        """`later` is for plain data that nobody else holds, which need not be encoded now."""
        self._objects.append(
            _Object(keys, value if later else encoded(value, what), what if later else None, holders, slice)
        )

    def take_snapshot(self, owner: nn.Module | None) -> None:
        """From here on, nothing that training does changes the contents."""
        self._values = snapshot_of(self._values, [each.is_computed for each in self._tensors], owner)

    def hashed(self) -> tuple[list[Claim], Blobs]:
        claims: list[Claim] = []
        blobs: Blobs = {}

        def keep(content: Tensor | bytes) -> str:
            blobs.setdefault(name := _name_of(content), content)
            return name

        for (keys, region, holders, share, _), values in zip(self._tensors, self._values, strict=True):
            boxes = region.boxes(values, *(share or ()))
            chunks = tuple(Chunk(box.offsets, tuple(box.values.shape), keep(box.values)) for box in boxes)
            claims += [Claim(k, region, dtype_name(values.dtype), chunks, holders, bool(share)) for k in keys]
        for keys, value, what, holders, slice in self._objects:
            chunk = Chunk((), (), keep(value if what is None else encoded(value, what)))
            claims += [Claim(key, Region.whole((), slice), None, (chunk,), holders) for key in keys]
        return _distinct(claims), blobs


def is_dense(value: object) -> bool:
    """Whether it can be cut into boxes. Anything else is stored as an object."""
    return (
        isinstance(value, Tensor)
        and value.layout is torch.strided
        and not (value.is_quantized or value.is_nested)
    )


def on_host(values: Tensor) -> Tensor:
    return values.resolve_conj().resolve_neg().contiguous().cpu()


def _name_of(content: Tensor | bytes) -> str:
    if isinstance(content, bytes):
        return hashlib.sha256(content).hexdigest()[:32]
    host = on_host(content)
    digest = hashlib.sha256(f"{host.dtype}{tuple(host.shape)}".encode())
    digest.update((ctypes.c_char * host.nbytes).from_address(host.data_ptr()))  # needs no NumPy, and no copy
    return digest.hexdigest()[:32]


def _distinct(claims: Sequence[Claim]) -> list[Claim]:
    """A parameter that an optimizer lists twice makes its claims twice."""
    by_key: dict[str, Claim] = {}
    for claim in claims:
        if by_key.setdefault(claim.key, claim) != claim:
            raise CheckpointError(f"Different values would share the name {claim.key}. Rename one of them.")
    return list(by_key.values())
