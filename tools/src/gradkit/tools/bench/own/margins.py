"""Copies of a kernel's arguments with spare memory behind them, where a missing mask shows."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from gradkit.tools.bench.own.failures import WrongResult

MARGIN = 1 << 16  # elements, which is more than a kernel's block


class CopiesWithMargins:
    def __init__(self, inputs: Mapping[str, Any]) -> None:
        self._margins: dict[str, tuple[Tensor, Tensor]] = {}  # each with what it must go on holding
        self.arguments = [
            self._copy(name, value) if isinstance(value, Tensor) else value for name, value in inputs.items()
        ]

    def check(self) -> None:
        for name, (margin, filling) in self._margins.items():
            if count := int((margin != filling).sum()):
                raise WrongResult(f"it wrote {count:,} elements past the end of {name}")

    def _copy(self, name: str, tensor: Tensor) -> Tensor:
        """It has the same strides."""
        reach = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
        span = reach + 1 if tensor.numel() else 0
        # An integer may be an index, and 0 is a safe one. Floats differ from one tensor to the next.
        filling = torch.rand(MARGIN) + 1 if tensor.is_floating_point() else torch.zeros(MARGIN)
        filling = filling.to(tensor.device, tensor.dtype)
        memory = torch.cat([tensor.detach().as_strided([span], [1]), filling])
        self._margins[name] = memory[span:], filling
        return memory.as_strided(tensor.shape, tensor.stride())
