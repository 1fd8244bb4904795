"""Values inside lists, tuples, deques and dicts, however deep."""

import copy
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable
from typing import Any


def leaves_of(value: object) -> list[Any]:
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list | tuple | deque):
        return [leaf for each in value for leaf in leaves_of(each)]
    return [value]


def map_leaves(kind: type, function: Callable[[Any], Any], value: Any) -> Any:
    """New containers, with `function` of each leaf of that kind. One of an unknown class is a leaf."""
    if type(value) in (list, tuple):
        return type(value)(map_leaves(kind, function, each) for each in value)
    if type(value) is deque:
        return deque(map_leaves(kind, function, list(value)), value.maxlen)
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return type(value)(*map_leaves(kind, function, list(value)))
    if type(value) in (dict, OrderedDict, defaultdict):
        new = copy.copy(value)
        new.update({key: map_leaves(kind, function, each) for key, each in value.items()})
        return new
    return function(value) if isinstance(value, kind) else value
