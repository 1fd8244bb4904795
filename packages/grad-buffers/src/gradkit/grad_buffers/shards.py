"""All that an optimizer sees of the buffers."""

import weakref
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import NamedTuple, Protocol, cast

import torch
from torch import Tensor

from gradkit.core.internal import Gradient, GradientStore, Team, Values, store_of
from gradkit.grad_buffers.weights import ShardedWeights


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


class AroundReduction(NamedTuple):
    """For an L2 norm: what this rank put into the reduction, and its shards of what came out."""

    before: list[Values]
    after: list[Values]
    contributions: int  # how many all ranks made to one gradient


class Buffers(GradientStore, Protocol):
    device: torch.device
    weights: ShardedWeights
    optimizers: "weakref.WeakSet[torch.optim.Optimizer]"  # that consume the gradients
    reducing_team: Team
    averages: bool  # over that team, rather than summing
    names_axes: bool  # False if they were told to reduce over none

    @property
    def closed(self) -> bool: ...

    @property
    def used(self) -> Sequence[bool]:
        """For each parameter, whether it has a gradient."""

    def place_of(self, parameter: Tensor) -> Place: ...

    def begin_step(self) -> None:
        """Refuses, on all ranks, a step that would miss what was assigned since the buffers were finished."""

    def no_sync(self) -> AbstractContextManager[None]: ...

    def measure_contributions(self) -> None:
        """From now on. Tied and partial gradients are left out, since no rank has all of its own."""

    def around_reduction(self) -> AroundReduction: ...

    def forget_squares(self) -> None:
        """Drops the sums of squares that the reduction left, since the gradients may have been written."""

    def clear_residuals_if(self, condition: Tensor | bool) -> None: ...

    def consume(self) -> None:
        """Ends a step whose gradients were applied. Unlike `zero`, it keeps the residuals for the next."""

    def zero(self, keeps_zeros: bool = False) -> bool:
        """Returns whether there was a gradient to discard, here or on a rank that this one heard from.

        With `keeps_zeros`, a parameter that has had a gradient has one of zeros until it gets another.
        """


def buffers_of(parameter: Tensor) -> Buffers | None:
    return cast("Buffers | None", store_of(parameter))
