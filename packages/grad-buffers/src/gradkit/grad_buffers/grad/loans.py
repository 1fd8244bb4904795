"""Real memory that the script holds as a `.grad`: a tensor that it assigned, an array, or an address.

Nothing sees a write to it. So it is compared with a copy whenever the gradient is needed, and is written
again whenever the gradient has changed.
"""

import torch
from torch import Tensor

from gradkit.core.internal import write_count
from gradkit.grad_buffers.torch_private import shares_memory

_BITS = {2: torch.int16, 4: torch.int32, 8: torch.int64}


class Loan:
    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor.detach()
        self._as_it_was, self._writes = self.tensor.clone(), write_count(self.tensor)
        self.is_lasting = False  # even if no tensor or array refers to it

    @property
    def is_over(self) -> bool:
        return not (self.is_lasting or shares_memory(self.tensor))

    def take_changes(self) -> tuple[bool, Tensor | None]:
        """Whether torch has counted a write since the last call, and which elements differ, if any."""
        bits = _BITS[self.tensor.element_size()]
        changed = self.tensor.view(bits) != self._as_it_was.view(bits)
        writes, self._writes = self._writes, write_count(self.tensor)
        if not changed.any():
            return writes != self._writes, None
        self._as_it_was.copy_(self.tensor)
        return True, changed

    def show(self, values: Tensor) -> None:
        self.tensor.data.copy_(self._as_it_was.copy_(values))
