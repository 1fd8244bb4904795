"""Buckets of a rank that has no others to reduce over. They keep each gradient where autograd made it."""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import compress

import torch
from torch import Tensor

from gradkit import kernels
from gradkit.core.internal import Pool
from gradkit.grad_buffers.layout.bucket import Bucket
from gradkit.grad_buffers.layout.members import Member, Members
from gradkit.grad_buffers.layout.placement import BucketPlan
from gradkit.grad_buffers.layout.settings import Settings
from gradkit.grad_buffers.torch_private import CUDA_GRAPH_TREES, can_count_users, own_their_memory
from gradkit.kernels.internal import form_check, is_fake

# Below this mean size, a tensor at a new address costs a step more Python than its copy costs time.
LEAST_MEAN_ELEMENTS = 1024


def can_keep(members: Members, settings: Settings) -> bool:
    """Whether a gradient that arrives once is the result."""
    is_alone = not (settings.communicates or members.by_shared_sum or settings.wire.error_feedback)
    is_wide = settings.dtype.itemsize >= 4 and not settings.compact_sums
    if not (members and is_alone and settings.scale == 1 and is_wide):
        return False
    is_real = members.device.type != "meta" and not is_fake(members[0].parameter)
    is_worth_it = sum(member.shape.numel() for member in members) >= LEAST_MEAN_ELEMENTS * len(members)
    return is_real and is_worth_it and can_count_users()


class KeepingBucket(Bucket):
    """`result` has no memory until something needs it, such as the sum of two 16-bit gradients.

    From then on it is like any other bucket.
    """

    is_flat = False

    def __init__(self, plan: BucketPlan, members: Sequence[Member], settings: Settings, pool: Pool) -> None:
        super().__init__(plan, members, settings, pool)
        self._kept: dict[int, Tensor] = {}
        self._not_ours: set[int] = set()  # among the held
        self._is_narrow = any(member.grad_dtype.itemsize < settings.dtype.itemsize for member in members)
        self._last_fit: tuple[list[int], Callable[[Sequence[object]], bool]] | None = None

    @property
    def has_all(self) -> bool:
        return super().has_all or len(self._kept) == len(self.members)

    @contextmanager
    def making_views(self) -> Iterator[None]:
        """torch makes none without memory. One bucket has that at a time, or set-up would need it all."""
        self.result.untyped_storage().resize_(self.result.nbytes)
        yield
        self.result.untyped_storage().resize_(0)

    def lay_out(self) -> None:
        if self.is_flat:
            return
        self.result.untyped_storage().resize_(self.result.nbytes)
        self.result.zero_()
        kept, held, self.is_flat = dict(self._kept), dict(self.held), True
        self._drop_unsent()
        self.held.update(kept)
        self.accumulate()
        self.held.update(held)

    def widen(self) -> None:
        if self._is_narrow:
            self.lay_out()

    def hold(self, member: Member, gradient: Tensor, is_ours: bool = False) -> None:
        super().hold(member, gradient)
        if not is_ours:
            self._not_ours.add(member.position)

    def accumulate(self) -> None:
        held, kept = self.held, self._kept
        if not (self.is_flat or held):
            return
        if CUDA_GRAPH_TREES in sys.modules or (self._is_narrow and not kept.keys().isdisjoint(held)):
            self.lay_out()
        if self.is_flat or not self._keep_held():
            self.lay_out()
            super().accumulate()

    def accumulate_one(self, member: Member) -> None:
        kept = self._kept.get(member.position)
        if self.is_flat:
            super().accumulate_one(member)
        elif kept is not None and (self._is_narrow or not self._add_one(member, kept, 0, 1.0, False)):
            self.accumulate()

    def unsent(self, member: Member) -> Tensor | None:
        if member.position in self.held:
            self.accumulate()
        return super().unsent(member) if self.is_flat else self._kept.get(member.position)

    def values_of(self, member: Member) -> Tensor:
        self.widen()
        if self.unsent(member) is None and not self.is_flat:
            self._keep_zeros(member)
        return member.values

    def complete(self, used: Sequence[bool]) -> None:
        self.accumulate()
        if self.is_flat:
            super().complete(used)
        elif not self.has_all:
            for member in compress(self.members, map(used.__getitem__, self.plan.members)):
                if member.position not in self._kept:
                    self._keep_zeros(member)

    def forget(self, member: Member) -> None:
        super().forget(member)
        self._kept.pop(member.position, None)
        member.values = member.shard

    def _keep_held(self) -> bool:
        """False if any needs the flat result, as a sparse one does."""
        held, kept, members = self.held, self._kept, self.members
        positions, gradients = list(held), list(held.values())
        last = self._last_fit
        if last is None or last[0] != positions or not last[1](gradients):
            if any(gradient.layout is not torch.strided for gradient in gradients):
                return False
            unfit = {p for p, gradient in held.items() if not self._fits(members[p], gradient)}
            self._last_fit = None if unfit else (positions, form_check(gradients))
            self._not_ours |= unfit
        if again := sorted(kept.keys() & positions):
            sums, terms = [kept[p] for p in again], [held[p] for p in again]
            self._blaming_members(kernels.cast_scale_accumulate_, sums, terms)
        for position, gradient, is_alone in zip(
            positions, gradients, own_their_memory(gradients), strict=True
        ):
            if position not in kept:
                member, is_ours = members[position], is_alone and position not in self._not_ours
                kept[position] = member.values = gradient if is_ours else self._copy_of(member, gradient)
        held.clear()
        self._not_ours.clear()
        return True

    def _fits(self, member: Member, gradient: Tensor) -> bool:
        member.local_gradient(gradient)
        is_plain = type(gradient) is Tensor and not gradient.is_neg() and gradient.data_ptr() != 0
        return (
            is_plain
            and gradient.dtype is self._dtype_of(member)
            and gradient.permute(member.order).is_contiguous()
        )

    def _dtype_of(self, member: Member) -> torch.dtype:
        wide = self._settings.dtype
        return member.grad_dtype if member.grad_dtype.itemsize < wide.itemsize else wide

    def _copy_of(self, member: Member, gradient: Tensor) -> Tensor:
        is_usual = gradient.dtype is self._dtype_of(member)
        return self._empty(member, gradient.dtype if is_usual else self._settings.dtype).copy_(gradient)

    def _keep_zeros(self, member: Member) -> None:
        self._kept[member.position] = member.values = self._empty(member, self._dtype_of(member)).zero_()

    def _empty(self, member: Member, dtype: torch.dtype) -> Tensor:
        return torch.empty_strided(member.shape, member.strides, dtype=dtype, device=member.device)

    def _drop_unsent(self) -> None:
        super()._drop_unsent()
        for position in self._kept:
            member = self.members[position]
            member.values = member.shard
        self._kept.clear()
        self._not_ours.clear()

    def _zeros(self, elements: range) -> Tensor:
        result = torch.empty(len(elements), dtype=self._settings.dtype, device=self.members[0].device)
        result.untyped_storage().resize_(0)
        return result
