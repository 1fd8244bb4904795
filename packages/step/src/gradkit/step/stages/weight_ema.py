"""An exponential moving average of the weights."""

from contextlib import AbstractContextManager
from types import MappingProxyType

from torch import nn

from gradkit.core import ArgumentError, StateError
from gradkit.step.engine.sequence import asks_before_writing
from gradkit.step.engine.views import ShardView
from gradkit.step.engine.weights import Weights


@asks_before_writing
class WeightEMA:
    """After each step that is not skipped, `average += (1 - decay) * (weight - average)`.

    The average starts at the first weights and follows the masters, in fp32 or wider. It is part of the
    optimizer's state, and is sharded and saved with it. Module buffers are not averaged.

    Attributes:
        decay: It may be changed between steps, and is not saved.

    >>> import torch
    >>> from gradkit.step import ComposedOptimizer
    >>> weight, ema = torch.zeros(1, requires_grad=True), WeightEMA(0.75)
    >>> optimizer = ComposedOptimizer([weight], torch.optim.SGD, stages=[ema], lr=1.0)
    >>> weight.grad = torch.tensor([-4.0])
    >>> optimizer.step()
    >>> with ema.applied():
    ...     weight.item()
    1.0
    >>> weight.item()
    4.0
    """

    element_state = MappingProxyType({"average": None})
    starts_as_weight = ("average",)
    sees_unused = True  # an average goes on towards a weight that stands still
    elementwise = True

    def __init__(self, decay: float) -> None:
        if not (isinstance(decay, int | float) and 0 <= decay <= 1):
            raise ArgumentError(f"decay must be a number from 0 to 1, not {decay!r}.")
        self.decay = decay
        self._weights: Weights | None = None

    def bind_weights(self, weights: Weights) -> None:
        """The optimizer calls this once, and so lets `applied` reach its weights."""
        self._weights = weights

    def after_update(self, shards: list[ShardView]) -> None:
        """Moves each average towards the new weight."""
        for shard in shards:
            shard.state["average"].lerp_(shard.new_weight, 1 - self.decay)

    def applied(self, model: nn.Module | None = None) -> AbstractContextManager[None]:
        """Inside, the model has the average as its weights. Afterwards it has every bit back.

        All ranks must enter it, between steps. Module buffers and extra state come back too: those of
        `model`, and of the one that the optimizer was given or has seen run.
        """
        if self._weights is None:
            raise StateError("This WeightEMA has no weights. Put it in the stages of a ComposedOptimizer.")
        return self._weights.replaced_by("average", model)
