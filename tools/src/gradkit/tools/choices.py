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


class WireName(str, Enum):
    full = "full"
    bf16 = "bf16"
    fp16 = "fp16"
    int8 = "int8"

    @property
    def dtype(self) -> "torch.dtype | None":
        import torch

        return {"full": None, "bf16": torch.bfloat16, "fp16": torch.float16, "int8": torch.int8}[self.value]
