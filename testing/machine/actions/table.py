"""The table of actions, with how often and when each is drawn."""

from collections.abc import Callable
from typing import NamedTuple


class Action(NamedTuple):
    run: Callable
    weight: float
    allowed: Callable


ACTIONS = {}


def action(weight, when=lambda m: True):
    def register(function):
        ACTIONS[function.__name__] = Action(function, weight, when)
        return function

    return register


def idle(m):
    return not m.backwards


def accumulating(m):
    """After a clip, or in a fourth backward, the sums would not be exact in bf16."""
    return not m.clipped and m.backwards < 3


def pending(m):
    return m.backwards > 0


def clippable(m):
    """How far a NaN spreads before a clip sees it depends on the wire. A loss scale refuses any."""
    return pending(m) and not m.poisoned and m.trainer.loss_scale is None


def level(m):
    """A rank that has sent more buckets than another waits for seconds if that one does other work."""
    return not m.uneven


def has_state(m):
    return any(map(m.oracle.state_of, m.oracle.weights))
