"""The values that flags of several commands take."""

from enum import Enum
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import torch


class Device(str, Enum):
    auto = "auto"
    cpu = "cpu"
    cuda = "cuda"


class ReductionPath(str, Enum):
    replicate = "replicate"
    zero1 = "zero1"
    zero2 = "zero2"
    hsdp = "hsdp"


class OptimizerName(str, Enum):
    adamw = "adamw"
    muon = "muon"


class WireName(str, Enum):
    full = "full"
    bf16 = "bf16"
    fp16 = "fp16"
    int8 = "int8"

    @property
    def dtype(self) -> "torch.dtype | None":
        import torch

        return {"full": None, "bf16": torch.bfloat16, "fp16": torch.float16, "int8": torch.int8}[self.value]


class MasterName(str, Enum):
    fp32 = "fp32"
    int16 = "int16"
    int8 = "int8"
    none = "none"

    @property
    def dtype(self) -> "torch.dtype | None":
        import torch

        return {"fp32": torch.float32, "int16": torch.int16, "int8": torch.int8, "none": None}[self.value]


class MomentName(str, Enum):
    fp32 = "fp32"
    bf16 = "bf16"
    int8 = "int8"

    @property
    def dtype(self) -> "torch.dtype":
        import torch

        return {"fp32": torch.float32, "bf16": torch.bfloat16, "int8": torch.int8}[self.value]
