"""What stages decide about a step. It is only recorded, on the device, for the update to apply."""

import torch
from torch import Tensor

from gradkit.core import ArgumentError


class Decisions:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._factor: float | Tensor = 1.0
        self._skip: Tensor | None = None
        self._stale_residuals: Tensor | None = None
        self._report: dict[str, Tensor] = {}

    @property
    def device(self) -> torch.device:
        """Where norms, sums and reports live."""
        return self._device

    @property
    def skipping(self) -> Tensor:
        """Whether a stage so far has asked to skip the step."""
        return self._scalar(False, torch.bool) if self._skip is None else self._skip

    def scale(self, factor: float | Tensor) -> None:
        """Multiplies the gradients by a factor that is the same on every rank."""
        self._factor = self._factor * (
            self._scalar(factor, torch.float64) if isinstance(factor, Tensor) else float(factor)
        )

    def skip_if(self, condition: bool | Tensor) -> None:
        """Leaves weights and optimizer state as they are if the condition, the same on every rank, holds."""
        if condition is not False:
            self._skip = self._either(self._skip, condition)

    def clear_residuals_if(self, condition: bool | Tensor) -> None:
        """Drops what an int8 wire still owes, because the next gradients will have another scale."""
        self._stale_residuals = self._either(self._stale_residuals, condition)

    def report(self, name: str, value: float | Tensor) -> None:
        """Puts a number in the optimizer's `report`."""
        plain = torch.as_tensor(value, device="cpu").dtype if not isinstance(value, Tensor) else value.dtype
        self._report[name] = self._scalar(value, plain).clone()

    def _scalar(self, value: float | Tensor, dtype: torch.dtype) -> Tensor:
        if not isinstance(value, Tensor):
            return torch.full((), value, dtype=dtype, device=self.device)
        if value.numel() != 1:
            raise ArgumentError(
                f"A stage passed a tensor of shape {tuple(value.shape)} where one number belongs."
            )
        if value.requires_grad or value.dim():
            value = value.detach().reshape(())
        fits = value.dtype == dtype and value.device == self.device  # each operation costs microseconds
        return value if fits else value.to(self.device, dtype, non_blocking=value.is_cpu)

    def _either(self, so_far: Tensor | None, condition: bool | Tensor) -> Tensor:
        return self._scalar(condition, torch.bool) | (False if so_far is None else so_far)
