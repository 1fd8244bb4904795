"""Batches of tokens."""

import random

import torch
from torch import Tensor

from gradkit.tools.errors import CommandError

HELD_OUT_SHARE = 10  # one token in this many
HELD_OUT_ROWS = 96


def check_length(tokens: int, context: int) -> None:
    if tokens < (needed := HELD_OUT_SHARE * (context + 1)):
        raise CommandError(
            f"The text is too short: it has {tokens} tokens, and holding out a tenth needs "
            f"{needed}. Pass a longer one, or a smaller --context."
        )


class Corpus:
    """Rows are `context + 1` tokens long. A step's batch depends only on the seed and the step, so a run can
    resume on any number of ranks.
    """

    def __init__(self, tokens: Tensor, context: int, seed: int) -> None:
        check_length(len(tokens), context)
        cut = len(tokens) - len(tokens) // HELD_OUT_SHARE
        self._windows, self._seed = tokens[:cut].unfold(0, context + 1, 1), seed
        rows = tokens[cut:].unfold(0, context + 1, context)
        self.held_out = rows[:: max(1, len(rows) // HELD_OUT_ROWS)][:HELD_OUT_ROWS].long()

    def batch(self, step: int, rows: int) -> Tensor:
        draws = random.Random(f"{self._seed} {step}")
        return self._windows[torch.tensor([draws.randrange(len(self._windows)) for _ in range(rows)])].long()
