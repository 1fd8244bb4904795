"""One bucket's gradients, from autograd's tensors to the reduced result."""

import functools
import math
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor

from gradkit import kernels
from gradkit.core import ArgumentError, Residuals, Wire
from gradkit.core.internal import CastWire, Cut, Layout, Pending, Pool, profiled, write_count
from gradkit.grad_buffers.layout.members import Member, Members
from gradkit.grad_buffers.layout.placement import BucketPlan, default_bucket_bytes, plan_buckets
from gradkit.grad_buffers.layout.settings import Settings
from gradkit.kernels.internal import (
    PreparedAccumulate,
    PreparedOne,
    PreparedPack,
    Views,
    compact_bytes,
    compact_over,
    compact_zeros,
    memory_of,
    packs_with_squares,
)

_LAYOUT = attrgetter("layout")


class Bucket:
    """A gradient is first *held* as autograd made it, so that one launch can take the whole bucket. From
    there it is either *accumulated*, or packed straight into the wire format together with what was
    accumulated. Packing consumes both, and the reduction adds them to `result`. So each pass counts once.

    Nothing is zeroed between steps: the first write of a step overwrites.
    """

    layout: Layout  # of the result
    is_flat = True  # whether `result` has its memory

    def __init__(self, plan: BucketPlan, members: Sequence[Member], settings: Settings, pool: Pool) -> None:
        self.plan, self.members, self._settings, self._pool = plan, members, settings, pool
        rank = settings.shard_team.index
        self.row = range(*plan.bounds[rank : rank + 2]) if settings.sharded else range(plan.numel)
        self.result = self._zeros(self.row)
        self.residuals, self.replica_residuals = Residuals(), Residuals()
        self.reduction: Pending[Tensor | None] | None = None  # the latest, until it is waited for
        self.has_result = False  # if not, the next reduction overwrites
        self.dropped: set[int] = set()  # positions whose elements of the result count for nothing
        self.is_summed = False  # over HSDP's replicas
        self.held: dict[int, Tensor] = {}
        self._squares: tuple[Tensor, int] | None = None  # of the result, with its write count then
        ranks = settings.reducing_team.size if settings.average else 1
        self.contributions = Contributions(settings.scale / ranks, self.result.device)
        # With no ranks to reduce over, nothing after the accumulation would apply it.
        self._scale = 1.0 if settings.communicates else settings.scale
        self._accumulated: set[int] = set()
        self._accumulator: tuple[Tensor, list[Tensor]] | None = None  # flat, and a view for each member
        self._borrowed: Tensor | None = None
        self._one_by_one: dict[int, PreparedOne] = {}
        self._launches = {overwrite: PreparedAccumulate() for overwrite in (True, False)}
        self._packs = PreparedPack(), PreparedPack(), PreparedPack()

    @property
    def has_unsent(self) -> bool:
        return bool(self.held or self._accumulated)

    @property
    def has_all(self) -> bool:
        """Whether it has accumulated a gradient of every member."""
        return len(self._accumulated) == len(self.members)

    @property
    def has_values(self) -> bool:
        """Whether `result` holds any gradient."""
        return self.has_result if self._settings.communicates else bool(self._accumulated)

    def wait(self) -> None:
        if self.reduction is not None:
            squares, self.reduction, self._squares = self.reduction.wait(), None, None
            if squares is not None and self.result.dtype != torch.float64:  # whose squares can overflow
                self._squares = squares, write_count(self.result)

    def kept_squares(self) -> Tensor | None:
        """The sum that the reduction left, if the result has not been written since."""
        kept = self._squares
        return kept[0] if kept is not None and kept[1] == write_count(self.result) else None

    def forget_squares(self) -> None:
        self._squares = None

    def note_write(self) -> None:
        """To the result. Below autograd, where `.grad` is answered, torch does not count writes."""
        torch.autograd.graph.increment_version(self.result)

    def unsent(self, member: Member) -> Tensor | None:
        """A view of what one member has not sent."""
        if member.position in self.held:
            self.accumulate()
        return self._take_accumulator()[1][member.position] if member.position in self._accumulated else None

    def hold(self, member: Member, gradient: Tensor, is_ours: bool = False) -> None:
        """`is_ours` says that autograd has made it a `.grad`, so that its maker is done with it."""
        if member.position in self.held:
            self.accumulate()
        self.held[member.position] = gradient

    def accumulate_one(self, member: Member) -> None:
        """A held gradient."""
        position, flat = member.position, self._take_accumulator()[0]
        if self._add_one(member, flat, member.offset, self._scale, position not in self._accumulated):
            self._accumulated.add(position)
        else:
            self.accumulate()

    def values_of(self, member: Member) -> Tensor:
        """Its part of the result, which may be written."""
        self.wait()
        if member.position in self.held and not self._settings.communicates:
            self.accumulate()
        return member.shard

    def making_views(self) -> AbstractContextManager[None]:
        """Surrounds the making of views of `result`, at set-up."""
        return nullcontext()

    def widen(self) -> None:
        """From now on, all its gradients are stored in the buffers' dtype."""

    def lay_out(self) -> None:
        """From now on, they all lie in `result`."""

    def accumulate(self) -> None:
        """Adds the held gradients to the accumulator, and lets them go."""
        if self.held:
            with profiled("accumulate"):
                self._blaming_members(self._add_held)

    def count_round(self) -> None:
        if self.contributions.are_measured:
            self.contributions.rounds.update(self._accumulated.union(self.held))

    def pack(self, payload: Tensor, wire: Wire, scale: float, feeds_back: bool = True) -> None:
        """Moves everything unsent into `payload`. A parameter with no gradient sends zeros."""
        measures = self.contributions.are_measured
        if not self.plan.numel:
            pass
        elif isinstance(wire, CastWire) and all(held.layout is torch.strided for held in self.held.values()):
            flat = payload.view(wire.dtype)
            squares = list[Tensor]() if measures and packs_with_squares(flat, self.result) else None
            self._blaming_members(self._pack_fused, flat, scale, squares)
            if measures:
                for each in squares or [kernels.sum_of_squares(flat)]:
                    self.contributions.note(each, 1 / scale)
        else:
            self.accumulate()
            flat = self._take_accumulator()[0]
            self._zero_the_rest(flat)
            if measures:
                self.contributions.note(kernels.sum_of_squares(flat), 1.0)
            wire.pack(payload, flat, scale, self.residuals.at("send", wire, flat) if feeds_back else None)
        self._drop_unsent()

    def complete(self, used: Sequence[bool]) -> None:
        """Leaves zeros in the result for the members that have no gradient."""
        if not self._settings.communicates:  # then the accumulator is the result
            self.accumulate()
            self._zero_the_rest(self._take_accumulator()[0])
            self._accumulated.update(range(len(self.members)))
        elif self.has_result:
            self.zero_dropped()
        else:
            self.wait()
            self._drop_unsent()
            self.result.zero_()
            self.forget_squares()
            self.has_result = self.is_summed = True

    def forget(self, member: Member) -> None:
        """Drops what one member has not sent."""
        self.held.pop(member.position, None)
        self._accumulated.discard(member.position)
        self.forget_squares()

    def forget_result(self) -> None:
        self.has_result = False
        self.dropped.clear()
        self.contributions.clear()
        self.forget_squares()

    def zero_dropped(self) -> None:
        while self.dropped:
            self.wait()
            self.zero_member(self.result, self.row.start, self.dropped.pop())
            self.forget_squares()

    def zero_member(self, flat: Tensor, start: int, position: int) -> None:
        """Zeroes a member's elements in `flat`, which stands for the bucket's elements from `start` on."""
        # With its padding, to which a wire of blocks spreads a NaN.
        first, end = (*self.plan.offsets, self.plan.numel)[position : position + 2]
        flat[max(first - start, 0) : max(end - start, 0)].zero_()

    def reset(self) -> None:
        self._drop_unsent()
        self.forget_result()

    def shard_in(self, row: Tensor, member: Member) -> Tensor:
        """The member's share of a tensor like this rank's row. It has the member's shape if it is whole."""
        offset, owned = member.offset - self.row.start, self.owned(member)
        if len(owned) == member.shape.numel():
            return member.view_in(row, offset if owned else 0)
        return row[offset + owned.start : offset + owned.stop] if owned else row[:0]

    def owned(self, member: Member) -> range:
        """The member's elements that lie in this rank's row."""
        if not self._settings.sharded:
            return range(member.shape.numel())
        return self.plan.spread(member.position).owned(self._settings.shard_team.index)

    def _blaming_members(self, launch: Callable[..., None], *args: object) -> None:
        """Most gradients are first checked by a kernel, which cannot say whose they are."""
        try:
            launch(*args)
        except ArgumentError:
            held = dict(self.held)
            self.held.clear()
            for position, gradient in held.items():
                self.members[position].local_gradient(gradient)
            raise

    def _add_one(self, member: Member, whole: Tensor, offset: int, scale: float, overwrite: bool) -> bool:
        position = member.position
        if position not in self._one_by_one:
            self._one_by_one[position] = PreparedOne(member.strides, member.shape.numel())
        if is_added := self._one_by_one[position](whole, offset, self.held[position], scale, overwrite):
            del self.held[position]
        return is_added

    def _add_held(self) -> None:
        views, scale, held = self._take_accumulator()[1], self._scale, self.held
        if set(map(_LAYOUT, held.values())) != {torch.strided}:
            for position in [p for p, each in held.items() if each.layout is not torch.strided]:
                is_first = position not in self._accumulated
                _add_sparse(views[position], held.pop(position), scale, overwrite=is_first)
                self._accumulated.add(position)
        again = held.keys() & self._accumulated if self._accumulated else ()
        new = held.keys() - again if again else held
        for overwrite, chosen in ((True, new), (False, again)):
            is_all = len(chosen) == len(views)  # as is usual, and then there is nothing to sort or pick
            positions = range(len(views)) if is_all else sorted(chosen)
            if positions:
                # A lone gradient, or one for borrowed memory, would not come back to the same launch.
                recurs = len(positions) > 1 and self._borrowed is None
                launch = self._launches[overwrite] if recurs else PreparedAccumulate(once=True)
                targets = views if is_all else [views[p] for p in positions]
                launch(targets, list(map(held.__getitem__, positions)), scale, overwrite)
        self._accumulated.update(held)
        held.clear()

    def _pack_fused(self, flat: Tensor, scale: float, squares: list[Tensor] | None) -> None:
        accumulated = self._accumulator[1] if self._accumulator else []
        held, earlier = self.held.keys(), self._accumulated
        kinds: list[tuple[set[int], list[Any]]] = [
            (held & earlier, [accumulated, self.held]),
            (held - earlier, [self.held]),
            (earlier - held, [accumulated]),
        ]
        for pack, (positions, terms) in zip(self._packs, kinds, strict=True):
            if chosen := sorted(positions):
                sources = [list(map(term.__getitem__, chosen)) for term in terms]
                pack(chosen, flat, functools.partial(self._views, flat, chosen), sources, scale, squares)
        self._zero_the_rest(flat)

    def _zero_the_rest(self, flat: Tensor) -> None:
        """Zeroes the padding, and the members that have no gradient."""
        missing: set[int] = set()
        if len(self.members) not in (len(self.held), len(self._accumulated)):
            missing = set(range(len(self.members))).difference(self.held, self._accumulated)
        if len(missing) == len(self.members):
            flat.zero_()
            return
        for view in self._views(flat, missing):
            view.zero_()
        self._zero_padding(flat)

    def _zero_padding(self, flat: Tensor) -> None:
        (inner, tail), flat = self._padding, memory_of(flat)
        if inner is not None:
            flat.index_fill_(0, inner, 0)
        if tail:
            flat[tail.start :].zero_()

    @functools.cached_property
    def _padding(self) -> tuple[Tensor | None, range]:
        *inner, tail = self.plan.gaps()
        indices = [index for gap in inner for index in gap]
        return torch.tensor(indices).to(self.result.device, non_blocking=True) if indices else None, tail

    def _take_accumulator(self) -> tuple[Tensor, list[Tensor]]:
        if self._accumulator is None:
            settings = self._settings
            # Unsharded, the accumulator is also the result, and so is taken once a reduction has begun.
            taken = not settings.sharded and self.has_result
            if taken or settings.shards_accumulator:
                flat = self._borrow()
                self._accumulator = flat, self._views(flat, range(len(self.members)))
            else:
                if not settings.sharded:
                    self.wait()  # for a reduction that was dropped on its way
                self._accumulator = self._own_accumulator
        return self._accumulator

    @functools.cached_property
    def _own_accumulator(self) -> tuple[Tensor, list[Tensor]]:
        # Made on first use: with one microbatch a step, a sharded bucket never needs it.
        flat = self._zeros(range(self.plan.numel)) if self._settings.sharded else self.result
        return flat, Views(self._views(flat, range(len(self.members))))

    def _drop_unsent(self) -> None:
        self.held.clear()
        self._accumulated.clear()
        if self._borrowed is not None:
            self._pool.give(self._borrowed)
        self._accumulator = self._borrowed = None

    def _views(self, flat: Tensor, positions: Iterable[int]) -> list[Tensor]:
        return [self.members[p].view_in(flat, self.plan.offsets[p]) for p in positions]

    def _borrow(self) -> Tensor:
        """A whole accumulator from the pool, whose members hold anything."""
        numel, settings = self.plan.numel, self._settings
        nbytes = compact_bytes(numel) if settings.compact_sums else numel * settings.dtype.itemsize
        self._borrowed = self._pool.take(nbytes)
        if not settings.compact_sums:
            return self._borrowed[:nbytes].view(settings.dtype)
        flat = compact_over(self._borrowed, numel, self._ends_in(range(numel)))
        self._zero_padding(flat)  # or it could decide the exponent of its block
        return flat

    def _zeros(self, elements: range) -> Tensor:
        """Memory for these of the bucket's elements."""
        if self._settings.compact_sums:
            return compact_zeros(len(elements), self.members[0].device, self._ends_in(elements))
        return torch.zeros(len(elements), dtype=self._settings.dtype, device=self.members[0].device)

    def _ends_in(self, elements: range) -> frozenset[int]:
        return frozenset(gap.start - elements.start for gap in self.plan.gaps())


