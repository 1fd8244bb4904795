"""Gradient norms that are right on any PyTorch layout, in one collective."""

from gradkit.core import NonFiniteNormError
from gradkit.norms.accumulator import NormAccumulator
from gradkit.norms.functions import grad_norm, grad_norms, total_norm
from gradkit.norms.grouping import group_parameters

__all__ = [
    "NonFiniteNormError",
    "NormAccumulator",
    "grad_norm",
    "grad_norms",
    "group_parameters",
    "total_norm",
]
