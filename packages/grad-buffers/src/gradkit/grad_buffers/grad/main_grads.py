"""`main_grad`: views of the results, whose writes are counted apart from the buffers' own."""

from collections.abc import Sequence

from torch import Tensor

from gradkit.core.internal import attach_layout, write_count
from gradkit.grad_buffers.layout.bucket import Bucket, Slot


class MainGrads:
    """Layers such as Megatron's add to one during backward, where the reduction would overwrite that."""

    def __init__(self, buckets: Sequence[Bucket], slots: Sequence[Slot]) -> None:
        self._buckets, self._slots = buckets, slots
        self._results = [bucket.result.data for bucket in buckets]
        self._seen = self.writes()
        self._used: Sequence[bool] | None = None  # by member, while they may be written

    def of(self, slot: Slot) -> Tensor | None:
        if slot.start is not None:
            return None
        view, _ = self._buckets[slot.bucket].own_shard(self._results[slot.bucket], slot.position)
        attach_layout(view, slot.layout)
        return view

    def writes(self) -> list[int]:
        return [write_count(result) for result in self._results if not result.is_inference()]

    def allow_writes(self, used: Sequence[bool]) -> None:
        self._used = used

    def end_step(self, is_last: bool) -> None:
        """A stage may have written. Until the last optimizer's step, the script still may."""
        self._seen, self._used = self.writes(), None if is_last else self._used

    def lost_writes(self) -> list[int]:
        """The members that may have had one since the last call."""
        seen, self._seen = self._seen, self.writes()
        if seen == self._seen:
            return []
        written = [slot for slot in self._slots if seen[slot.bucket] != self._seen[slot.bucket]]
        used = self._used
        return [s.number for s in written if used is None or (not used[s.number] and s.local.any())]