class Contributions:
    """The sums of squares of what this rank puts into a bucket's reduction, for a stage that asks.

    Each send is one contribution, weighted so that those of all ranks add up to the result.
    """

    def __init__(self, weight: float, device: torch.device) -> None:
        self._weight, self._device = weight, device
        self.are_measured = False
        self.squares: list[Tensor] = []
        self.rounds: Counter[int] = Counter()  # by position, how many rounds a member had a gradient in

    def note(self, squares: Tensor, factor: float) -> None:
        """Of values that are still to be multiplied by `factor`."""
        self.squares.append(squares * (self._weight * factor) ** 2)

    def spoil(self) -> None:
        """They no longer add up to the result, so nothing may be concluded from this step's."""
        if self.are_measured:
            self.squares.append(torch.full((), math.nan, dtype=torch.float64, device=self._device))

    def clear(self) -> None:
        if self.are_measured:
            self.squares, self.rounds = [], Counter()


def make_buckets(members: Members, settings: Settings, pool: Pool, kind: type[Bucket]) -> list[Bucket]:
    """Also tells each member its place."""
    ranks, footprints = settings.bucket_team.size, [member.footprint for member in members]
    nbytes = settings.bucket_bytes or default_bucket_bytes(members.device.type, ranks)
    plans = plan_buckets(footprints, ranks, int(nbytes) // settings.dtype.itemsize, settings.wire.block)
    buckets = [kind(plan, [members[number] for number in plan.members], settings, pool) for plan in plans]
    layouts: dict[Layout, Layout] = {}  # equal ones are one object, which is quicker to compare
    for index, bucket in enumerate(buckets):
        for position, member in enumerate(bucket.members):
            member.bucket, member.position, member.offset = index, position, bucket.plan.offsets[position]
            owned = bucket.owned(member)
            member.start = None if len(owned) == member.shape.numel() else owned.start
            member.shard_layout = layouts.setdefault(member.layout, _layout_of_shard(member.layout, settings))
        with bucket.making_views():
            for member in bucket.members:
                member.values = member.shard = bucket.shard_in(bucket.result, member)
        bucket.layout = members[max(bucket.plan.members)].shard_layout
    return buckets


def wait_for(buckets: Sequence[Bucket]) -> None:
    for bucket in buckets:
        bucket.wait()


def _layout_of_shard(layout: Layout, settings: Settings) -> Layout:
    cuts = (*layout.cuts, Cut(settings.shard_team, None)) if settings.sharded else layout.cuts
    replicas = settings.replica_team if settings.replica_team.size > 1 else None
    return replace(layout.summed, meshes=(*layout.meshes, settings.mesh), cuts=cuts, reduced_over=replicas)


@torch.no_grad()
def _add_sparse(view: Tensor, gradient: Tensor, scale: float, overwrite: bool) -> None:
    if overwrite:
        view.zero_()
    wide = torch.promote_types(view.dtype, torch.float32)
    term = gradient.to_sparse_coo().to(wide).coalesce().to(view.dtype)
    # On a CPU, torch adds single elements, though not rows, at twice the view's offset.
    view.add_(term if term.dense_dim() else term.to_dense(), alpha=scale)
