"""Named axes over the ranks."""

import math
import weakref
from collections.abc import Mapping, Sequence

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from gradkit.core.ranks.exchanges import gather_integers
from gradkit.core.ranks.team import CPU, Team, are_orthogonal, widest, world_rank
from gradkit.kernels.internal import ArgumentError, untraced

Axes = str | Sequence[str]

DATA_AXIS = "dp"
PIPELINE_AXIS = "pp"


class Mesh:
    """Ranks arranged along named axes. Build one with `create` or `from_groups`.

    Where a method takes `axes`, a tuple of names acts as one axis, and None as the whole mesh.

    >>> mesh = Mesh.create({"dp": 1, "tp": 1})
    >>> mesh.size("dp"), mesh.rank(("dp", "tp"))
    (1, 0)
    """

    def __init__(self, lines: Mapping[str, Team], whole: Team, grid: Tensor | None = None) -> None:
        self._lines = dict(lines)
        self._whole = whole
        self._grid = grid  # global ranks by coordinate, where known
        self._products: dict[frozenset[str], Team] = {}

    @classmethod
    @untraced
    def create(cls, shape: Mapping[str, int]) -> "Mesh":
        """All ranks in row-major order, as `init_device_mesh` has them. Every rank must call it."""
        world = Team.of(None)
        if not all(isinstance(size, int) and size > 0 for size in shape.values()):
            raise ArgumentError(f"The size of each axis must be a positive integer: {dict(shape)}.")
        if math.prod(shape.values()) != world.size:
            raise ArgumentError(
                f"The mesh {dict(shape)} has {math.prod(shape.values())} ranks and the world has "
                f"{world.size}. Make the sizes multiply to the world's, after init_process_group."
            )
        grid = torch.arange(world.size, device=CPU).view(tuple(shape.values()))
        lines = {name: _slice_through_rank(grid, [dim]) for dim, name in enumerate(shape)}
        # gloo connects a group when it is made, and now all ranks are sure to be here. NCCL's can wait.
        if dist.is_initialized() and world.carries_cpu_tensors:
            for line in lines.values():
                if line.size > 1:
                    _ = line.group
        return cls(lines, world, grid)

    @classmethod
    @untraced
    def from_groups(
        cls, groups: Mapping[str, dist.ProcessGroup], whole: dist.ProcessGroup | None = None
    ) -> "Mesh":
        """The mesh of existing groups, each the one that this rank is in. `whole` spans them all.

        Every rank of the mesh must call it. With `whole`, axes may overlap, as dense and expert axes do.
        """
        lines = {name: Team.of(group) for name, group in groups.items()}
        if whole is None:
            return cls(lines, _product(lines))
        span = Team.of(whole)
        for name, line in lines.items():
            if not line <= span:
                raise ArgumentError(f"Axis {name!r} has {line}, but `whole` only {span}. Pass a wider group.")
        return cls(lines, span)

    @property
    def axis_names(self) -> tuple[str, ...]:
        """The names of the axes, in the order given."""
        return tuple(self._lines)

    @untraced
    def size(self, axes: Axes | None = None) -> int:
        """How many ranks lie along `axes`."""
        return self.team(axes).size

    @untraced
    def rank(self, axes: Axes | None = None) -> int:
        """This rank's place along `axes`: its rank in `group(axes)`."""
        return self.team(axes).index

    @untraced
    def group(self, axes: Axes | None = None) -> dist.ProcessGroup:
        """The process group along `axes`. The first call for several axes involves all ranks along them."""
        return self.team(axes).group

    def team(self, axes: Axes | None = None) -> Team:
        """The ranks along `axes`, in the form that gradkit's packages pass among themselves."""
        if axes is None:
            return self._whole
        known = self.known(axes)
        names = frozenset([name for name in known if self._lines[name].size > 1] or known[:1])
        if len(names) == 1:
            return self._lines[next(iter(names))]
        if names not in self._products:
            self._products[names] = self._span([name for name in self._lines if name in names])
        return self._products[names]

    def known(self, axes: Axes) -> tuple[str, ...]:
        """`axes` as a tuple of names, each checked against the mesh."""
        names = tuple(axes) if isinstance(axes, tuple | list) else (axes,)
        for name in names:
            if not isinstance(name, str) or name not in self._lines:
                raise ArgumentError(f"Unknown axis {name!r}. The mesh has {self.axis_names}.")
        if len(set(names)) < len(names):
            raise ArgumentError(f"An axis is named twice in {names}.")
        return tuple(map(str, names))

    def _span(self, names: list[str]) -> Team:
        lines = {name: self._lines[name] for name in names}
        if are_orthogonal(lines.values()) and math.prod(t.size for t in lines.values()) == self._whole.size:
            return self._whole
        if self._grid is None:
            return _product(lines)
        return _slice_through_rank(self._grid, [self.axis_names.index(name) for name in names])

    def __repr__(self) -> str:
        return f"Mesh({ {name: line.size for name, line in self._lines.items()} })"


