"""The share of one parameter that this rank updates, and the master that holds its precise value."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from gradkit import kernels
from gradkit.core.internal import (
    CPU,
    is_dtensor,
    layout_of,
    local_tensor,
    memory_order,
    streams_of,
    view_in_order,
    wrapped_like,
)
from gradkit.grad_buffers.internal import Buffers, Place, buffers_of
from gradkit.kernels.internal import (
    block_count,
    check_device,
    formats,
    holds_own_elements,
    join_master_,
    refuse_capture,
    split_master_,
)
from gradkit.step.shards.description import MASTER, MASTERS, NARROW, OFFLOAD_STATE, Entry, Extent, State, wide
from gradkit.step.shards.host_tensor import HostTensor, fetched, store

_AFTER_THE_UPDATE = 1 << 31  # so that a stage's writes do not round with the bits of the next update
_FEW_ELEMENTS = 1 << 14  # for which four of torch's operations take less time than a kernel's checks


class Shard:
    """All of the local weight, or a flat run of it where ZeRO cuts it. The run may be empty.

    State for each element is shaped like the shard. For all of a DTensor it is a DTensor too, so that torch's
    own checkpoint tools see how it is sharded.
    """

    def __init__(
        self,
        parameter: Tensor,
        name: str,
        has_master: bool = True,
        was_at: Place | None = None,
        finds_buffers: bool = True,
        offloads: bool = False,
    ) -> None:
        """With `was_at`, it is the shard that closed buffers gave this rank, and only to be saved."""
        self.parameter = parameter
        self.buffers = buffers_of(parameter) if finds_buffers and not was_at else None
        self.place = place = self.buffers.place_of(parameter) if self.buffers else was_at
        self._has_master, self.offloads = has_master, offloads
        self.name = (place and place.name) or name
        self.start = place.gradient.start if place else None  # None: the shard is the whole local weight
        self.team = place.team if place else None  # the ranks among which ZeRO shares it out
        # Under ZeRO: the first element, how many, and the memory order that they count in.
        self.extent = [self.start or 0, place.numel, *place.order] if place and place.team else None
        self.is_elsewhere = place is not None and self.start is not None and not place.numel
        self.random_offset = 0  # where its random bits start, once a plan has assigned that
        self._wide_gradient: Tensor | None = None

    @property
    def source(self) -> Tensor:
        """What holds the shard's weights for as long as its buffers last: the parameter, or a view of it."""
        if self.buffers and self.team:
            return self.buffers.weights.shard(self.parameter)
        return self.parameter if self.start is None else self.cut_from(local_tensor(self.parameter).detach())

    @property
    def weight(self) -> Tensor:
        """The model's own memory."""
        return local_tensor(self.source)

    @property
    def is_offloaded(self) -> bool:
        """Whether its state is away from its weight. Its group's option changes nothing on a CPU."""
        return self.offloads and streams_of(local_tensor(self.parameter).device) is not None

    @property
    def state_device(self) -> torch.device:
        """Where it keeps entries with values for elements or blocks."""
        return CPU if self.is_offloaded else self.weight.device

    @property
    def needs_master(self) -> bool:
        return self._has_master and self.parameter.dtype in NARROW

    @property
    def stays_narrow(self) -> bool:
        """Whether the rule updates a 16-bit weight itself, from a 16-bit gradient."""
        return not self._has_master and self.parameter.dtype in NARROW

    @property
    def is_cut_by_buffers(self) -> bool:
        """Whether it may be so on any rank. That way all ranks give one answer."""
        return self.place is not None and self.team is not None and not self.place.whole

    @property
    def slice_coordinates(self) -> list[int]:
        """Which slice of a tensor-parallel or FSDP weight the local one is: rank and size along each cut."""
        return [
            number for cut in layout_of(self.parameter).cuts for number in (cut.team.index, cut.team.size)
        ]

    def as_state(self, local: Tensor) -> Tensor:
        return wrapped_like(self.parameter, local) if self.start is None else local

    def shaped_alike(self, state: State) -> set[str]:
        """The names of the entries that are shaped and placed as the shard is."""
        like = self.parameter if self.start is None else self.weight
        return {name for name, value in state.items() if is_plain(value) and _form(value) == _form(like)}

    def entry_in(self, state: State, name: str, entry: Entry) -> Tensor:
        """The local values of a described entry, which is made if it is missing."""
        if name not in state:
            weight = self.weight.detach()
            refuse_capture("Each replay would reset the new state. Run one step first.")
            dtype, device = entry.dtype or wide(weight.dtype), self.state_device
            if entry.extent is Extent.ELEMENT:
                state[name] = self.as_state(
                    weight.to(device, dtype, copy=True)
                    if entry.starts_as_weight
                    else torch.zeros_like(weight, dtype=dtype, device=device)
                )
            elif entry.extent is Extent.BLOCK:
                state[name] = weight.new_zeros(block_count(weight.numel()), dtype=dtype, device=device)
            else:
                state[name] = torch.zeros((), dtype=dtype, device=weight.device if entry.on_device else "cpu")
        return local_tensor(state[name])

    def cut_from(self, whole: Tensor) -> Tensor:
        """This shard's elements of a tensor that is shaped like the local weight."""
        if self.start is None or self.place is None:
            return whole
        in_order = whole.permute(memory_order(local_tensor(self.parameter))).reshape(-1)
        return in_order[self.start : self.start + self.place.numel]

    def whole_from(self, flat: Tensor) -> Tensor:
        """The inverse of `cut_from`, for the elements of all ranks in a row."""
        local = local_tensor(self.parameter)
        return view_in_order(flat, local.shape, memory_order(local))

    def widened(self, gradient: Tensor, factor: float | Tensor = 1.0) -> Tensor:
        """`gradient * factor` in fp32 or wider and with the weight's strides, in memory that is kept."""
        weight, kept = self.weight, self._wide_gradient
        wanted = (weight.shape, weight.stride(), wide(weight.dtype), weight.device)
        if kept is None or (kept.shape, kept.stride(), kept.dtype, kept.device) != wanted:
            kept = self._wide_gradient = torch.empty_like(weight, dtype=wide(weight.dtype))
        kernels.cast_scale_accumulate_(real_view(kept), real_view(gradient), factor, overwrite=True)
        return kept


