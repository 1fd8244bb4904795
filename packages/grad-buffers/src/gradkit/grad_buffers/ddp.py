"""Living under DistributedDataParallel, or noticing one that nobody told the buffers about."""

import functools
import weakref
from collections.abc import Sequence

from torch import Tensor
from torch.utils.hooks import RemovableHandle

from gradkit.core import StateError
from gradkit.grad_buffers.members import Member
from gradkit.grad_buffers.torch_private import parameters_of_tolerant_ddp, untraced


class Ddp:
    """DDP refuses a used parameter with no `.grad`, so under it that stays until the pass is over."""

    def __init__(self, members: Sequence[Member]) -> None:
        self._members = members
        self.is_served = self._looked_for = False
        self.taken: set[int] = set()  # ids of the parameters whose `.grad` the buffers have seen in this pass

    def serve(self) -> list[RemovableHandle]:
        parameters = [] if self.is_served else [member.parameter for member in self._members]
        self.is_served = True
        return [
            p.register_hook(functools.partial(_clear_if_taken, weakref.ref(p), self.taken))
            for p in parameters
        ]

    def after_backward(self) -> None:
        """Runs after DDP, if there is one, has written its buckets to `.grad`."""
        if self.is_served:
            for member in self._members:
                member.parameter.grad = None
            self.taken.clear()
            return
        emptied = [member for member in self._members if id(member.parameter) in self.taken]
        self.taken.clear()
        # DDP gives a drained parameter a new `.grad`, unless it takes it for an unused one.
        suspects = [member for member in emptied if member.parameter.grad is not None]
        if not suspects and not self._looked_for:
            wrapped = set(map(id, parameters_of_tolerant_ddp()))
            suspects = [member for member in emptied if id(member.parameter) in wrapped]
            self._looked_for = not suspects
        if suspects:
            raise StateError(
                f"Something besides the buffers handles the `.grad` of {suspects[0].name}. Under "
                "DistributedDataParallel, call ddp.register_comm_hook(Fp32AccumState(buffers), "
                "fp32_accum_hook) from gradkit.comm_hooks, or drop DDP: the buffers reduce on their own."
            )


@untraced
def _clear_if_taken(reference: "weakref.ref[Tensor]", taken: set[int], _: Tensor) -> None:
    """A second gradient in one pass must not be added to the first, which the buffers already have."""
    parameter = reference()
    if parameter is not None and id(parameter) in taken:
        taken.remove(id(parameter))
        parameter.grad = None
