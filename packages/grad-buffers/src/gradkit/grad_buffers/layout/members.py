"""The parameters that one set of buffers serves, and the checks that they stay what they were."""

import weakref
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from gradkit.core import ArgumentError, DtypeError, StateError
from gradkit.core.internal import (
    Layout,
    StandsForGradient,
    Team,
    are_orthogonal,
    declared_layout,
    distinct_tensors,
    layout_changes,
    layout_of,
    local_tensor,
    local_tensors,
    memory_order,
    named_modules,
    named_parameters,
    placed_like,
    store_of,
)
from gradkit.grad_buffers.layout.placement import Footprint
from gradkit.grad_buffers.layout.settings import Settings
from gradkit.grad_buffers.layout.weak import WeakList
from gradkit.grad_buffers.torch_private import direct_contents
from gradkit.kernels.internal import FLOATS, Unchanged, check_device, is_fake, sharing_memory

Model = nn.Module | Iterable[Tensor] | Iterable[tuple[str, Tensor]]


class Chosen(NamedTuple):
    """The parameters that buffers are built for."""

    named: dict[str, Tensor]
    sparse: Collection[Tensor] = ()  # those whose gradients stay sparse, in `.grad`
    outside: Collection[Tensor] = ()  # those that the model lacks, and that may be under a DDP of their own


class SharedSum(NamedTuple):
    """A sum over ranks outside the reduction that each hold a part of a gradient: partial, or tied."""

    order: int  # among the sums of one parameter
    team: Team


class Member:
    """A trainable parameter, and where its gradient goes. It owns the buffers, so they refer to it weakly."""

    # Its bucket fills these in.
    bucket: int
    position: int  # among the bucket's members
    offset: int  # among the bucket's elements
    shard: Tensor  # this rank's part of the result, with `shard_layout` and `start` as in a `Gradient`
    values: Tensor  # that, or the gradient that a bucket keeps in its place
    shard_layout: Layout
    start: int | None

    def __init__(self, number: int, name: str, parameter: Tensor, settings: Settings) -> None:
        local = local_tensor(parameter)
        # Converting a DTensor swaps away its hooks and attributes. torch refuses that while this exists.
        self.number, self.name, self.reference = number, name, weakref.ref(parameter)
        self._placeholder: Tensor | None = None
        self.shape, self.dtype, self.device = local.shape, local.dtype, local.device
        self.order = memory_order(local)  # gradients are stored as the weight is, so both cut alike
        self.strides = _dense_strides(self.shape, self.order)
        self.layout = layout_of(parameter)
        self.whole = settings.goes_whole(name, parameter)
        self.shared_sums = _shared_sums(self.layout, settings.reducing_team)
        self.sum_scales = tuple(1.0 if each.order else self.layout.partial_scale for each in self.shared_sums)
        self._declared = declared_layout(parameter)
        self._check_usable(settings.reducing_team)
        self.grad_dtype = getattr(parameter, "grad_dtype", None) or local.dtype

    @property
    def parameter(self) -> Tensor:
        """Once the model has dropped it, a tensor of its kind that never gets a gradient."""
        if (parameter := self.reference()) is not None:
            return parameter
        if self._placeholder is None:
            with torch.inference_mode(False):
                zeros = torch.zeros(self.shape.numel(), dtype=self.dtype, device=self.device)
                self._placeholder, self._declared = self.view_in(zeros, 0), None
        return self._placeholder

    @property
    def footprint(self) -> Footprint:
        cuts = tuple(cut.team for cut in self.layout.cuts)
        family = cuts, self.layout.partial, self.layout.tied, self.shared_sums, self.sum_scales
        return Footprint(self.shape.numel(), self.whole, self.dtype, family, self.parameter.numel())

    def gain_of(self, shared: SharedSum) -> float:
        """What the sum makes of a value that all its ranks have."""
        return shared.team.size * self.sum_scales[shared.order]

    def view_in(self, flat: Tensor, offset: int) -> Tensor:
        return flat.as_strided(self.shape, self.strides, flat.storage_offset() + offset)

    def own_part_of(self, whole: Tensor) -> Tensor:
        """What belongs to this rank's shard, of a tensor that is shaped like the parameter."""
        if self.start is None:
            return whole
        return whole.permute(self.order).reshape(-1)[self.start :][: len(self.shard)]

    def local_gradient(self, gradient: Tensor) -> Tensor:
        """This rank's values of a gradient, laid out as the parameter is."""
        # That a DTensor is partial, as under sequence parallelism, shows too late for the plan: only here.
        local = gradient.detach() if gradient.requires_grad else gradient
        if type(local) is not Tensor:
            local = local_tensor(placed_like(self.parameter, local))
            local = local.whole().clone() if isinstance(local, StandsForGradient) else local
        if local.shape != self.shape or local.device != self.device or local.dtype not in FLOATS:
            self.check_unchanged()
            raise ArgumentError(
                f"{self.name} is {tuple(self.shape)} on {self.device}, but its gradient is {local.dtype} "
                f"{tuple(local.shape)} on {local.device}. Pass a real one of the same shape and device."
            )
        return local

    def check_unchanged(self) -> None:
        local = local_tensor(self.parameter)
        now = (local.shape, local.dtype, local.device)
        if now != (self.shape, self.dtype, self.device) or (
            local.stride() != self.strides and memory_order(local) != self.order
        ):
            raise StateError(
                f"{self.name} was {self.dtype} {tuple(self.shape)} on {self.device} when its buffers were "
                f"built, and is now {local.dtype} {tuple(local.shape)} with strides {local.stride()} on "
                f"{local.device}. Move and cast the model first, or close() the buffers and build new ones."
            )
        if declared_layout(self.parameter) is not self._declared:
            raise StateError(
                f"The layout of {self.name} changed after set-up. Call set_layout before GradBuffers."
            )

    def _check_usable(self, reducing: Team) -> None:
        if store_of(self.parameter) is not None:
            raise ArgumentError(
                f"{self.name} already has gradient buffers. close() those first, or leave it out. Those of "
                "compose() are its optimizer's `buffers`."
            )
        if not self.parameter.is_leaf:
            raise ArgumentError(
                f"{self.name} is not a leaf, so autograd gives it no gradient. Pass parameters."
            )
        if self.dtype not in FLOATS or self.parameter.layout is not torch.strided:
            raise DtypeError(
                f"{self.name} is {self.dtype}, {self.parameter.layout}. Buffers take dense real ones."
            )
        if is_cut_along(self.layout, reducing):
            raise ArgumentError(
                f"{self.name} is sharded over ranks that the buffers would reduce over, which would add "
                "different elements together. Give it buffers of its own, over only the ranks that "
                "replicate it."
            )
        if not are_orthogonal([reducing, *(shared.team for shared in self.shared_sums)]):
            raise ArgumentError(
                f"{self.name} is tied or partial over ranks that partly overlap each other or the reducing "
                f"{reducing}, so some gradients would count twice. Name only the axis that it is tied along."
            )


