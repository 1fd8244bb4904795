"""The arguments of `GradBuffers`, checked and resolved."""

import math
from collections.abc import Callable
from dataclasses import dataclass, fields
from functools import cached_property

import torch
from torch import Tensor

from gradkit.core import ArgumentError, Mesh, Wire
from gradkit.core.internal import PIPELINE_AXIS, Axes, Hosts, Team, check_algorithm, identity_of
from gradkit.kernels.internal import FLOATS

Split = str | Callable[[Tensor], str]

SPLITS = ("elements", "tensors")


@dataclass(frozen=True)
class Settings:
    mesh: Mesh
    replicate: tuple[str, ...]
    shard: tuple[str, ...]
    zero_stage: int
    split: Split
    dtype: torch.dtype
    wire: Wire
    scale: float
    average: bool
    broadcast: bool
    bucket_bytes: int | None
    overlap: bool
    overlap_gather: bool
    algorithm: str | None
    hosts: Hosts | None
    broadcast_buffers: bool | None
    static_graph: bool
    compact_sums: bool

    def __post_init__(self) -> None:
        if self.zero_stage not in (1, 2):
            raise ArgumentError(
                f"zero_stage must be 1 or 2, not {self.zero_stage!r}. Sharding the weights is FSDP2's job."
            )
        if self.zero_stage == 2 and not self.shard:
            raise ArgumentError("zero_stage=2 shards the accumulator, so it needs an axis: pass shard=.")
        if not callable(self.split) and self.split not in SPLITS:
            raise ArgumentError(f"split must be one of {SPLITS} or a callable, not {self.split!r}.")
        if self.dtype not in FLOATS:
            raise ArgumentError(f"dtype must be a floating-point dtype of 16 bits or more, not {self.dtype}.")
        if self.compact_sums and self.dtype is not torch.float32:
            raise ArgumentError(
                f"Compact sums stand for fp32 ones, so they cannot have dtype={self.dtype}. Leave out dtype "
                "or compact_sums."
            )
        if not math.isfinite(self.scale):
            raise ArgumentError(f"scale must be a finite number, not {self.scale}.")
        if self.bucket_bytes is not None and not self.bucket_bytes > 0:
            raise ArgumentError(f"bucket_bytes must be above 0, not {self.bucket_bytes}.")
        if self.broadcast_buffers not in (None, True, False):
            raise ArgumentError(
                f"broadcast_buffers must be True, False or None, not {self.broadcast_buffers!r}."
            )
        check_algorithm(self.algorithm, self.wire)

    @cached_property
    def shard_team(self) -> Team:
        return self.mesh.team(self.shard)

    @cached_property
    def replica_team(self) -> Team:
        return self.mesh.team(self.replicate)

    @cached_property
    def reducing_team(self) -> Team:
        return self.mesh.team(self.replicate + self.shard)

    @cached_property
    def sharded(self) -> bool:
        return self.shard_team.size > 1

    @cached_property
    def shards_accumulator(self) -> bool:
        return self.zero_stage == 2 and self.sharded

    @cached_property
    def communicates(self) -> bool:
        return self.bucket_team.size > 1

    @cached_property
    def sends_in_backward(self) -> bool:
        # Without overlap, a full accumulator has no reason to be reduced before finish().
        return self.communicates and (self.overlap or self.shards_accumulator)

    @cached_property
    def bucket_team(self) -> Team:
        """The ranks to which buckets go during backward."""
        return self.shard_team if self.sharded else self.replica_team

    @property
    def gain(self) -> float:
        """What the reduction makes of a gradient that all ranks have."""
        return self.scale * (1 if self.average else self.reducing_team.size)

    def goes_whole(self, name: str, parameter: Tensor) -> bool:
        split = self.split(parameter) if callable(self.split) else self.split
        if split not in SPLITS:
            raise ArgumentError(f"split returned {split!r} for {name}. It must return one of {SPLITS}.")
        return self.sharded and split == "tensors"

    def shared_by_all_ranks(self) -> dict[str, object]:
        """What ranks that exchange gradients must agree on."""
        own = ("mesh", "replicate", "shard", "split", "overlap_gather")
        shared = {field.name: getattr(self, field.name) for field in fields(self) if field.name not in own}
        shared.update(wire=identity_of(self.wire), broadcast_buffers=self.broadcast_buffers is not False)
        return {**shared, "shard": self.shard_team.size, "replicate": self.replica_team.size}


def reducing_axes(
    mesh: Mesh, replicate: Axes | None, shard: Axes | None
) -> tuple[tuple[str, ...], tuple[str, ...]]:
    if replicate is None and shard is None:
        if len(mesh.axis_names) > 1 and mesh.size() > 1:
            raise ArgumentError(
                f"{mesh} has several axes. Name those to reduce over with replicate= or shard=, "
                "or pass replicate=() for none."
            )
        replicate = tuple(name for name in mesh.axis_names if name != PIPELINE_AXIS)
    replicate, shard = (() if axes is None else mesh.known(axes) for axes in (replicate, shard))
    if both := set(replicate) & set(shard):
        raise ArgumentError(f"{sorted(both)} is in both replicate= and shard=. Keep each axis in one.")
    return replicate, shard
