"""The share of one parameter that this rank updates."""

from typing import Any

import torch
from torch import Tensor

from gradkit import kernels
from gradkit.core.internal import (
    is_dtensor,
    layout_of,
    local_tensor,
    memory_order,
    store_of,
    view_in_order,
    wrapped_like,
)
from gradkit.grad_buffers.internal import Store
from gradkit.kernels.internal import slices

State = dict[str, Any]

MASTER = "master"

_NARROW = frozenset({torch.bfloat16, torch.float16, torch.complex32})


class Part:
    """All of the local weight, or under ZeRO a flat run of it, which may be empty.

    Optimizer state is shaped like the part. For all of a DTensor it is a DTensor too, so that torch's own
    checkpoint tools see how it is sharded.
    """

    def __init__(self, parameter: Tensor, name: str) -> None:
        store = store_of(parameter)
        self.parameter, self.store = parameter, store if isinstance(store, Store) else None
        self.slot = self.store.slot(parameter) if self.store else None
        self.name = self.slot.member.name if self.slot and self.store and self.store.members.modules else name
        self.start = self.slot.part.start if self.slot else None  # None: the part is the whole local weight
        self.sharded = bool(self.store and self.store.settings.sharded)
        self.extent = self._extent()
        self._wide_gradient: Tensor | None = None

    @property
    def weight(self) -> Tensor:
        """The model's own memory."""
        if self.store and self.slot:
            return self.store.weights.part(self.slot.bucket, self.slot.position)
        return local_tensor(self.parameter)

    @property
    def state_dtype(self) -> torch.dtype:
        return torch.promote_types(self.parameter.dtype, torch.float32)

    @property
    def needs_master(self) -> bool:
        return self.parameter.dtype in _NARROW

    @property
    def cuts_matrices(self) -> bool:
        """Whether an optimizer would see, on some rank, less than the logical tensor."""
        by_elements = self.sharded and self.slot is not None and not self.slot.member.whole
        return by_elements or (bool(layout_of(self.parameter).cuts) and not is_dtensor(self.parameter))

    @property
    def is_elsewhere(self) -> bool:
        """Whether other ranks update all of it."""
        return self.extent is not None and self.start is not None and self.extent[1] == 0

    @property
    def slice_coordinates(self) -> list[int]:
        """Which slice of a tensor-parallel or FSDP weight the local one is: rank and size along each cut."""
        return [
            number for cut in layout_of(self.parameter).cuts for number in (cut.team.index, cut.team.size)
        ]

    def _extent(self) -> list[int] | None:
        """Under ZeRO: the first element, how many, and the memory order that they count in."""
        if not (self.sharded and self.slot and self.slot.part.local is not None):
            return None
        return [self.start or 0, self.slot.part.local.numel(), *self.slot.member.order]

    def as_state(self, local: Tensor) -> Tensor:
        return wrapped_like(self.parameter, local) if self.start is None else local

    def new_state(self) -> Tensor:
        return self.as_state(torch.zeros_like(self.weight, dtype=self.state_dtype))

    def cut_from(self, whole: Tensor) -> Tensor:
        """This part's elements of a tensor that is shaped like the local weight."""
        if self.start is None:
            return whole
        in_order = whole.permute(memory_order(local_tensor(self.parameter))).reshape(-1)
        return in_order[self.start : self.start + self.weight.numel()]

    def whole_from(self, flat: Tensor) -> Tensor:
        """The inverse of `cut_from`, for the elements of all ranks in a row."""
        local = local_tensor(self.parameter)
        return view_in_order(flat, local.shape, memory_order(local))

    def master_in(self, state: State) -> Tensor:
        """The fp32 copy of a 16-bit weight, made on first use."""
        if MASTER not in state:
            state[MASTER] = self.as_state(self.weight.detach().to(self.state_dtype))
        return local_tensor(state[MASTER])

    def precise_weight(self, state: State) -> Tensor:
        """What the next update starts from: the master, with any element set from outside taken over."""
        if not self.needs_master:
            return self.weight.detach()
        master = self.master_in(state)
        for kept, current in zip(slices(master), slices(self.weight.detach()), strict=True):
            kept.copy_(torch.where(kept.to(current.dtype) == current, kept, current))
        return master

    def widened(self, gradient: Tensor, factor: float | Tensor = 1.0) -> Tensor:
        """`gradient * factor` in the state's dtype and the weight's strides, in memory that is kept."""
        weight, wide = self.weight, self._wide_gradient
        if wide is None or (wide.shape, wide.dtype, wide.device) != (
            weight.shape,
            self.state_dtype,
            weight.device,
        ):
            wide = self._wide_gradient = torch.empty_like(weight, dtype=self.state_dtype)
        kernels.cast_scale_accumulate_(real_view(wide), real_view(gradient), factor, overwrite=True)
        return wide


def real_view(tensor: Tensor) -> Tensor:
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor
