"""Error feedback for a model whose gradients are reduced piece by piece."""

from collections.abc import Hashable

import torch
from torch import Tensor

from gradkit.core import Residuals
from gradkit.core.internal import Pending, Team, clear_residuals_if, gather_values
from gradkit.kernels.internal import refuse_capture


class Feedback:
    """The residuals of each piece. A pass in which any piece overflowed clears them all.

    The finite values of such a pass are huge, and so is what their rounding left. Neither DDP nor FSDP says
    when a pass is over, so it is taken to be when a piece comes for the second time.
    """

    def __init__(self) -> None:
        self._residuals: dict[Hashable, tuple[object, Residuals]] = {}
        self._this_pass: dict[Hashable, tuple[Pending[Tensor | None], Team]] = {}

    def residuals(self, piece: Hashable, contents: object = None) -> Residuals:
        """Those of `piece`, which start from zero whenever its `contents` change."""
        refuse_capture(
            "A replay of an int8 hook would not see that the pass before it overflowed. Use a 16-bit wire, "
            "or GradBuffers with wire=torch.int8."
        )
        if piece in self._this_pass:
            self._end_pass()
        if piece not in self._residuals or self._residuals[piece][0] != contents:
            self._residuals[piece] = contents, Residuals()
        return self._residuals[piece][1]

    def record(self, piece: Hashable, reduction: Pending[Tensor | None], holders: Team) -> None:
        """`holders` are the ranks that each get a different shard of the result."""
        self._this_pass[piece] = reduction, holders

    def _end_pass(self) -> None:
        reductions, self._this_pass = self._this_pass, {}
        by_holders: dict[Team, list[Tensor]] = {}
        for reduction, holders in reductions.values():
            if (squares := reduction.wait()) is not None:
                by_holders.setdefault(holders, []).append(squares)
        totals = [gather_values(team, torch.stack(each).sum()).sum() for team, each in by_holders.items()]
        if totals:
            overflowed = ~torch.stack(totals).sum().isfinite()
            clear_residuals_if(overflowed, [residuals for _, residuals in self._residuals.values()])
