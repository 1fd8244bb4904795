"""The mean over tokens, however unevenly they fall on microbatches and ranks."""

import torch
from torch import Tensor

from gradkit.core import ArgumentError
from gradkit.core.internal import Axes, MeshLike
from gradkit.step.gradients import Gradients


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

    def add(self, count: Tensor | float) -> None:
        """Counts the tokens of one microbatch: a number, or a one-element tensor that is not read."""
        if count.numel() != 1 if isinstance(count, Tensor) else not count >= 0:
            raise ArgumentError("TokenMean.add takes one count of 0 or more, such as mask.sum().")
        self._counts.append(count.detach().reshape(()).clone() if isinstance(count, Tensor) else count)

    def prepare(self, grads: Gradients) -> None:
        self._local = torch.zeros((), dtype=torch.float64, device=grads.device)
        for count in self._counts:
            self._local += count
        grads.expect_sum(self._local)

    def __call__(self, grads: Gradients) -> None:
        ranks = grads.ranks(self._over)
        averaged = grads.averaged if self._averaged is None else self._averaged
        if averaged is None and ranks > 1:
            raise ArgumentError(
                "TokenMean cannot tell whether the gradients were averaged over the ranks or summed. "
                "Pass averaged=True for DDP and FSDP."
            )
        if not self._counts and grads.pipeline_stages > 1:
            raise ArgumentError(
                "Every pipeline stage must add its token counts, or the stages would scale differently."
            )
        tokens = grads.sum(self._local, over=self._over)
        grads.skip_if(tokens == 0)
        grads.scale((ranks if averaged else 1) / tokens.masked_fill(tokens == 0, 1))
        grads.report("tokens", tokens)

    def after_step(self, skipped: Tensor) -> None:
        self.discard()

    def discard(self) -> None:
        self._counts.clear()
