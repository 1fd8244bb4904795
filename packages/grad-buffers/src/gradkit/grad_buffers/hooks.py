"""Taking each gradient from autograd, and living beside DistributedDataParallel."""

import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from gradkit.core import StateError
from gradkit.core.internal import store_of
from gradkit.grad_buffers.members import Member
from gradkit.grad_buffers.torch_private import parameters_of_tolerant_ddp, untraced


class ParameterHooks:
    """Drains `.grad` into `receive` as soon as autograd has set it."""

    def __init__(self, members: Sequence[Member], receive: Callable[[Tensor, Tensor], None]) -> None:
        self._members, self._receive = members, receive
        self._handles = [
            member.parameter.register_post_accumulate_grad_hook(_on_gradient) for member in members
        ]
        self._under_ddp = self._looked_for_ddp = False
        self._left_for_ddp: set[int] = set()
        self._emptied: list[Tensor] = []

    def serve_ddp(self) -> None:
        """DDP refuses a used parameter with no `.grad`, so that stays in place until the pass is over."""
        if not self._under_ddp:
            self._under_ddp = True
            self._handles += [
                member.parameter.register_hook(
                    functools.partial(_before_gradient, weakref.ref(member.parameter))
                )
                for member in self._members
            ]

    @torch.no_grad()
    def take(self, parameter: Tensor) -> None:
        gradient = parameter.grad
        if gradient is None:
            return
        if self._under_ddp:
            self._left_for_ddp.add(id(parameter))
        else:
            parameter.grad = None
            self._emptied.append(parameter)
        self._receive(parameter, gradient)

    def clear_if_taken(self, parameter: Tensor) -> None:
        if id(parameter) in self._left_for_ddp:
            self._left_for_ddp.remove(id(parameter))
            parameter.grad = None

    def after_backward(self) -> None:
        """Runs after DDP, if there is one, has written its buckets to `.grad`."""
        if self._under_ddp:
            self._left_for_ddp.update(id(member.parameter) for member in self._members)
            self.drain()
            return
        emptied, self._emptied = self._emptied, []
        # DDP gives a drained parameter a new `.grad`, unless it takes it for an unused one.
        suspects = [parameter for parameter in emptied if parameter.grad is not None]
        if not suspects and not self._looked_for_ddp:
            wrapped = set(map(id, parameters_of_tolerant_ddp()))
            suspects = [parameter for parameter in emptied if id(parameter) in wrapped]
            self._looked_for_ddp = not suspects
        if suspects:
            name = next(member.name for member in self._members if member.parameter is suspects[0])
            raise StateError(
                f"Something besides the buffers handles the `.grad` of {name}. Under "
                "DistributedDataParallel, call ddp.register_comm_hook(Fp32AccumState(buffers), "
                "fp32_accum_hook) from gradkit.comm_hooks, or drop DDP: the buffers reduce on their own."
            )

    def drain(self) -> list[tuple[Tensor, Tensor]]:
        """Empties every `.grad`, and returns those that no hook has seen, such as ones set by hand."""
        unseen = []
        for member in self._members:
            parameter = member.parameter
            if parameter.grad is not None:
                if id(parameter) not in self._left_for_ddp:
                    unseen.append((parameter, parameter.grad))
                parameter.grad = None
        self._left_for_ddp.clear()
        self._emptied.clear()
        return unseen

    def remove(self) -> None:
        for handle in self._handles:
            handle.remove()


# These hooks find their owner through the parameter. One that held it would form a cycle through autograd's
# C++ side, which the garbage collector cannot break.


@untraced
def _on_gradient(parameter: Tensor) -> None:
    store: Any = store_of(parameter)
    if store is not None:
        store.hooks.take(parameter)


@untraced
def _before_gradient(reference: "weakref.ref[Tensor]", _: Tensor) -> None:
    parameter = reference()
    store: Any = None if parameter is None else store_of(parameter)
    if store is not None:
        store.hooks.clear_if_taken(parameter)
