"""The tensors of an update whose state may be narrow. Only the built-in back ends are given them."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from gradkit.kernels.backend import AdamWTensors

Scales = Sequence[Tensor] | None


@dataclass(frozen=True)
class LeanTensors(AdamWTensors):
    """The dtypes name the formats of `formats/definition.py`.

    Masters may be remainders, or None for weights that round stochastically. Moments may be bf16, or codes.
    """

    origins: Sequence[int] = ()  # of each weight's random bits, below 2 ** 32
    scales: Sequence[Scales] = (None, None, None)  # of the three moments, if they are codes

    @classmethod
    def of(cls, tensors: AdamWTensors) -> "LeanTensors":
        return (
            tensors if isinstance(tensors, cls) else cls(**vars(tensors), origins=[0] * len(tensors.weights))
        )
