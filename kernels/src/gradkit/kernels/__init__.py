"""Fused kernels for gradients, with Triton, Numba and plain torch back ends behind one interface."""

from gradkit.kernels.backend import AdamWSettings, AdamWTensors, Backend, int8_bytes
from gradkit.kernels.backends.reference import ReferenceBackend
from gradkit.kernels.errors import GradkitError
from gradkit.kernels.ops.elementwise.api import add_cast_, cast_scale_accumulate_, scale_
from gradkit.kernels.ops.norms.api import power_sums, sum_of_squares
from gradkit.kernels.ops.norms.pairs import merge_power_sums, norm_from_power_sums
from gradkit.kernels.ops.rows.api import pack_int8_, sum_int8_, sum_rows_
from gradkit.kernels.ops.update.adamw import adamw_
from gradkit.kernels.selection import backend_for, use_backend

__all__ = [
    "AdamWSettings",
    "AdamWTensors",
    "Backend",
    "GradkitError",
    "ReferenceBackend",
    "adamw_",
    "add_cast_",
    "backend_for",
    "cast_scale_accumulate_",
    "int8_bytes",
    "merge_power_sums",
    "norm_from_power_sums",
    "pack_int8_",
    "power_sums",
    "scale_",
    "sum_int8_",
    "sum_of_squares",
    "sum_rows_",
    "use_backend",
]
