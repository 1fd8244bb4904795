"""The factor and the skip flag of a step, as every rule's kernels take them."""

from typing import NamedTuple

from torch import Tensor

from gradkit.kernels.backend import Scalar


class StepScalars(NamedTuple):
    """What all launches of one step on one device share. Tensors are as a `Backend` takes them."""

    factor: Scalar
    skip: Tensor | None
    advance: Scalar  # what the step counts gain

    @classmethod
    def of(cls, factor: Scalar, skip: Tensor | None) -> "StepScalars":
        return cls(factor, skip, 1.0 if skip is None else (~skip).float())
