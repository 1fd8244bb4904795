"""Passing offloaded state through the device, a slot's worth at a time.

A shard that is too large for a slot is cut into pieces. To a rule, each piece is a shard like any other: it
starts at a block, has its share of the random bits, and sees the step count of the whole.
"""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from gradkit.core.internal import local_tensor, memory_order
from gradkit.kernels.internal import BLOCK, block_count
from gradkit.step.rules.rule import Load, Work
from gradkit.step.shards.description import STAGE_PREFIX, Description, Extent, State
from gradkit.step.shards.host_tensor import HostTensor, Location, location_of
from gradkit.step.shards.hosting import ALIGNMENT, padded
from gradkit.step.shards.ring import Copy, Ring
from gradkit.step.shards.shard import Piece, Shard

_GRAIN = BLOCK * ALIGNMENT // 4  # elements, so that a piece's fp32 scales are aligned too


class PieceWatch(Protocol):
    """Stages whose `after_update` takes pieces, and so runs while those are on the device."""

    def entries_seen(self, shard: Shard) -> Description | None:
        """Their state for a shard that they will see, and else None."""

    def around(self, work: Work) -> AbstractContextManager[object]:
        """A context that surrounds the update of a load."""


class _Run(NamedTuple):
    """A shard or a piece of one, with its state still on the host."""

    shard: Shard
    weight: Tensor
    grad: Tensor | None
    beside: Tensor | None
    state: State
    staged: dict[str, Location]  # the entries that travel
    counts: Sequence[str] = ()  # the entries, such as the step count, of which it gets copies
    then: Callable[[], object] | None = None

    @property
    def nbytes(self) -> int:
        return sum(padded(each.nbytes) for each in self.staged.values()) + ALIGNMENT * len(self.counts)


class Streamer:
    """The `Stream` of one group and batch in one step.

    Args:
        described: The entries of each shard that is offloaded, which `host` has placed.
        kept: What lasts from step to step.
        watch: It sees each load of the last pass, with which its state then travels.
    """

    def __init__(
        self,
        rings: Mapping[torch.device, Ring],
        described: Mapping[Shard, Description],
        kept: dict[object, tuple[object, dict[object, Any]]],
        watch: PieceWatch | None,
    ) -> None:
        self._rings, self._described, self._kept, self._watch = rings, described, kept, watch

    def __call__(
        self,
        key: object,
        work: Work,
        update: Callable[[Load], object],
        *,
        beside: Sequence[Tensor] | None = None,
        without: Collection[str] = (),
        is_last: bool = True,
    ) -> None:
        watch = self._watch if is_last else None
        by_ring: dict[Ring | None, list[_Run]] = {}  # None for weights on the CPU
        for number, (shard, weight, grad, state) in enumerate(zip(*work, strict=True)):
            seen, other = (watch and watch.entries_seen(shard)) or (), beside[number] if beside else None
            staged = {
                name: location
                for name in self._described.get(shard, ())
                if name not in without and (name in seen or not name.startswith(STAGE_PREFIX))
                if (location := location_of(local_tensor(state[name]))) is not None
            }
            ring = self._rings[weight.device] if shard in self._described else None
            if ring and not weight.numel():  # nothing travels, but a kernel wants all on one device
                state = state | {name: _beside(weight, state[name]) for name in self._described[shard]}
            by_ring.setdefault(ring, []).append(_Run(shard, weight, grad, other, state, staged))
        for ring, runs in by_ring.items():
            for number, load in enumerate(self._loads(runs, ring.slot_bytes) if ring else [runs]):
                self._run((key, ring, number), load, ring, update, watch)

    def _loads(self, runs: Sequence[_Run], room: int) -> Iterator[list[_Run]]:
        """No load has two pieces of one shard."""
        load, used = list[_Run](), 0
        for whole in runs:
            pieces = _pieces(whole, self._described[whole.shard], room) if whole.nbytes > room else [whole]
            for number, run in enumerate(pieces):
                if number or used + run.nbytes > room:
                    if load:
                        yield load
                    load, used = [], 0
                load.append(run)
                used += run.nbytes
        yield load

    def _run(
        self,
        key: object,
        runs: Sequence[_Run],
        ring: Ring | None,
        update: Callable[[Load], object],
        watch: PieceWatch | None,
    ) -> None:
        copies, places, used = _laid_out(runs)
        with ring.holding(copies) if ring else nullcontext(torch.empty(0)) as slot:
            states = [{**run.state} if run.staged else run.state for run in runs]
            for (number, name), at in places.items():
                states[number][name] = _view(slot, at, runs[number].staged[name].values)
            for run, state in zip(runs, states, strict=True):
                for name in run.counts:
                    count = local_tensor(state[name])
                    state[name], used = _view(slot, used, count).copy_(count), used + ALIGNMENT
            shards, weights, grads, beside, *_ = map(list, zip(*runs, strict=True))
            work = Work(shards, weights, grads, states)
            with watch.around(work) if watch else nullcontext():
                update(Load(work, beside, self._kept_for(key, runs)))
        for run in runs:
            if run.then is not None:
                run.then()

    def _kept_for(self, key: object, runs: Sequence[_Run]) -> dict[object, Any]:
        """A prepared call takes a vector at the same address for the same, which in a slot it need not be."""
        forms = [(run.weight.shape, [each.values.dtype for each in run.staged.values()]) for run in runs]
        if key not in self._kept or self._kept[key][0] != forms:
            self._kept[key] = forms, {}
        return self._kept[key][1]


