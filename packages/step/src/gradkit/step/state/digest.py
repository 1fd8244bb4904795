"""Comparing plain data between ranks without sending it."""

from torch import Tensor

from gradkit.core.internal import fingerprint
from gradkit.step.torch_private import leaves_of


def digest(value: object) -> int:
    """Equal wherever the numbers and strings in it are, whatever devices and memory its tensors have."""
    return fingerprint([leaf.tolist() if isinstance(leaf, Tensor) else leaf for leaf in leaves_of(value)])
