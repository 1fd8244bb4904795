"""What is planned for: a job, and one way to set it up."""

from dataclasses import dataclass, replace
from typing import NamedTuple

from gradkit.tools.choices import MasterName, MomentName, WireName
from gradkit.tools.plan.model import Layer, Parameter

FSDP2 = "fsdp2"  # a path beside those of the buffers
WEIGHT_BYTES = 2  # and so are autograd's gradients


class RankGroup(NamedTuple):
    """Ranks that communicate, and how they lie on nodes."""

    ranks: int
    per_node: int

    @property
    def nodes(self) -> int:
        return self.ranks // self.per_node

    def split(self, shards: int) -> tuple["RankGroup", "RankGroup"]:
        """Consecutive ranks shard, and the rest replicate."""
        together = min(shards, self.per_node)
        return RankGroup(shards, together), RankGroup(self.ranks // shards, self.per_node // together)


@dataclass(frozen=True)
class Job:
    layers: list[Layer]  # of one rank
    mesh: dict[str, int]
    data_parallel: RankGroup
    ranks_per_host: int  # along all axes
    shards: int  # for HSDP
    expert_ranks: int
    microbatches: int
    backend: str
    bucket_bytes: int | None
    has_average: bool

    @property
    def parameters(self) -> list[Parameter]:
        return [p for layer in self.layers for p in layer]

    @property
    def trained(self) -> list[Parameter]:
        return [p for p in self.parameters if p.is_trained]

    @property
    def device_type(self) -> str:
        return "cpu" if self.backend == "gloo" else "cuda"

    def alone(self) -> "Job":
        """A purely data-parallel one, on one device."""
        return replace(self, mesh={"dp": 1}, data_parallel=RankGroup(1, 1), ranks_per_host=1, shards=1)


class SetUp(NamedTuple):
    """The options of `compose`, with its defaults."""

    path: str = "replicate"
    wire: WireName = WireName.full
    master_dtype: MasterName = MasterName.fp32
    moment_dtype: MomentName = MomentName.fp32
    compact_sums: bool = False
    offload_state: bool = False