class Members(list[Member]):
    """The trainable parameters of a model by their numbers, and what else must be watched or broadcast."""

    def __init__(self, root: nn.Module | None, chosen: Chosen, settings: Settings) -> None:
        named, sparse, outside = chosen
        for device in {local_tensor(parameter).device for parameter in named.values()}:
            check_device(device)
        if settings.compact_sums and any(map(is_fake, map(local_tensor, named.values()))):
            raise ArgumentError(
                "Compact sums need real or meta tensors, and these are fake. Count their memory with "
                "`gradkit plan --compact-sums`."
            )
        self.outside = frozenset(map(id, outside))
        self._root: Callable[[], nn.Module | None] = (lambda: None) if root is None else weakref.ref(root)
        self.has_modules, self._moves_weights = root is not None, settings.sharded
        self.sparse = {id(parameter): parameter for parameter in sparse}  # which stay out of the buckets
        trained = [(name, p) for name, p in named.items() if self._needs_buffers(p)]
        self.extend(Member(number, name, p, settings) for number, (name, p) in enumerate(trained))
        self.by_id = {id(member.parameter): member for member in self}
        self._dropped: list[object] = []
        self.references = [weakref.ref(member.parameter, self._dropped.append) for member in self]
        self._drops_followed = 0
        frozen = {name: p for name, p in named.items() if not self._needs_buffers(p)}
        self._note_model([] if root is None else list(named_modules(root)), frozen)
        self._is_unchanged = Unchanged(local_tensors(self.parameters))
        self._layout_changes = layout_changes()
        if not named:
            raise ArgumentError("There are no parameters. If this is a generator, it may be exhausted.")
        tensors = self.parameters or list(named.values())
        self.device = local_tensor(tensors[0]).device
        for member in self:
            if member.device != self.device:
                raise ArgumentError(
                    f"{member.name} is on {member.device} and {self[0].name} on {self.device}. "
                    "Build one GradBuffers for each device."
                )
        self._check_separate()
        sums = shared_sums_of(self.parameters, settings.reducing_team)
        self.by_shared_sum = {shared: [m for m in self if shared in m.shared_sums] for shared in sums}

    @property
    def parameters(self) -> list[Tensor]:
        if self._dropped:
            return [member.parameter for member in self]
        return [reference() for reference in self.references]  # type: ignore[misc]

    @property
    def root(self) -> nn.Module | None:
        """None for a list of parameters, and for a container that was made only for the call."""
        return self._root()

    def outermost(self) -> list[tuple[str, nn.Module]]:
        """The modules that hold all the others, with their prefixes."""
        return self.modules if self.root is None else self.modules[:1]

    @property
    def modules(self) -> list[tuple[str, nn.Module]]:
        pairs = zip(self._prefixes, self._modules.each(), strict=True)
        return [(prefix, module) for prefix, module in pairs if module is not None]

    @property
    def frozen(self) -> dict[str, Tensor]:
        return self._frozen_among(self._current_contents())

    def find(self, parameter: Tensor) -> Member:
        member = self.by_id.get(id(parameter))
        if member is None or member.reference() is not parameter:
            frozen = next((name for name, other in self.frozen.items() if other is parameter), None)
            if id(parameter) in self.sparse:
                raise ArgumentError(
                    f"The gradient of {frozen or 'this table'} stays sparse, outside the buffers. Use its "
                    "`.grad`, or build the table with sparse=False."
                )
            which = f"{frozen} is frozen, and" if frozen else "This parameter"
            raise ArgumentError(f"{which} has no gradient in these buffers. Pass one that they train.")
        return member

    def serve(self, parameter: Tensor) -> bool:
        return id(parameter) in self.by_id or id(parameter) in self.sparse

    def module_buffers(self) -> dict[str, Tensor]:
        return {
            prefix + name: buffer
            for prefix, module in self.modules
            for name, buffer in nn.Module.named_buffers(module, recurse=False)
        }

    def check_unchanged(self) -> None:
        weights = local_tensors(self.parameters)
        if not (self._is_unchanged(weights) and self._layout_changes == layout_changes()):
            for member in self:
                member.check_unchanged()
            self._check_separate()
            self._is_unchanged, self._layout_changes = Unchanged(weights), layout_changes()
        contents = self._current_contents()
        # An id says nothing once its parameter is gone.
        if list(map(id, contents)) != self._content_ids or len(self._dropped) != self._drops_followed:
            self._follow_changed_model()
            contents = self._current_contents()
        for name, parameter in self._frozen_among(contents).items():
            if self._needs_buffers(parameter) and store_of(parameter) is None:
                raise StateError(
                    f"{name} was frozen when the buffers were built, so nothing reduces its gradient. "
                    "Give it buffers of its own, or close() these and build new ones."
                )

    def _needs_buffers(self, parameter: Tensor) -> bool:
        return parameter.requires_grad and id(parameter) not in self.sparse

    def _check_separate(self) -> None:
        """Each of two parameters on one memory would get its own shard and master, and so lose an update."""
        weights = {member.name: member.parameter for member in self}
        for first, second in aliased_parameters(
            {**weights, **self.frozen} if self._moves_weights else weights
        ):
            if first in weights or second in weights:
                raise ArgumentError(
                    f"{first} and {second} are two parameters on one memory, as a tied weight is after "
                    "load_state_dict(assign=True). Tie them again by assigning one parameter to both "
                    "places, or give one a clone, before building the buffers."
                )

    def _note_model(self, modules: list[tuple[str, nn.Module]], frozen: Mapping[str, Tensor]) -> None:
        """Frozen parameters are known by their ids, since a weak reference would bar converting them."""
        self._prefixes, self._modules = [prefix for prefix, _ in modules], WeakList(m for _, m in modules)
        self._content_ids = list(map(id, self._current_contents()))
        inside = set(self._content_ids)
        self._frozen_names = {id(p): name for name, p in frozen.items() if id(p) in inside}
        self._frozen_outside = {name: p for name, p in frozen.items() if id(p) not in inside}

    def _frozen_among(self, contents: Iterable[Any]) -> dict[str, Tensor]:
        names = self._frozen_names
        inside = {names[id(each)]: each for each in contents if id(each) in names} if names else {}
        return inside | self._frozen_outside

    def _current_contents(self) -> list[object]:
        return list(direct_contents(self._modules.alive()))

    def _follow_changed_model(self) -> None:
        """Wrapping a module, as `torch.compile` does, is harmless. A trained parameter that is new is not."""
        tops = self.outermost()
        found = (pair for prefix, top in tops for pair in named_modules(top, prefix))
        modules = list({id(module): (prefix, module) for prefix, module in found}.values())
        named = {prefix + name: p for prefix, top in tops for name, p in named_parameters(top).items()}
        for name, parameter in named.items():
            if self._needs_buffers(parameter) and store_of(parameter) is None:
                raise StateError(
                    f"{name} was replaced or added after the buffers were built, so nothing reduces its "
                    "gradient. Finish changing the model first, or close() the buffers and build new ones."
                )
        frozen = {name: p for name, p in named.items() if store_of(p) is None}
        self._note_model(modules, frozen | self._frozen_outside)
        self._drops_followed = len(self._dropped)


