"""Real memory that the script holds as a `.grad`: a tensor that it assigned, an array, or an address.

Nothing sees a write to it. So it is compared with a copy whenever the gradient is needed, and is written
again whenever the gradient has changed.
"""

from collections.abc import Callable, Iterable, Sequence

import torch
from torch import Tensor

from gradkit.core.internal import write_count
from gradkit.grad_buffers.grad.reader import GradReader
from gradkit.grad_buffers.torch_private import shares_memory

_BITS = {2: torch.int16, 4: torch.int32, 8: torch.int64}


class Mirror:
    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor.detach()
        self._as_it_was, self._writes = self.tensor.clone(), write_count(self.tensor)
        self.is_lasting = False  # even if no tensor or array refers to it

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


class Mirrors(dict[int, Mirror]):
    """By member."""

    def __init__(self, reader: GradReader) -> None:
        self._reader, self._contents = reader, reader.contents

    def hand_out(self, number: int, by_address: bool) -> Tensor:
        """Memory that is the member's gradient until that is dropped, or the script lets go of it."""
        if number not in self:
            (values,) = self._read([number])
            self[number] = Mirror(values.to(self._contents.members[number].grad_dtype, copy=True))
        elif self._contents.in_backward:  # which may have added to it
            self.refresh([number])
        # If it took all ranks to make the mirror, they must not end it apart.
        self[number].is_lasting |= by_address or self._is_in_shards(number)
        return self[number].tensor.detach()

    def refresh(self, numbers: Iterable[int] | None = None) -> None:
        """After the gradients of these members, or of any, have changed."""
        if self:
            mirrored = sorted(self if numbers is None else self.keys() & numbers)
            for number, values in zip(mirrored, self._read(mirrored), strict=True):
                self[number].show(values)

    def take_writes(self, numbers: Iterable[int], decide: Callable[[], None]) -> list[int]:
        """Stores what the script has written to those of these members that have one, and returns those."""
        mirrored = [number for number in numbers if number in self]
        for number in mirrored:
            mirror = self[number]
            was_written, changed = mirror.take_changes()
            if was_written and number in self._contents.spent:
                self._contents.add([(number, mirror.tensor)])
            elif changed is not None:
                decide()
                (values,) = self._reader.read([number])
                self._contents.put(number, torch.where(changed, mirror.tensor.to(values), values))
            if not (mirror.is_lasting or shares_memory(mirror.tensor)):
                del self[number]
        return mirrored

    def _read(self, numbers: Sequence[int]) -> list[Tensor]:
        """Shards count as written from now on, since the ranks would differ on whether it has changed."""
        contents, wholes = self._contents, self._reader.read(numbers)
        for number, values in zip(numbers, wholes, strict=True):
            if self._is_in_shards(number) and not (number in contents.spent or number in contents.written):
                contents.put(number, values)
        return wholes

    def _is_in_shards(self, number: int) -> bool:
        return self._contents.is_sharded and self._contents.is_reduced(number)