class Piece(Shard):
    """A flat run of a shard's memory, from its element `first`, while its state is on the device."""

    def __init__(self, whole: Shard, weight: Tensor, first: int) -> None:
        vars(self).update(vars(whole))
        self._weight, self.start = weight, (whole.start or 0) + first
        self.random_offset = (whole.random_offset + first) % 2**32

    @property
    def source(self) -> Tensor:
        return self._weight


def check_devices(group: dict[str, Any]) -> None:
    for device in {local_tensor(parameter).device for parameter in group["params"]}:
        check_device(device)


def shards_of(
    group: dict[str, Any],
    number: int,
    has_masters: bool = True,
    known: Mapping[int, str] | None = None,
    finds_buffers: bool = True,
) -> list[Shard]:
    check_devices(group)
    names = group.get("param_names") or [
        (known or {}).get(id(parameter)) or f"parameter {index} of group {number}"
        for index, parameter in enumerate(group["params"])
    ]
    offloads = bool(group.get(OFFLOAD_STATE))
    return [
        Shard(parameter, names[at], has_masters, finds_buffers=finds_buffers, offloads=offloads)
        for at, parameter in enumerate(group["params"])
    ]


def buffers_among(shards: Iterable[Shard]) -> list[Buffers]:
    return list(dict.fromkeys(shard.buffers for shard in shards if shard.buffers is not None))


def round_to_weights(masters: dict[Shard, Tensor]) -> None:
    """Writes each 16-bit weight from its master, or from a wide copy of it."""
    narrow = [shard for shard, master in masters.items() if master.dtype != shard.parameter.dtype]
    weights = [real_view(shard.weight) for shard in narrow]
    kernels.cast_scale_accumulate_(weights, [real_view(masters[shard]) for shard in narrow], overwrite=True)


def is_plain(value: object) -> bool:
    """Whether it is a dense tensor, or a DTensor of one, whose memory holds its values."""
    if not isinstance(value, Tensor):
        return False
    local = local_tensor(value)
    has_values = holds_own_elements(type(local)) or type(local) is HostTensor
    return has_values and local.layout is torch.strided and not local.is_quantized


def real_view(tensor: Tensor) -> Tensor:
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


def _form(tensor: Tensor) -> object:
    return tensor.shape, tensor.placements if is_dtensor(tensor) else None


def precise_weight(shard: Shard, state: State) -> Tensor:
    """What the next update starts from. It is the memory of a whole master on the device, or else a copy."""
    weight = shard.weight.detach()
    if not shard.needs_master:
        return weight
    if (master := _master_in(state)) is None:
        return weight.to(wide(weight.dtype))
    if shard.offloads:
        master = fetched(master, weight.device)
    if MASTER in state and (weight.numel() < _FEW_ELEMENTS or weight.is_complex()):
        return master.copy_(formats.load_master(weight, master))
    value = master if MASTER in state else torch.empty_like(weight, dtype=torch.float32)
    join_master_(value, weight, master)
    return value


def write_back(values: Mapping[Shard, Tensor], state: Mapping[Any, State]) -> None:
    """Stores what `precise_weight` gave, after it was changed."""
    whole = {}
    for shard, value in values.items():
        own = state[shard.parameter]
        if MASTER in own or not shard.needs_master or value.is_complex():
            whole[shard] = value
            if shard.offloads and shard.needs_master and MASTER in own:
                store(local_tensor(own[MASTER]), value)
        else:
            _split(shard, value, own)
    round_to_weights(whole)


def _split(shard: Shard, value: Tensor, state: State) -> None:
    step = local_tensor(state["step"]).to(value) if "step" in state else value.new_zeros(())
    remainder = stored = _master_in(state)
    if stored is not None and (type(stored) is HostTensor or stored.device != value.device):
        remainder = torch.empty_like(value, dtype=stored.dtype)
    split_master_(value, shard.weight.detach(), remainder, step, shard.random_offset + _AFTER_THE_UPDATE)
    if stored is not None and remainder is not None:
        store(stored, remainder)


def _master_in(state: State) -> Tensor | None:
    return next((local_tensor(state[name]) for name in MASTERS.values() if name in state), None)
