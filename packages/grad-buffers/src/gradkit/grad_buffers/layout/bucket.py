"""One bucket's gradients, from autograd's tensors to the reduced result."""

import functools
from collections.abc import Callable, Sequence
from operator import attrgetter
from typing import Any, Concatenate, NamedTuple, ParamSpec

import torch
from torch import Tensor

from gradkit import kernels
from gradkit.core import ArgumentError, Residuals, Wire
from gradkit.core.internal import CastWire, Layout, Pending, Pool, attach_layout, profiled, write_count
from gradkit.grad_buffers.layout.contributions import Contributions
from gradkit.grad_buffers.layout.members import Member
from gradkit.grad_buffers.layout.plan import BucketPlan
from gradkit.grad_buffers.layout.settings import Settings
from gradkit.kernels.internal import PreparedAccumulate, PreparedPack, Views, packs_with_squares

P = ParamSpec("P")

_LAYOUT = attrgetter("layout")


class Slot(NamedTuple):
    """Where one parameter's gradient goes, and this rank's shard of its result."""

    member: Member
    number: int  # among all members
    bucket: int
    position: int  # in the bucket
    local: Tensor  # the shard, with `layout` and `start` as in a `Gradient`
    layout: Layout
    start: int | None

    def lent(self) -> Tensor:
        """The result for a user, who may do anything to the view itself, such as assign to its `.data`."""
        attach_layout(view := self.local.detach(), self.layout)
        return view

    def own_part_of(self, whole: Tensor) -> Tensor:
        """What belongs to this rank's shard, of a tensor that is shaped like the parameter."""
        if self.start is None:
            return whole
        return whole.permute(self.member.order).reshape(-1)[self.start :][: len(self.local)]


def _blaming_members(
    method: Callable[Concatenate["Bucket", P], None],
) -> Callable[Concatenate["Bucket", P], None]:
    """Most gradients are first checked by a kernel, which cannot say whose they are."""

    def call(bucket: "Bucket", /, *args: P.args, **kwargs: P.kwargs) -> None:
        try:
            method(bucket, *args, **kwargs)
        except ArgumentError:
            held = dict(bucket.held)
            bucket.held.clear()
            for position, gradient in held.items():
                bucket.members[position].local_gradient(gradient)
            raise

    return call


