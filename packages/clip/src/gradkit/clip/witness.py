"""Telling a step that the gradients were clipped before it began."""

import weakref
from collections.abc import Iterable, Sequence

from torch import Tensor

from gradkit.core.internal import Gradient


class ClipWitness:
    """Sees any clipping function that is called on one of the parameters, which its owner keeps alive."""

    def __init__(self, parameters: Iterable[Tensor]) -> None:
        self.ids, self.has_seen = frozenset(map(id, parameters)), False
        self.has_seen_clamp = False
        _witnesses.add(self)


_witnesses = weakref.WeakSet[ClipWitness]()


def note_clip(gradients: Sequence[Gradient], clamps: bool) -> None:
    for witness in _witnesses:
        if any(id(gradient.owner) in witness.ids for gradient in gradients):
            witness.has_seen = True
            witness.has_seen_clamp |= clamps