def is_cut_along(layout: Layout, team: Team) -> bool:
    return not all(are_orthogonal([cut.team, team]) for cut in layout.cuts)


def shared_sums_of(parameters: Iterable[Tensor], reducing: Team) -> list[SharedSum]:
    """In an order that cannot deadlock.

    A parameter with several sums takes them in the same order on all ranks, or some would add a finished sum
    to an unfinished one.
    """
    layouts = {layout_of(parameter) for parameter in parameters if parameter.requires_grad}
    sums = {shared for layout in layouts for shared in _shared_sums(layout, reducing)}
    return sorted(sums, key=lambda shared: (shared.order, shared.team.ranks))


def copies_along(tensors: Mapping[str, Tensor], team: Team) -> dict[str, Tensor]:
    """The local values of those dense tensors that the team's ranks each hold a copy of."""
    return {
        name: local_tensor(tensor)
        for name, tensor in tensors.items()
        if tensor.layout is torch.strided and not is_cut_along(layout_of(tensor), team)
    }


def aliased_parameters(parameters: Mapping[str, Tensor]) -> list[tuple[str, str]]:
    """The names of pairs on one memory. Disjoint views of one storage are not among them."""
    plain = {}
    for name, parameter in parameters.items():
        local = local_tensor(parameter)
        if type(local) in (Tensor, nn.Parameter) and local.layout is torch.strided:
            plain[name] = local
    return [(first, second) for first, second, _ in sharing_memory(plain)]


