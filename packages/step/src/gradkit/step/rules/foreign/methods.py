"""What someone else's optimizer has beyond torch's interface, and putting our methods in front of its own."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from torch import Tensor
from torch.optim import Adagrad, Optimizer

from gradkit.step.torch_private import hooks_suspended

USUAL_KEYS = ("state", "param_groups")  # of a state dict

_COVERED = "_gradkit_covered"  # by name, what the instance had there before, or None


def cover(optimizer: Optimizer, replacements: Mapping[str, Any]) -> None:
    """From now on the script finds these on the instance. Its class is left alone."""
    attributes = vars(optimizer)
    covered = attributes.setdefault(_COVERED, {})
    for name, replacement in replacements.items():
        covered.setdefault(name, attributes.get(name))
        attributes[name] = replacement


@contextmanager
def as_itself(optimizer: Optimizer) -> Iterator[None]:
    """Inside, it has its own methods, and no hooks: those run around the composed optimizer's."""
    attributes = vars(optimizer)
    covered = attributes.pop(_COVERED, {})
    replacements = {name: attributes.pop(name) for name in covered if name in attributes}
    attributes.update({name: own for name, own in covered.items() if own is not None})
    try:
        with hooks_suspended(optimizer):
            yield
    finally:
        if covered:
            cover(optimizer, replacements)


def start_missing_state(optimizer: Optimizer) -> None:
    """torch 2.11's Adagrad makes state only in its constructor, which never sees a master or a shard."""
    if type(optimizer) is not Adagrad:
        return
    for group in optimizer.param_groups:
        if new := [p for p in group["params"] if p.grad is not None and not optimizer.state.get(p)]:
            first = optimizer.defaults["initial_accumulator_value"]
            optimizer.state.update(Adagrad(new, initial_accumulator_value=first, fused=group["fused"]).state)


def extra_methods(kind: type) -> dict[str, Callable[..., Any]]:
    """The public methods that the composed optimizer has no counterpart of."""
    names = set(dir(kind)) - set(dir(Optimizer)) - {"train", "eval"}
    found = {name: inspect.getattr_static(kind, name) for name in names if not name.startswith("_")}
    return {name: method for name, method in found.items() if inspect.isfunction(method)}


def has_own_state_dict(optimizer: Optimizer) -> bool:
    method = type(optimizer).state_dict
    return method is not Optimizer.state_dict and not method.__module__.startswith("gradkit.")


def has_own_zero_grad(optimizer: Optimizer) -> bool:
    return "zero_grad" in vars(optimizer) or type(optimizer).zero_grad is not Optimizer.zero_grad


def extra_keys(optimizer: Optimizer) -> dict[str, Any]:
    """What its `state_dict()` holds beside the groups and their state."""
    saved = optimizer.state_dict() if has_own_state_dict(optimizer) else {}
    return {key: value for key, value in saved.items() if key not in USUAL_KEYS}


def shared_entries(state: Mapping[Any, Any]) -> dict[Any, Any]:
    """What an optimizer files in its `state` under no parameter."""
    return {key: value for key, value in state.items() if not isinstance(key, Tensor)}


def inner_optimizers(optimizer: Optimizer) -> list[Optimizer]:
    """Those that it holds in its attributes, as Lookahead does, and any that they hold."""
    found = [optimizer]
    for outer in found:
        for value in vars(outer).values():
            if isinstance(value, dict):
                value = list(value.values())
            held = value if isinstance(value, list | tuple) else [value]
            for each in held:
                if isinstance(each, Optimizer) and each not in found:
                    found.append(each)
    return found[1:]
