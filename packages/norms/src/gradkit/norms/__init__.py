"""Gradient norms that are right on any PyTorch layout, in one collective."""

from gradkit.core import NonFiniteNormError
from gradkit.core.internal import keep_stored_names
from gradkit.norms import measurement
from gradkit.norms.accumulator import NormAccumulator
from gradkit.norms.functions import grad_norm, grad_norms, group_parameters, total_norm

__all__ = [
    "NonFiniteNormError",
    "NormAccumulator",
    "grad_norm",
    "grad_norms",
    "group_parameters",
    "total_norm",
]

keep_stored_names(
    {
        "gradkit.norms.across_ranks.Sums": measurement.Sums,
        "gradkit.norms.grouping.group_parameters": group_parameters,
    }
)