def _beside(weight: Tensor, entry: Tensor) -> Tensor:
    local = local_tensor(entry)
    return local if local.numel() else torch.empty_like(local, device=weight.device)


def _laid_out(runs: Sequence[_Run]) -> tuple[list[Copy], dict[tuple[int, str], int], int]:
    """The copies that fill a slot, where in it each run's entries then lie, and how much of it they take."""
    slabs: dict[int, int] = {}
    entries = sorted(
        (slabs.setdefault(id(each.slab), len(slabs)), each.offset, number, name)
        for number, run in enumerate(runs)
        for name, each in run.staged.items()
    )
    copies, places, used = list[Copy](), {}, 0
    for _, offset, number, name in entries:
        location = runs[number].staged[name]
        nbytes, last = padded(location.nbytes), copies[-1] if copies else None
        if last and last.slab is location.slab and last.offset + last.nbytes == offset:
            copies[-1] = last._replace(nbytes=last.nbytes + nbytes)
        else:
            copies.append(Copy(location.slab, offset, used, nbytes))
        places[number, name], used = used, used + nbytes
    return copies, places, used


def _view(slot: Tensor, at: int, like: Tensor) -> Tensor:
    """`.data` gives it a count of writes of its own, by which stages are watched."""
    return slot[at : at + like.nbytes].view(like.dtype).as_strided(like.shape, like.stride()).data


def _pieces(whole: _Run, described: Description, room: int) -> Iterator[_Run]:
    """Flat runs of the state's memory. Only the last has the real counts, which so advance once."""
    extents = {name: entry.extent for name, entry in described.items()}
    counts = [name for name, extent in extents.items() if extent is Extent.TENSOR]
    located = {name: location_of(local_tensor(whole.state[name])) for name in extents if name not in counts}
    hosted = {name: location for name, location in located.items() if location is not None}
    order = memory_order(next(hosted[name].values for name in hosted if extents[name] is Extent.ELEMENT))

    def cut(name: str, first: int, stop: int) -> Location:
        values, slab, offset, address, _ = hosted[name]
        if extents[name] is Extent.BLOCK:
            first, stop = first // BLOCK, block_count(stop)
        else:
            values = values.permute(order).view(-1)
        piece, skipped = values[first:stop], first * values.itemsize
        return Location(piece, slab, offset + skipped, address + skipped, piece.nbytes)

    # The flat ones are views, unless a tensor has gaps or lies in another order than its state.
    in_order = [
        t if t is None else t.detach().permute(order) for t in (whole.weight, whole.beside, whole.grad)
    ]
    flats = [each if each is None else each.reshape(-1) for each in in_order]

    def write_copies_back() -> None:
        for tensor, flat in zip(in_order[:2], flats, strict=False):
            if tensor is not None and flat is not None and flat.data_ptr() != tensor.data_ptr():
                tensor.copy_(flat.view(tensor.shape))

    numel, bytes_a_grain = whole.weight.numel(), sum(cut(name, 0, _GRAIN).nbytes for name in whole.staged)
    length = (room - ALIGNMENT * len(counts)) // bytes_a_grain * _GRAIN
    for first in range(0, numel, length):
        stop = min(first + length, numel)
        parts = {name: cut(name, first, stop) for name in hosted}
        staged = {name: parts.pop(name) for name in whole.staged}
        state = whole.state | {name: HostTensor(location) for name, location in parts.items()}
        weight, beside, grad = (flat if flat is None else flat[first:stop] for flat in flats)
        assert weight is not None
        run = _Run(Piece(whole.shard, weight, first), weight, grad, beside, state, staged)
        yield run._replace(counts=counts) if stop < numel else run._replace(then=write_copies_back)
