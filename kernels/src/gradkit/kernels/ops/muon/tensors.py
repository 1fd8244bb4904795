"""What the two passes take. Lists are equally long, and each has one dtype."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor


class Momenta(NamedTuple):
    grads: Sequence[Tensor]
    momenta: Sequence[Tensor]
    scales: Sequence[Tensor] | None  # if the momenta are codes
    directions: Sequence[Tensor]
    steps: Sequence[Tensor] | None  # needed only for random bits
    origins: Sequence[int]


class Descent(NamedTuple):
    weights: Sequence[Tensor]
    masters: Sequence[Tensor] | None
    directions: Sequence[Tensor]
    steps: Sequence[Tensor] | None
    origins: Sequence[int]
