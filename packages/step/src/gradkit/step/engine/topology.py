"""Which ranks one step involves."""

from collections.abc import Sequence

from torch import Tensor

from gradkit.core import ArgumentError, Mesh
from gradkit.core.internal import (
    DATA_AXIS,
    PIPELINE_AXIS,
    Axes,
    Gradient,
    MeshLike,
    Participants,
    Pipeline,
    Team,
    as_mesh,
    gather_values,
    layouts_of,
    local_tensor,
    team_along,
)
from gradkit.grad_buffers.internal import Buffers


def has_one_data_axis(mesh: Mesh) -> bool:
    """Any other axis, such as "cp" or HSDP's second, may see different data too."""
    return all(name in (DATA_AXIS, PIPELINE_AXIS, "tp") or mesh.size(name) == 1 for name in mesh.axis_names)


class Topology:
    def __init__(
        self,
        gradients: Sequence[Gradient],
        buffers: Sequence[Buffers],
        mesh: MeshLike | None,
        pipeline: Pipeline | None,
    ) -> None:
        layouts = layouts_of(gradients)
        self.participants = Participants.find(layouts, mesh, pipeline)
        self.device = local_tensor(gradients[0].owner).device if gradients else self.participants.home()
        self.has_parameters = bool(gradients)
        self._may_be_fsdp = any(layout.fills_mesh and layout.cuts for layout in layouts)
        self.buffers, self._mesh = buffers, None if mesh is None else as_mesh(mesh)
        self._meshes = [self._mesh] if self._mesh else [each for layout in layouts for each in layout.meshes]

    @property
    def averaged(self) -> bool | None:
        modes = {each.averages for each in self.buffers if each.reducing_team.size > 1}
        return modes.pop() if len(modes) == 1 else None

    def is_only(self, buffers: Buffers) -> bool:
        """Whether the step involves just the ranks that these reduce over, which all have whole weights."""
        teams = self.participants.teams
        has_others = any(team != buffers.reducing_team for team in teams) or self.participants.pipeline
        return buffers.has_plain_layouts and not has_others

    def gather_values(self, team: Team, values: Tensor) -> Tensor:
        if len(self.buffers) == 1 and self.is_only(self.buffers[0]):
            return self.buffers[0].gather_values(team, values)
        return gather_values(team, values)

    def data_parallel(self, over: Axes | MeshLike | None) -> Team:
        """The ranks of `over`, or else those that see different data."""
        if isinstance(over, str | tuple | list):
            names = {over} if isinstance(over, str) else set(over)
            return team_along(
                next((m for m in self._meshes if names <= set(m.axis_names)), as_mesh(self._mesh)), over
            )
        if over is not None:
            return team_along(None, over)
        # Buffers that name no axis may only be accumulating what FSDP has reduced.
        if teams := [each.reducing_team for each in self.buffers if each.names_axes or not self._may_be_fsdp]:
            # Experts reduce over fewer, and their `scale` makes up for it.
            return max(teams, key=lambda team: team.size)
        if self._mesh is not None and DATA_AXIS in self._mesh.axis_names and has_one_data_axis(self._mesh):
            return self._mesh.team(DATA_AXIS)
        if as_mesh(self._mesh).size() == 1:
            return Team.alone()
        raise ArgumentError(
            "Without gradient buffers that reduce, the step cannot tell which ranks are data-parallel. "
            "Pass over= (an axis or a process group)."
        )
