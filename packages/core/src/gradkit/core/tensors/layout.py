"""How a tensor on this rank relates to those on the others: as declared, or as a DTensor is placed."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn

from gradkit.core.ranks.mesh import Axes, Mesh, MeshLike, as_mesh, team_along
from gradkit.core.ranks.team import Team, are_orthogonal
from gradkit.core.torch_private import (
    dtensor_over,
    has_accumulation_hook,
    is_dtensor,
    local_tensor,
    mesh_and_placements,
    sharded_dimension,
)
from gradkit.kernels.internal import ArgumentError, DtypeError, holds_own_elements, never_traced, untraced

if TYPE_CHECKING:
    from torch.distributed.tensor import DTensor


LAYOUT_ATTRIBUTE = "_gradkit_layout"


class Cut(NamedTuple):
    """Ranks that hold different elements of a tensor, and the dimension that they divide, if known."""

    team: Team
    dim: int | None

    @property
    def group(self) -> dist.ProcessGroup:
        return self.team.group


@dataclass(frozen=True, eq=False)
class Layout:
    """Teams of one rank are left out. Ranks that no field tells apart hold the same values."""

    meshes: tuple[Mesh, ...] = ()
    cuts: tuple[Cut, ...] = ()
    partial: Team | None = None  # the true value is the sum over these ranks, times partial_scale
    partial_axes: tuple[Team, ...] = ()
    partial_scale: float = 1.0
    tied: Team | None = None
    summed_over: Team | None = None  # ranks over which it was partial, and which now hold copies
    fills_mesh: bool = False  # a DTensor lives on all of its mesh, even where it is only replicated
    reduced_over: Team | None = None  # ranks that buffers have given copies, even across pipeline stages

    @functools.cached_property
    def summed(self) -> "Layout":
        """The layout once the partial values have been added up."""
        if self.partial is None:
            return self
        return replace(self, partial=None, partial_axes=(), partial_scale=1.0, summed_over=self.partial)


REPLICATED = Layout()

# Most DTensors are placed as the one before them, and comparing with it costs half of a cache look-up.
_latest: tuple[object, object, Layout | None, Layout] = (None, None, None, REPLICATED)
_changes = 0


@untraced
def set_layout(
    tensor: Tensor,
    mesh: MeshLike,
    *,
    sharded: Axes | Mapping[str, int] = (),
    partial: Axes = (),
    tied: Axes | MeshLike | None = None,
) -> None:
    """Says how a plain tensor is spread over `mesh`. On a parameter, it also marks the gradients.

    Args:
        sharded: Axes that cut the tensor. `{"tp": 0}` also names the dimension, which checkpoints need.
        partial: Axes over which the gradient is still an unsummed part.
        tied: An axis or process group whose ranks hold copies, as an embedding on two pipeline stages.
            This is the only one that a DTensor takes: the rest is read from it.

    Set it after the parameter is materialised: `deepcopy` and `to_empty` make new tensors, without it.
    """
    if not isinstance(tensor, Tensor):
        raise DtypeError(f"set_layout takes a tensor, not {type(tensor).__name__}.")
    if is_dtensor(tensor) and (sharded or partial):
        raise ArgumentError(
            "A DTensor's placements already say how it is sharded or partial. Pass only tied=."
        )
    mesh = as_mesh(mesh)
    dims = _sharded_dimensions(tensor, mesh, sharded)
    names = (*dims, *mesh.known(partial))
    if not are_orthogonal(mesh.team(name) for name in names):
        raise ArgumentError(f"The sharded and partial axes {names} share ranks. Name each set of ranks once.")
    layout = _build(mesh, tuple(dims.items()), mesh.known(partial))
    copies = None if tied is None else team_along(mesh, tied)
    if copies is not None and copies.size > 1:
        if not all(are_orthogonal([copies, cut.team]) for cut in layout.cuts):
            raise ArgumentError(f"{copies} cannot both hold copies (tied=) and different shards (sharded=).")
        layout = replace(layout, tied=copies)
    global _changes
    _changes += 1
    attach_layout(tensor, layout)
    if tensor.is_leaf and (tensor.is_floating_point() or tensor.is_complex()):
        _mark_gradients_of(tensor)


def attach_layout(tensor: Tensor, layout: Layout) -> None:
    setattr(tensor, LAYOUT_ATTRIBUTE, layout)


def declared_layout(tensor: Tensor) -> Layout | None:
    layout: Layout | None = vars(tensor).get(LAYOUT_ATTRIBUTE)
    return layout


def layout_changes() -> int:
    """How often `set_layout` has been called, so that a step need not look at every parameter."""
    return _changes


def layout_of(tensor: Tensor, owner: Tensor | None = None) -> Layout:
    """The layout of a tensor. A gradient falls back on that of its `owner`, the parameter."""
    global _latest
    owner = tensor if owner is None else owner
    declared = owner.__dict__.get(LAYOUT_ATTRIBUTE) or tensor.__dict__.get(LAYOUT_ATTRIBUTE)
    if is_dtensor(tensor):
        mesh, placements = mesh_and_placements(tensor)
    elif is_dtensor(owner):
        mesh, placements = mesh_and_placements(owner)
    else:
        return declared or REPLICATED
    known_mesh, known_placements, known_declared, layout = _latest
    if mesh is not known_mesh or declared is not known_declared or placements != known_placements:
        layout = _from_placements(as_mesh(mesh), placements, declared)
        if layout.partial is None:  # unsupported kinds of Partial may compare equal to the plain one
            _latest = mesh, placements, declared, layout
    return layout


def layout_of_values(tensor: Tensor) -> Layout:
    """As `layout_of`, for a tensor's own values: on a parameter, `partial` speaks of the gradient alone."""
    layout = layout_of(tensor)
    if layout.partial is None or is_dtensor(tensor):
        return layout
    is_parameter = isinstance(tensor, nn.Parameter) or (tensor.requires_grad and tensor.is_leaf)
    return layout.summed if is_parameter else layout


