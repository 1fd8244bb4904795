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


def finite(m):
    """How far a NaN spreads before a clip or a discard meets it depends on the wire."""
    return pending(m) and not m.poisoned


def clippable(m):
    return finite(m) and m.trainer.loss_scale is None  # which refuses a clip before the step


def level(m):
    """A rank that has sent more buckets than another waits for seconds if that one does other work."""
    return not m.uneven


def has_state(m):
    return any(map(m.oracle.state_of, m.oracle.weights))