def named_tensors(model: Model) -> dict[str, Tensor]:
    if isinstance(model, nn.Module):
        return dict(named_parameters(model))
    items: list[Any] = [model] if isinstance(model, Tensor) else list(model)
    names = {id(item[1]): item[0] for item in reversed(items) if isinstance(item, tuple)}
    tensors = distinct_tensors([item[1] if isinstance(item, tuple) else item for item in items])
    return {names.get(id(p), f"parameter {index}"): p for index, p in enumerate(tensors)}


def _shared_sums(layout: Layout, reducing: Team) -> tuple[SharedSum, ...]:
    """The sums that the reduction does not make. Ranks that are both partial and tied count once."""
    axes = [team for team in layout.partial_axes if not team <= reducing]
    teams = [layout.partial] if layout.partial and len(axes) == len(layout.partial_axes) else axes
    if layout.tied and not any(layout.tied <= team for team in (reducing, *teams)):
        teams.append(layout.tied)
    return tuple(SharedSum(order, team) for order, team in enumerate(teams))


def _dense_strides(shape: torch.Size, order: tuple[int, ...]) -> tuple[int, ...]:
    strides, stride = [0] * len(shape), 1
    for dim in reversed(order):
        strides[dim], stride = stride, stride * max(shape[dim], 1)
    return tuple(strides)