def _sharded_dimensions(
    tensor: Tensor, mesh: Mesh, sharded: Axes | Mapping[str, int]
) -> dict[str, int | None]:
    if not isinstance(sharded, Mapping):
        return dict.fromkeys(mesh.known(sharded))
    for name in mesh.known(tuple(sharded)):
        if not (isinstance(dim := sharded[name], int) and -tensor.dim() <= dim < tensor.dim()):
            raise ArgumentError(
                f"Axis {name!r} cannot cut dimension {dim!r} of a tensor of shape {tuple(tensor.shape)}."
            )
    return {name: dim % tensor.dim() for name, dim in sharded.items()}


@functools.lru_cache(maxsize=256)  # tensors that share a layout object are checked and weighed once
def _build(mesh: Mesh, sharded: tuple[tuple[str, int | None], ...], partial: tuple[str, ...]) -> Layout:
    cuts = tuple(Cut(mesh.team(name), dim) for name, dim in sharded if mesh.size(name) > 1)
    axes = tuple(mesh.team(name) for name in partial if mesh.size(name) > 1)
    return Layout((mesh,), cuts, mesh.team(partial) if axes else None, axes)


def _mark_gradients_of(parameter: Tensor) -> None:
    _mark_gradient(parameter)
    if not has_accumulation_hook(parameter, _mark_gradient):
        # A frozen parameter refuses hooks, but may be unfrozen later.
        requires_grad, parameter.requires_grad = parameter.requires_grad, True
        parameter.register_post_accumulate_grad_hook(_mark_gradient)
        parameter.requires_grad = requires_grad


@never_traced
def _mark_gradient(parameter: Tensor) -> None:
    grad, layout = parameter.grad, declared_layout(parameter)
    # Buffers mark what stands for their gradients, which they will have summed.
    if grad is not None and layout is not None and holds_own_elements(type(local_tensor(grad))):
        attach_layout(grad, layout)


@functools.lru_cache(maxsize=256)
def _from_placements(mesh: Mesh, placements: tuple[Any, ...], declared: Layout | None) -> Layout:
    from torch.distributed.tensor import Partial

    sharded, partial, scale = {}, [], 1.0
    for name, placement in zip(mesh.axis_names, placements, strict=True):
        if (dim := sharded_dimension(placement)) is not None:
            sharded[name] = dim
        elif type(placement) is Partial and placement.reduce_op in ("sum", "avg"):
            partial.append(name)
            scale /= mesh.size(name) if placement.reduce_op == "avg" else 1
        elif not placement.is_replicate():
            raise ArgumentError(
                f"The placement {placement!r} on axis {name!r} is not supported. "
                "Redistribute the tensor to Shard, Replicate, or Partial with 'sum' or 'avg'."
            )
    layout = replace(
        _build(mesh, tuple(sharded.items()), tuple(partial)), partial_scale=scale, fills_mesh=True
    )
    return replace(layout, meshes=(mesh, *declared.meshes), tied=declared.tied) if declared else layout


def placed_like(parameter: Tensor, gradient: Tensor, *, keep_partial: bool = False) -> Tensor:
    """The gradient with the parameter's placements, summed in fp32 or wider where it was partial.

    With `keep_partial`, a partial gradient of a replicated parameter is left for the caller to sum.
    """
    if not (is_dtensor(parameter) and is_dtensor(gradient)):
        return gradient
    pairs = zip(parameter.placements, gradient.placements, strict=True)
    if all(
        ours == theirs or (keep_partial and ours.is_replicate() and theirs.is_partial())
        for ours, theirs in pairs
    ):
        return gradient
    wide = _on_mesh_device(gradient, torch.promote_types(gradient.dtype, torch.float32))
    return wide.redistribute(placements=parameter.placements).to(gradient.device)


def wrapped_like(parameter: Tensor, local: Tensor) -> Tensor:
    """A local tensor as a DTensor placed like `parameter`, if that is one. It stays where it is in memory."""
    if not is_dtensor(parameter):
        return local
    return dtensor_over(
        local, parameter.device_mesh, parameter.placements, parameter.shape, parameter.stride()
    )


def whole_tensor(tensor: Tensor) -> Tensor:
    """All of a DTensor, on the device of its mesh, or a plain tensor as it is."""
    return _on_mesh_device(tensor).full_tensor() if is_dtensor(tensor) else tensor


def _on_mesh_device(tensor: "DTensor", dtype: torch.dtype | None = None) -> "DTensor":
    """The mesh's back end may not carry a tensor that is offloaded to the CPU."""
    kind = torch.device(tensor.device_mesh.device_type).type
    moved = tensor.to(tensor.device if tensor.is_meta or tensor.device.type == kind else kind, dtype)
    assert is_dtensor(moved)
    return moved
