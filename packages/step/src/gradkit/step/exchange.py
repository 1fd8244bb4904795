"""The step's one collective: every norm and sum that stages have asked for so far travels together."""

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from gradkit import kernels
from gradkit.core.internal import Gradient, Team, gather_values
from gradkit.norms.internal import Sums, local_power_sums
from gradkit.step.topology import Topology


class _Request(NamedTuple):
    p: float
    groups: Callable[[], Sequence[Sequence[Gradient]]]
    of_gradients: bool


class Exchange:
    def __init__(self, topology: Topology) -> None:
        self._topology = topology
        self._requests: dict[Hashable, _Request] = {}
        self._norms: dict[Hashable, Tensor] = {}
        self._riders: list[Tensor] = []
        self._rows: dict[int, list[Tensor]] = {}  # by the id of a rider: its values along each team
        self._kept_alive: list[object] = []  # whatever is known by its id

    def expect_norms(
        self,
        key: Hashable,
        p: float,
        groups: Callable[[], Sequence[Sequence[Gradient]]],
        *,
        keep: object = None,
        of_gradients: bool = True,
    ) -> None:
        if key not in self._norms:
            self._requests.setdefault(key, _Request(p, groups, of_gradients))
            self._kept_alive.append(keep)

    def expect_sum(self, value: Tensor) -> None:
        if not any(value is rider for rider in self._riders) and id(value) not in self._rows:
            self._riders.append(value)
            self._kept_alive.append(value)

    def norms(self, key: Hashable) -> Tensor:
        if key not in self._norms:
            self._run()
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
            self._run()
        rows = self._rows.pop(id(value))[level]  # asked again, it may have changed
        return (
            (rows if team == teams[level] else rows[_places(team, teams[level].ranks, rows.device)])
            .sum(0)
            .view(value.shape)
        )

    def forget(self, key: Hashable) -> None:
        del self._norms[key]

    def forget_norms(self) -> None:
        """The gradients may have been written."""
        self._norms.clear()
        self._topology.distrust_buffers()

    def _run(self) -> None:
        participants, device = self._topology.participants, self._topology.device
        local = []
        for p, groups, of_gradients in self._requests.values():
            if not of_gradients:
                self._topology.distrust_buffers()  # their sums of squares are of the gradients
            local.append(Sums(local_power_sums(groups(), p, participants, device), p))
        riders = [self._wide(rider).flatten() for rider in self._riders]
        # Riders travel with every team: a pipeline stage that holds nothing knows only the last.
        for team in participants.teams:
            sent = [sums.values.flatten() for sums in local] + riders
            columns = gather_values(team, torch.cat(sent)).split(list(map(len, sent)), dim=1)
            for rider, rows in zip(self._riders, columns[len(local) :], strict=True):
                self._rows.setdefault(id(rider), []).append(rows)
            local = [
                Sums(kernels.merge_power_sums(rows.unflatten(1, values.shape), p), p)
                for (values, p), rows in zip(local, columns, strict=False)
            ]
        self._norms.update(zip(self._requests, (sums.norms() for sums in local), strict=True))
        self._requests, self._riders = {}, []

    def _wide(self, value: Tensor) -> Tensor:
        return value.detach().to(self._topology.device, torch.float64, non_blocking=value.is_cpu)


@functools.lru_cache(maxsize=32)
def _places(team: Team, ranks: tuple[int, ...], device: torch.device) -> Tensor:
    places = [place for place, rank in enumerate(ranks) if rank in team.members]
    return torch.tensor(places).to(device, non_blocking=True)
