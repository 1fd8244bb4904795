"""Which ranks take part in a global quantity, and how much of each tensor one rank answers for."""

import functools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import torch

from gradkit.core.ranks.mesh import PIPELINE_AXIS, Axes, Mesh, MeshLike, as_mesh, team_along
from gradkit.core.ranks.team import CPU, Team, are_orthogonal, widest
from gradkit.core.tensors.gradients import Values, layouts_of
from gradkit.core.tensors.layout import Layout
from gradkit.core.tensors.naming import blamed
from gradkit.kernels.internal import ArgumentError

Pipeline = Axes | MeshLike


@dataclass(frozen=True)
class Participants:
    """Combining over each of `teams` in turn reaches every rank. Given a mesh, there is just the one."""

    teams: tuple[Team, ...]
    pipeline: Team | None

    @classmethod
    def find(
        cls, layouts: Iterable[Layout], mesh: MeshLike | None, pipeline: Pipeline | None
    ) -> "Participants":
        """The ranks of `mesh`, or else those of the layouts' meshes, and of the pipeline."""
        if mesh is None:
            meshes = list({id(each): each for layout in layouts for each in layout.meshes}.values())
        else:
            meshes = [as_mesh(mesh)]
        stages = _pipeline_team(meshes, pipeline)
        teams = _covering_teams(meshes)
        if stages is not None and not any(stages <= team for team in teams):
            # It comes last, so that stages need not agree on their inner ranks: an empty one knows of none.
            teams = [*(team for team in teams if not team <= stages), stages]
            if not are_orthogonal(teams):
                raise ArgumentError(
                    f"The pipeline's {stages} lie partly outside the mesh. Pass a wider mesh=."
                )
        return cls(tuple(teams), stages)

    @functools.lru_cache(maxsize=256)  # noqa: B019  (each step makes an equal instance, and asks again)
    def share(self, layout: Layout) -> float:
        """The weight of this rank's elements: one over the number of ranks that hold the same ones."""
        spans = [cut.team for cut in layout.cuts] + list(layout.partial_axes)
        if layout.fills_mesh:
            spans += [layout.meshes[0].team(name) for name in layout.meshes[0].axis_names]
        for team in spans:
            if team.size > 1 and not any(team <= ours for ours in self.teams):
                mesh = " by ".join(map(str, self.teams)) or "this rank alone"
                raise ArgumentError(
                    f"It is spread over {team}, of which some are outside the mesh ({mesh}). "
                    "Pass a mesh= that has them all."
                )
        stages = self.pipeline.size if self.pipeline else 1
        holders = math.prod(team.size for team in self.teams) // stages
        shards = math.prod(cut.team.size // self._stages_in(cut.team) for cut in layout.cuts)
        copies = max(
            map(self._stages_in, (layout.tied, layout.partial, layout.summed_over, layout.reduced_over))
        )
        return shards / (holders * copies)

    def shares(self, gradients: Sequence[Values]) -> dict[Layout, float]:
        """The share of each layout among the gradients. An error says which of them it is about."""
        shares = {}
        for layout in layouts_of(gradients):
            try:
                shares[layout] = self.share(layout)
            except ArgumentError as error:
                index = [gradient.layout for gradient in gradients].index(layout)
                raise blamed(error, index, gradients[index].owner) from None
        return shares

    def home(self) -> torch.device:
        """Where a rank that holds no tensor keeps its results: with those of the others, and with no wait."""
        return self.teams[0].carrier(CPU) if self.teams else CPU

    def _stages_in(self, team: Team | None) -> int:
        return len(team.members & self.pipeline.members) if team and self.pipeline else 1


def _pipeline_team(meshes: list[Mesh], pipeline: Pipeline | None) -> Team | None:
    if pipeline is None:
        team = next((mesh.team(PIPELINE_AXIS) for mesh in meshes if PIPELINE_AXIS in mesh.axis_names), None)
    else:
        names = pipeline if isinstance(pipeline, tuple | list) else [pipeline]
        naming = [mesh for mesh in meshes if all(name in mesh.axis_names for name in names)] or meshes
        team = team_along(naming[0] if naming else None, pipeline)
    return team if team is not None and team.size > 1 else None


def _covering_teams(meshes: list[Mesh]) -> list[Team]:
    wholes = widest(mesh.team() for mesh in meshes)
    if are_orthogonal(wholes):
        return wholes
    lines = widest(mesh.team(name) for mesh in meshes for name in mesh.axis_names)
    if are_orthogonal(lines):
        return lines
    raise ArgumentError(
        f"The tensors lie on meshes that overlap only in part ({'; '.join(map(str, wholes))}), so the ranks "
        "that take part cannot be inferred. Pass a mesh= that has them all."
    )