class Bucket:
    """A gradient is first *held* as autograd made it, so that one launch can take the whole bucket. From
    there it is either *accumulated*, or packed straight into the wire format together with what was
    accumulated. Packing consumes both, and the reduction adds them to `result`. So each pass counts once.

    Nothing is zeroed between steps: the first write of a step overwrites.
    """

    def __init__(self, plan: BucketPlan, members: Sequence[Member], settings: Settings, pool: Pool) -> None:
        self.plan, self.members, self._settings, self._pool = plan, members, settings, pool
        rank = settings.shard_team.index
        self.row = range(*plan.bounds[rank : rank + 2]) if settings.sharded else range(plan.numel)
        self.result = self._zeros(len(self.row))
        self.residuals, self.replica_residuals = Residuals(), Residuals()
        self.reduction: Pending[Tensor | None] | None = None  # the latest, until it is waited for
        self.has_result = False  # if not, the next reduction overwrites
        self.dropped: set[int] = set()  # positions whose elements of the result count for nothing
        self.is_summed = False  # over HSDP's replicas
        self.held: dict[int, Tensor] = {}
        self._squares: tuple[Tensor, int] | None = None  # of the result, with its write count then
        ranks = settings.reducing_team.size if settings.average else 1
        self.contributions = Contributions(settings.scale / ranks, self.result.device)
        self._accumulated: set[int] = set()
        self._accumulator: tuple[Tensor, list[Tensor]] | None = None  # flat, and a view for each member
        self._borrowed: Tensor | None = None
        self._launches = {overwrite: PreparedAccumulate() for overwrite in (True, False)}
        self._packs = PreparedPack(), PreparedPack(), PreparedPack()

    @property
    def has_unsent(self) -> bool:
        return bool(self.held or self._accumulated)

    @property
    def has_values(self) -> bool:
        """Whether `result` holds any gradient."""
        return self.has_result if self._settings.bucket_team.size > 1 else bool(self._accumulated)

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

    def unsent(self, position: int) -> Tensor | None:
        """A view of what one member has not sent."""
        if position in self.held:
            self.accumulate()
        return self._take_accumulator()[1][position] if position in self._accumulated else None

    def hold(self, position: int, gradient: Tensor) -> None:
        if position in self.held:
            self.accumulate()
        self.held[position] = gradient

    def accumulate(self) -> None:
        """Adds the held gradients to the accumulator, and lets them go."""
        if self.held:
            with profiled("accumulate"):
                self._add_held()

    def count_round(self) -> None:
        if self.contributions.are_measured:
            self.contributions.rounds.update(self._accumulated.union(self.held))

    @_blaming_members
    def _add_held(self) -> None:
        views = self._take_accumulator()[1]
        # With no ranks to reduce over, nothing later would apply them.
        scale = 1.0 if self._settings.bucket_team.size > 1 else self._settings.scale
        held = self.held
        if set(map(_LAYOUT, held.values())) != {torch.strided}:
            for position in [p for p, each in held.items() if each.layout is not torch.strided]:
                is_first = position not in self._accumulated
                _add_sparse(views[position], held.pop(position), scale, overwrite=is_first)
                self._accumulated.add(position)
        again = held.keys() & self._accumulated if self._accumulated else ()
        for overwrite, chosen in ((True, held.keys() - again if again else held), (False, again)):
            if positions := range(len(views)) if len(chosen) == len(views) else sorted(chosen):
                # A lone gradient, or one for borrowed memory, would not come back to the same launch.
                recurs = len(positions) > 1 and self._borrowed is None
                launch = self._launches[overwrite] if recurs else PreparedAccumulate(once=True)
                targets = views if len(positions) == len(views) else [views[p] for p in positions]
                launch(targets, list(map(held.__getitem__, positions)), scale, overwrite)
        self._accumulated.update(held)
        held.clear()

    @_blaming_members
    def pack(self, payload: Tensor, wire: Wire, scale: float, feeds_back: bool = True) -> None:
        """Moves everything unsent into `payload`. A parameter with no gradient sends zeros."""
        measures = self.contributions.are_measured
        if not self.plan.numel:
            pass
        elif isinstance(wire, CastWire) and all(held.layout is torch.strided for held in self.held.values()):
            flat = payload.view(wire.dtype)
            squares = list[Tensor]() if measures and packs_with_squares(flat) else None
            self._pack_fused(flat, scale, squares)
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

    def complete(self) -> None:
        """Leaves zeros in the result for the members that have no gradient."""
        if self._settings.bucket_team.size == 1:  # then the accumulator is the result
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

    def forget(self, position: int) -> None:
        """Drops what one member has not sent."""
        self.held.pop(position, None)
        self._accumulated.discard(position)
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

    def _pack_fused(self, flat: Tensor, scale: float, squares: list[Tensor] | None) -> None:
        accumulated = self._accumulator[1] if self._accumulator else []
        held, earlier = self.held.keys(), self._accumulated
        kinds: list[tuple[set[int], list[Any]]] = [
            (held & earlier, [accumulated, self.held]),
            (held - earlier, [self.held]),
            (earlier - held, [accumulated]),
        ]
        for pack, (positions, origins) in zip(self._packs, kinds, strict=True):
            if chosen := sorted(positions):
                sources = [list(map(origin.__getitem__, chosen)) for origin in origins]
                pack(chosen, flat, functools.partial(self._views, flat, chosen), sources, scale, squares)
        self._zero_the_rest(flat)

    def _zero_the_rest(self, flat: Tensor) -> None:
        """Zeroes the padding, and the members that have no gradient."""
        is_full = len(self.members) in (len(self.held), len(self._accumulated))
        missing = (
            [] if is_full else list(set(range(len(self.members))).difference(self.held, self._accumulated))
        )
        if len(missing) == len(self.members):
            flat.zero_()
            return
        for view in self._views(flat, missing):
            view.zero_()
        inner, tail = self._padding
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
                nbytes = self.plan.numel * settings.dtype.itemsize
                self._borrowed = self._pool.take(nbytes)
                self._accumulator = self._with_views(self._borrowed[:nbytes].view(settings.dtype))
            else:
                if not settings.sharded:
                    self.wait()  # for a reduction that was dropped on its way
                self._accumulator = self._own_accumulator
        return self._accumulator

    @functools.cached_property
    def _own_accumulator(self) -> tuple[Tensor, list[Tensor]]:
        # Made on first use: with one microbatch a step, a sharded bucket never needs it.
        flat, views = self._with_views(
            self._zeros(self.plan.numel) if self._settings.sharded else self.result
        )
        return flat, Views(views)

    def _drop_unsent(self) -> None:
        self.held.clear()
        self._accumulated.clear()
        if self._borrowed is not None:
            self._pool.give(self._borrowed)
        self._accumulator = self._borrowed = None

    def _with_views(self, flat: Tensor) -> tuple[Tensor, list[Tensor]]:
        return flat, self._views(flat, range(len(self.members)))

    def _views(self, flat: Tensor, positions: Sequence[int]) -> list[Tensor]:
        return [self.members[p].view_in(flat, self.plan.offsets[p]) for p in positions]

    def _zeros(self, numel: int) -> Tensor:
        return torch.zeros(numel, dtype=self._settings.dtype, device=self.members[0].device)

    def own_shard(self, flat_row: Tensor, position: int) -> tuple[Tensor, int | None]:
        """One member's share of this rank's row, and where in the member it starts, unless it is whole."""
        member, offset = self.members[position], self.plan.offsets[position] - self.row.start
        numel = self.plan.numels[position]
        owned = (
            self.plan.owned(position, self._settings.shard_team.index)
            if self._settings.sharded
            else range(numel)
        )
        if len(owned) == numel:
            return member.view_in(flat_row, offset if numel else 0), None
        return flat_row[offset + owned.start : offset + owned.stop] if owned else flat_row[:0], owned.start


def wait_for(buckets: Sequence[Bucket]) -> None:
    for bucket in buckets:
        bucket.wait()


@torch.no_grad()
def _add_sparse(view: Tensor, gradient: Tensor, scale: float, overwrite: bool) -> None:
    if overwrite:
        view.zero_()
    wide = torch.promote_types(view.dtype, torch.float32)
    view.add_(gradient.to_sparse_coo().to(wide).coalesce().to(view.dtype), alpha=scale)
