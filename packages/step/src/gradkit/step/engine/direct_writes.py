"""Noticing a stage that writes to `.grad` or `main_grad` itself, which makes the norms so far stale."""

from collections.abc import Sequence
from operator import attrgetter, is_

from torch import Tensor

from gradkit.core import StateError
from gradkit.core.internal import Team, any_rank, local_tensor, write_count
from gradkit.grad_buffers.internal import Buffers

_WAY_OUT = "Change the gradients in place, through grads.tensors() or grads.shards()."


class DirectWrites:
    """A write may reach only some ranks' shards, and all must measure again together. That takes an exchange,
    so the ranks make it only the first time. If it finds a write, they always measure again from then on.
    """

    def __init__(
        self, buckets: Sequence[Tensor], unbuffered: Sequence[Tensor], buffers: Sequence[Buffers]
    ) -> None:
        self._buckets, self._unbuffered, self._buffers = buckets, unbuffered, buffers
        self._happen: bool | None = None

    def counts(self) -> list[int]:
        grads = [getattr(parameter, "main_grad", parameter.grad) for parameter in self._unbuffered]
        present = [grad for grad in grads if grad is not None]
        tensors = (*self._buckets, *present, *map(local_tensor, present))
        counts = [write_count(tensor) for tensor in tensors if not tensor.is_inference()]
        return counts + [count for buffers in self._buffers for count in buffers.main_grad_writes()]

    def happened_since(self, counts: list[int], teams: Sequence[Team]) -> bool:
        wrote = self.counts() != counts
        if not teams:
            return wrote
        if self._happen is None:
            for team in teams:
                (wrote,) = any_rank(team, [wrote])
            self._happen = wrote
        if wrote and not self._happen:
            raise StateError(
                f"A stage wrote to `.grad` or `main_grad` after the norm was taken, and had not in its "
                f"first step, so the other ranks cannot know. {_WAY_OUT}"
            )
        return self._happen

    def grads(self) -> list[Tensor | None]:
        return list(map(attrgetter("grad"), self._unbuffered))

    def check_same(self, grads: list[Tensor | None]) -> None:
        if not all(map(is_, self.grads(), grads)) or any(each.was_reassigned() for each in self._buffers):
            raise StateError(f"A stage assigned to `.grad`, which the step has already read. {_WAY_OUT}")
