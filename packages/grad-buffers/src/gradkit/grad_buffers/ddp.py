"""Living under DistributedDataParallel, or noticing one that nobody told the buffers about."""

import functools
import weakref
from collections.abc import Callable, Sequence

from torch import Tensor
from torch.utils.hooks import RemovableHandle

from gradkit.core import StateError
from gradkit.grad_buffers.members import Member, having_grads
from gradkit.grad_buffers.torch_private import parameters_of_tolerant_ddp
from gradkit.kernels.internal import untraced


class Ddp:
    """DDP refuses a used parameter with no `.grad`, so under it that stays until the pass is over."""

    def __init__(self, members: Sequence[Member]) -> None:
        self._members, self._parameters = members, [member.parameter for member in members]
        self.is_served = self._looked_for = False
        self.taken: set[int] = set()  # ids of the parameters whose `.grad` the buffers have seen in this pass

    def serve(self) -> list[RemovableHandle]:
        parameters = [] if self.is_served else self._parameters
        self.is_served = True
        return [
            p.register_hook(functools.partial(_clear_if_taken, weakref.ref(p), self.taken))
            for p in parameters
        ]

    def after_backward(self, had_gradient: Callable[[Tensor], bool]) -> None:
        """Runs after DDP, if there is one, has written its buckets to `.grad`."""
        if self.is_served:
            for parameter in self._parameters:
                parameter.grad = None
            self.taken.clear()
            return
        # DDP gives a drained parameter a new `.grad`, unless it takes it for an unused one.
        suspects = list(filter(had_gradient, having_grads(self._parameters)))
        if not suspects and not self._looked_for:
            wrapped = set(map(id, parameters_of_tolerant_ddp()))
            suspects = [p for p in self._parameters if id(p) in wrapped and had_gradient(p)]
            self._looked_for = not suspects
        if suspects:
            name = next(member.name for member in self._members if member.parameter is suspects[0])
            raise StateError(
                f"Something besides the buffers handles the `.grad` of {name}. Under "
                "DistributedDataParallel, give compose() the wrapped model, or without compose() call "
                "ddp.register_comm_hook(Fp32AccumState(buffers), fp32_accum_hook) from gradkit.comm_hooks. "
                "Or drop DDP: the buffers reduce on their own."
            )


@untraced
def _clear_if_taken(reference: "weakref.ref[Tensor]", taken: set[int], _: Tensor) -> None:
    """A second gradient in one pass must not be added to the first, which the buffers already have."""
    parameter = reference()
    if parameter is not None and id(parameter) in taken:
        taken.remove(id(parameter))
        parameter.grad = None
