"""Sharded gradients that a script has kept beyond their `zero_grad()`."""

import functools
from collections.abc import Callable

from torch import Tensor

from gradkit.core import StateError
from gradkit.grad_buffers.layout.bucket import Bucket, Slot
from gradkit.grad_buffers.reduce.agreement import Purpose
from gradkit.grad_buffers.reduce.phase import Phase, Progress
from gradkit.grad_buffers.reduce.reduction import Reduction


class KeptShards:
    """The first read fetches them all, since a backward adds to them in an order of each rank's own."""

    def __init__(
        self, reduction: Reduction, progress: Progress, settle: Callable[[Purpose, object], None]
    ) -> None:
        self._reduction, self._progress, self._settle = reduction, progress, settle
        self._parts: list[tuple[Slot, bool, Tensor, Tensor | None]] = []
        self._wholes: dict[int, Tensor] = {}

    def keep(self, slot: Slot, bucket: Bucket, shard: Tensor, local: Tensor | None) -> Callable[[], Tensor]:
        """`local` is what this rank has not sent. The result may be called once."""
        self._parts.append((slot, self._reduction.replicas.have_summed(bucket), shard, local))
        return functools.partial(self._take, slot)

    def _take(self, slot: Slot) -> Tensor:
        if self._parts and self._progress.phase is Phase.CLOSED:
            raise StateError(
                f"This `.grad` of {slot.member.name} was sharded by buffers that have closed. clone() it "
                "before that."
            )
        if self._parts:
            self._fetch()
        return self._wholes.pop(slot.number)

    def _fetch(self) -> None:
        self._settle(Purpose.READING, ("kept", [slot.number for slot, *_ in self._parts]))
        replicas = self._reduction.replicas
        while self._parts:
            slot, is_summed, shard, local = self._parts.pop()
            if not is_summed:
                flat = shard.as_strided((shard.numel(),), (1,))
                replicas.transport.all_reduce(flat, scale=replicas.scale).wait()
            whole, gathering = self._reduction.gather(slot, shard)
            gathering.wait()
            self._wholes[slot.number] = whole if local is None else whole.add_(local)