MeshLike = Mesh | DeviceMesh | dist.ProcessGroup

# Kept, so that tensors on one group share their layouts. By id, since comparing DeviceMeshes is slow.
_converted: dict[int, Mesh] = {}


def as_mesh(mesh: MeshLike | None) -> Mesh:
    """Any kind of mesh as a `Mesh`. A process group, or None for the world, has the one axis "dp"."""
    if (converted := _converted.get(id(mesh))) is not None:
        return converted
    if isinstance(mesh, Mesh):
        return mesh
    if isinstance(mesh, DeviceMesh):
        converted = _from_device_mesh(mesh)
    elif mesh is None or isinstance(mesh, dist.ProcessGroup):
        team = Team.of(mesh)
        converted = Mesh({DATA_AXIS: team}, team)
    else:
        raise ArgumentError(
            f"Expected a Mesh, a DeviceMesh or a ProcessGroup that has this rank, not {mesh!r}."
        )
    if mesh is not None:
        _converted[id(mesh)] = converted
        weakref.finalize(mesh, _converted.pop, id(mesh))
    return converted


def team_along(mesh: Mesh | None, axes: Axes | MeshLike) -> Team:
    """The ranks that an argument names, either as axes of `mesh` or as a mesh or group of their own."""
    if not isinstance(axes, str | tuple | list):
        return as_mesh(axes).team()  # type: ignore[arg-type]
    if mesh is None:
        raise ArgumentError(f"The axis {axes!r} needs a mesh to look it up in. Pass mesh= too.")
    return mesh.team(axes)


def spanned_by(teams: Sequence[Team]) -> Team:
    """All ranks that these teams reach, which are nested or meet only here. All of them must ask."""
    return _product({str(team): team for team in widest(teams)})


def _from_device_mesh(mesh: DeviceMesh) -> Mesh:
    grid = mesh.mesh
    if mesh.get_coordinate() is None:
        raise ArgumentError(
            f"Rank {world_rank()} is not in the DeviceMesh of ranks {grid.flatten().tolist()}. "
            "Pass only the meshes and tensors that this rank is part of."
        )
    names = mesh.mesh_dim_names or ([DATA_AXIS] if mesh.ndim == 1 else [f"dim{d}" for d in range(mesh.ndim)])
    lines = {name: Team.of(mesh.get_group(dim)) for dim, name in enumerate(names)}
    whole = Team(sorted(grid.flatten().tolist()))
    return Mesh(lines, next((line for line in lines.values() if line == whole), whole), grid)


def _slice_through_rank(grid: Tensor, dims: list[int]) -> Team:
    coordinate = (grid == world_rank()).nonzero()[0].tolist()
    index = tuple(slice(None) if dim in dims else place for dim, place in enumerate(coordinate))
    return Team(sorted(grid[index].flatten().tolist()))


def _product(lines: Mapping[str, Team]) -> Team:
    """All ranks that these axes reach. Only the lines through this rank are known, so it may have to ask."""
    teams = [team for team in lines.values() if team.size > 1]
    if not are_orthogonal(teams):
        raise ArgumentError(
            f"The axes {tuple(lines)} share ranks, so they cannot act as one. Name axes that meet only at "
            "this rank; Mesh.from_groups takes overlapping ones if you pass whole=."
        )
    if len(teams) < 2:
        return teams[0] if teams else Team.alone()
    if math.prod(team.size for team in teams) == dist.get_world_size():
        return Team.of(None)
    ranks = [world_rank()]
    for team in teams:
        ranks = [rank for theirs in gather_integers(team, ranks) for rank in theirs]
    return Team(sorted(ranks))
