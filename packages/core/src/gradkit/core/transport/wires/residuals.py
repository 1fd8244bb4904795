"""Error feedback: what packing lost, kept for the next call."""

import torch
from torch import Tensor

from gradkit import kernels
from gradkit.core.transport.wires.protocol import Wire
from gradkit.kernels.internal import untraced


class Residuals:
    """What error feedback still owes for one tensor, at each point where it is packed."""

    def __init__(self) -> None:
        self._by_hop: dict[str, Tensor] = {}

    def at(self, hop: str, wire: Wire, values: Tensor) -> Tensor | None:
        if not wire.error_feedback:
            return None
        if hop not in self._by_hop or self._by_hop[hop].shape != values.shape:
            self._by_hop[hop] = torch.zeros(values.shape, dtype=torch.float32, device=values.device)
        return self._by_hop[hop]

    def tensors(self) -> list[Tensor]:
        return list(self._by_hop.values())

    @untraced
    def clear_if(self, condition: Tensor | bool) -> None:
        """Forgets what is owed, as after an overflow. Wait for the calls that use these residuals first."""
        clear_residuals_if(condition, [self])


def clear_residuals_if(condition: Tensor | bool, residuals: list[Residuals]) -> None:
    """Zeroes them without the host reading `condition`. When it is false, no memory is touched."""
    tensors = [tensor for each in residuals for tensor in each.tensors()]
    if tensors:
        keep = (~condition).to(tensors[0].device) if isinstance(condition, Tensor) else float(not condition)
        kernels.scale_(tensors, keep)
