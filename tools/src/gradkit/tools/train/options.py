"""The settings of one training run."""

import os
from dataclasses import dataclass
from pathlib import Path

from gradkit.tools.choices import MasterName, MomentName, OptimizerName, ReductionPath, WireName


@dataclass(frozen=True)
class Options:
    steps: int = 400
    model: str | None = None
    batch: int = 24
    microbatches: int = 2
    context: int = 64
    lr: float | None = None
    seed: int = 0
    path: ReductionPath = ReductionPath.zero1
    shards: int | None = None
    wire: WireName = WireName.bf16
    save: Path | None = None
    save_every: int | None = None
    resume: Path | None = None
    metrics: Path | None = None
    master_dtype: MasterName = MasterName.fp32
    moment_dtype: MomentName = MomentName.fp32
    optimizer: OptimizerName = OptimizerName.adamw
    compact_sums: bool = False
    offload_state: bool = False

    @property
    def formats(self) -> dict[str, object]:
        """How the optimizer keeps its state, and where."""
        dtypes = {"master_dtype": self.master_dtype.dtype, "moment_dtype": self.moment_dtype.dtype}
        return {**dtypes, "offload_state": self.offload_state}

    @property
    def resumes_in_place(self) -> bool:
        if self.save is None or self.resume is None:
            return False
        return os.path.realpath(self.save) == os.path.realpath(self.resume)

    @property
    def learning_rate(self) -> float:
        if self.lr is not None:
            return self.lr
        return 3e-3 if self.model is None else 1e-4  # a pretrained model is only being adjusted
