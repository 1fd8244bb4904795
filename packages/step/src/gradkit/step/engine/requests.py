"""The norms and sums that stages have asked for so far. The first that is read takes all of them along."""

import functools
import math
from collections.abc import Callable, Hashable, Sequence

import torch
from torch import Tensor

from gradkit.core import ArgumentError
from gradkit.core.internal import Participants, Team, Values, gather_values
from gradkit.norms.internal import Sums, local_power_sums, merge_across_ranks
from gradkit.step.engine.topology import Topology

Groups = Callable[[], Sequence[Sequence[Values]]]

_THIS_RANK = Participants((), None)


class Requests:
    def __init__(self, topology: Topology) -> None:
        self._topology = topology
        self._wanted_norms: dict[Hashable, tuple[float, Groups]] = {}
        self._wanted_sums: dict[int, Tensor] = {}
        self._norms: dict[Hashable, Tensor] = {}
        self._rows: dict[int, list[Tensor]] = {}  # by the id of a summand: its values along each team
        self._wanted_measured: Sequence[Sums] = ()
        self._measured: list[Tensor] = []
        self._kept_alive: list[object] = []  # whatever is known by its id
        self._are_whole = False  # whether every rank has all the values of the wanted norms, bit for bit

    @property
    def has_norms(self) -> bool:
        return bool(self._norms)

    def expect_norms(
        self, key: Hashable, p: float, groups: Groups, keep: object = None, of_gradients: bool = True
    ) -> None:
        self._are_whole &= of_gradients
        if key not in self._norms:
            self._wanted_norms.setdefault(key, (p, groups))
            self._kept_alive.append(keep)

    def note_unaltered(self, are_whole: bool, key: Hashable, norm: Tensor | None) -> None:
        """All gradients are as a reduction left them. `norm` is that under `key`, if all ranks have it."""
        self._are_whole = are_whole
        if norm is not None:
            self._norms[key] = norm[None]
            del self._wanted_norms[key]

    def expect_sum(self, value: Tensor) -> None:
        if id(value) not in self._rows:
            self._wanted_sums[id(value)] = value
            self._kept_alive.append(value)

    def expect_measured(self, local: Sequence[Sums]) -> None:
        """Sums that are taken already, and so outlast a write to the gradients."""
        self._wanted_measured = local

    def measured(self) -> list[Tensor]:
        if self._wanted_measured:
            self._answer()
        return self._measured

    def norms(self, key: Hashable) -> Tensor:
        if key not in self._norms:
            self._answer()
        return self._norms[key]

    def sum(self, value: Tensor | float, team: Team) -> Tensor:
        if not isinstance(value, Tensor):
            value = torch.full((), value, dtype=torch.float64, device=self._topology.device)
        teams = self._topology.participants.teams
        level = next((level for level, carrier in enumerate(teams) if team <= carrier), None)
        if level is None or team.size == 1:
            return gather_values(team, self._wide(value)).sum(0)
        self.expect_sum(value)
        if id(value) not in self._rows:
            self._answer()
        rows = self._rows.pop(id(value))[level]  # asked again, it may have changed
        rows = rows if team == teams[level] else rows[_places(team, teams[level].ranks, rows.device)]
        return rows.sum(0).view(value.shape)

    def forget(self, key: Hashable) -> None:
        del self._norms[key]

    def forget_norms(self) -> None:
        """The gradients may have been written."""
        self._norms.clear()
        self._are_whole = False
        for buffers in self._topology.buffers:
            buffers.forget_squares()

    def _answer(self) -> None:
        topology, participants = self._topology, self._topology.participants
        if self._are_whole and not (self._wanted_sums or self._wanted_measured):
            participants = _THIS_RANK
        local = [
            Sums(local_power_sums(groups(), p, participants, topology.device, topology.buffers), p)
            for p, groups in self._wanted_norms.values()
        ]
        summands = [self._wide(value).flatten() for value in self._wanted_sums.values()]
        merged, rows = merge_across_ranks(
            [*local, *self._wanted_measured],
            participants,
            summands,
            topology.gather_values,
        )
        norms = [sums.norms() for sums in merged]
        self._norms.update(zip(self._wanted_norms, norms, strict=False))
        self._measured += norms[len(local) :]
        self._rows.update(zip(self._wanted_sums, rows, strict=True))
        self._wanted_norms, self._wanted_sums, self._wanted_measured = {}, {}, ()

    def _wide(self, value: Tensor) -> Tensor:
        return value.detach().to(self._topology.device, torch.float64, non_blocking=value.is_cpu)


@functools.lru_cache(maxsize=32)
def _places(team: Team, ranks: tuple[int, ...], device: torch.device) -> Tensor:
    places = [place for place, rank in enumerate(ranks) if rank in team.members]
    return torch.tensor(places).to(device, non_blocking=True)


def sums_around_reduction(topology: Topology) -> list[Sums]:
    """This rank's share of the two norms, and its count of contributions, which merges to the largest."""
    ranks = max((buffers.reducing_team.size for buffers in topology.buffers), default=1)
    if ranks == 1 and topology.has_parameters:
        raise ArgumentError(
            "A stage such as NoiseScale compares each rank's own gradient with their sum, so it needs "
            "gradient buffers that reduce over two ranks or more. One process and FSDP2 have none: leave the "
            "stage out. For DDP, use compose()."
        )
    found = [each.around_reduction() for each in topology.buffers if each.reducing_team.size == ranks]
    groups = [[v for each in found for v in each.before], [v for each in found for v in each.after]]
    count = max((each.contributions for each in found), default=0)
    return [
        Sums(local_power_sums(groups, 2.0, topology.participants, topology.device, ()), 2.0),
        Sums(torch.full((1, 2), count, dtype=torch.float64, device=topology.device), math.inf),
    ]
