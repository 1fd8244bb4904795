"""The mean over tokens, however unevenly they fall on microbatches and ranks."""

from collections import deque

import torch
from torch import Tensor

from gradkit.core import ArgumentError
from gradkit.core.internal import Axes, MeshLike
from gradkit.kernels.internal import is_capturing, refuse_capture, untraced
from gradkit.step.engine.gradients import Gradients
from gradkit.step.engine.sequence import asks_before_writing

_RESETS = 8  # how many of the last calls of zero_grad() in a step are told apart


@asks_before_writing
class TokenMean:
    """Divides all ranks' gradient sum by all ranks' tokens. Zero tokens skips the step. Reports "tokens".

    Backpropagate losses *summed* over tokens, and `add` each microbatch's count. Ranks that see the same
    data, as along a tensor or pipeline axis, each add the same counts.

    Args:
        over: The data-parallel ranks, as axes or a group. Buffers say; without, several ranks need it.
        averaged: Whether the reduction averaged over them, as DDP and FSDP do. Likewise.
    """

    unscales = True

    def __init__(self, *, over: Axes | MeshLike | None = None, averaged: bool | None = None) -> None:
        self._over, self._averaged = over, averaged
        self._counts: list[Tensor | float] = []
        # For each zero_grad() since the last step, the latest first: the counts before it, or None if it
        # dropped gradients here. A rank that had none learns only in the step whether another had.
        self._resets: deque[list[Tensor | float] | None] = deque(maxlen=_RESETS)
        self._would_freeze = False  # whether a CUDA graph of the step would miss a count's later values

    @untraced
    def add(self, count: Tensor | float) -> None:
        """Counts the tokens of one microbatch: a number, or a one-element tensor that is not read."""
        if count.numel() != 1 if isinstance(count, Tensor) else not count >= 0:
            raise ArgumentError("TokenMean.add takes one count of 0 or more, such as mask.sum().")
        self._would_freeze |= not is_capturing() or (isinstance(count, Tensor) and count.is_cpu)
        self._counts.append(count.detach().reshape(()).clone() if isinstance(count, Tensor) else count)

    def prepare(self, grads: Gradients) -> None:
        if self._would_freeze:
            refuse_capture(
                "A replay would keep the token counts of now. Call TokenMean.add inside the graph, with a "
                "tensor on the GPU."
            )
        self._local = torch.zeros((2, 1 + _RESETS), dtype=torch.float64, device=grads.device)
        for age, counts in enumerate([self._counts, *self._resets]):
            for count in counts or ():
                if isinstance(count, Tensor) and not count.is_cpu:
                    count = count.to(grads.device)  # which is the CPU if the weights are offloaded
                self._local[0, age].add_(count)
            if counts is None:
                self._local[1, age:].fill_(1)
        grads.expect_sum(self._local)

    def __call__(self, grads: Gradients) -> None:
        ranks = grads.ranks(self._over)
        averaged = grads.averaged if self._averaged is None else self._averaged
        if averaged is None and ranks > 1:
            raise ArgumentError(
                "TokenMean cannot tell whether the gradients were averaged over the ranks or summed. "
                "Pass averaged=True for DDP and FSDP."
            )
        if not (self._counts or any(self._resets)) and grads.pipeline_stages > 1:
            raise ArgumentError(
                "Every pipeline stage must add its token counts, or the stages would scale differently."
            )
        counts, dropped = grads.sum(self._local, over=self._over)
        tokens = counts.masked_fill(dropped > 0, 0).sum()
        grads.skip_if(tokens == 0)
        grads.scale((ranks if averaged else 1) / tokens.masked_fill(tokens == 0, 1))
        grads.report("tokens", tokens)

    def after_step(self, skipped: Tensor) -> None:
        self._counts.clear()
        self._resets.clear()
        self._would_freeze = False

    def discard(self) -> None:
        self._counts.clear()
        self._resets.clear()
        self._would_freeze = False
        self._resets.appendleft(None)

    def nothing_to_discard(self) -> None:
        """Keeps the counts so far, unless the step finds that another rank dropped gradients."""
        if len(self._resets) == _RESETS and (oldest := self._resets.pop()) and self._resets[-1] is not None:
            self._resets[-1] += oldest
        self._resets.appendleft(self._counts)
        self._counts = []
