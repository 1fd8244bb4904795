"""All that an optimizer sees of the buffers."""

from collections.abc import Collection, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Protocol, cast

import torch
from torch import Tensor, nn

from gradkit.core.internal import Gradient, GradientStore, Team, Values, store_of
from gradkit.grad_buffers.grad.factors import Factor
from gradkit.grad_buffers.layout.plan import Spread
from gradkit.grad_buffers.weights.module_buffers import ModuleBuffers
from gradkit.grad_buffers.weights.sharded import ShardedWeights


class Place(NamedTuple):
    """Where this rank's shard of one parameter lies."""

    name: str | None  # in the module, if the buffers were given one
    gradient: Gradient  # the view that holds the result
    numel: int
    bucket: int
    order: tuple[int, ...]  # of its dimensions in memory
    team: Team | None  # the ranks that share it out, if there are several
    whole: bool  # whether one of them has all of it
    number: int  # among the parameters of the buffers
    spread: Spread  # over `team`


class AroundReduction(NamedTuple):
    """For an L2 norm: what this rank put into the reduction, and its shards of what came out."""

    before: list[Values]
    after: list[Values]
    contributions: int  # how many all ranks made to one gradient
    factor: Factor  # by which the script has since unscaled the gradients


class Buffers(GradientStore, Protocol):
    device: torch.device
    weights: ShardedWeights
    module_buffers: ModuleBuffers
    reducing_team: Team
    averages: bool  # over that team, rather than summing
    has_residuals: bool
    names_axes: bool  # False if they were told to reduce over none

    @property
    def owner(self) -> Any:
        """The GradBuffers."""

    @property
    def closed(self) -> bool: ...

    @property
    def used(self) -> Sequence[bool]:
        """For each parameter, whether it has a gradient."""

    def place_of(self, parameter: Tensor) -> Place: ...

    def was_clipped(self, numbers: Collection[int]) -> bool:
        """By the script, through `.grad`."""

    def was_clamped(self, numbers: Collection[int]) -> bool: ...

    def modules(self) -> list[nn.Module]:
        """The outermost ones that they were given."""

    def meet_to_save(self) -> None:
        """Before the ranks join their shards. If only some come, all raise as soon as the others step."""

    def main_grad_writes(self) -> list[int]:
        """They change whenever a `main_grad` is written."""

    def bind(self) -> None:
        """To a composed optimizer."""

    def begin_step(self, optimizer: object, numbers: Collection[int]) -> None:
        """Completes the reduction. What this optimizer's last step has spent is no gradient."""

    def lend_to_step(self, numbers: Collection[int], takes_factor: bool) -> Factor:
        """Until `end_step`, writes to `.grad` reach the memory at once.

        With `takes_factor`, it may return one by which the script has scaled these, for the step to apply.
        """

    def was_reassigned(self) -> bool: ...

    def end_step(self, optimizer: object, numbers: Collection[int], factor: Factor) -> None:
        """`.grad` goes on showing these gradients, times `factor`, until the next backward."""

    def zero_grad(self, numbers: Collection[int], set_to_none: bool) -> None:
        """It involves no other rank."""

    def has_pending(self, numbers: Collection[int]) -> bool:
        """Whether any of these has a gradient that no step has applied."""

    def zero(self) -> None: ...

    def no_sync(self) -> AbstractContextManager[None]: ...

    def measure_contributions(self) -> None:
        """From now on. Tied and partial gradients are left out, since no rank has all of its own."""

    def around_reduction(self) -> AroundReduction: ...

    def forget_squares(self) -> None:
        """Drops the sums of squares that the reduction left, since the gradients may have been written."""

    def clear_residuals_if(self, condition: Tensor | bool) -> None: ...

    def scale_residuals(self, factor: Tensor) -> None:
        """Multiplies what error feedback still owes by a 0-d tensor, which the host does not read."""


def buffers_of(parameter: Tensor) -> Buffers | None:
    return cast("Buffers | None", store_of(parameter))
