"""Communication hooks with fp32 sums for PyTorch DDP and FSDP2."""

from gradkit.comm_hooks.fp32_accum import Fp32AccumState, fp32_accum_hook
from gradkit.comm_hooks.fsdp import compress_fsdp
from gradkit.comm_hooks.quantized import QuantizedState, quantized_hook
from gradkit.comm_hooks.reducing import allreduce_hook, bf16_hook, fp16_hook, sum_hook

__all__ = [
    "Fp32AccumState",
    "QuantizedState",
    "allreduce_hook",
    "bf16_hook",
    "compress_fsdp",
    "fp16_hook",
    "fp32_accum_hook",
    "quantized_hook",
    "sum_hook",
]
