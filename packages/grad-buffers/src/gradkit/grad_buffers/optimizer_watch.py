"""Refusing the step of an optimizer that reads `.grad`, which the buffers have drained.

One pair of torch's global hooks sees every optimizer. What a rank decides follows from the optimizer's class
and the calls made, never from which gradients it happens to have.
"""

import functools
import inspect
import itertools
import weakref
from collections.abc import Iterator
from types import CodeType, FunctionType
from typing import Any, cast

from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from gradkit.core import StateError
from gradkit.core.internal import store_of, stores_of
from gradkit.grad_buffers.store import Store
from gradkit.grad_buffers.torch_private import has_own_step_hooks
from gradkit.kernels.internal import never_traced

_WAYS_TO_THE_BUFFERS = frozenset({"main_grad", "local_grad", "full_grad"})

_stores: "weakref.WeakValueDictionary[int, Store]" = weakref.WeakValueDictionary()  # in order of building
_numbers = itertools.count()
_inner: "weakref.WeakSet[Optimizer]" = weakref.WeakSet()


def mark_as_inner(optimizer: Optimizer) -> None:
    """A composed step hands it the gradients, of which there may be none."""
    _inner.add(optimizer)


def watch_optimizers(store: Store) -> None:
    if not (number := next(_numbers)):
        register_optimizer_step_pre_hook(_before_step)
        register_optimizer_step_post_hook(_after_step)
    _stores[number] = store


@never_traced
def _before_step(optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    if _stores and _is_decided_before(optimizer, args, kwargs) and not _is_served(optimizer):
        _check(optimizer, trusts_bound=False)


@never_traced
def _after_step(optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    """A closure, a hook or someone else's `step` may still set `.grad`, so those are judged afterwards."""
    kind: type = type(optimizer)
    if not (_stores and _reads_only_grad(kind)) or _is_decided_before(optimizer, args, kwargs):
        return
    # With hooks on both sides, one may have set `.grad` and the other cleared it.
    if not (_is_served(optimizer) or all(has_own_step_hooks(optimizer))):
        _check(optimizer, trusts_bound=not _is_torchs(kind))


def _is_served(optimizer: Optimizer) -> bool:
    return optimizer in _inner or any(not s.closed and optimizer in s.optimizers for s in _stores.values())


def _is_decided_before(optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    has_closure = any(map(callable, (*args[1:], *kwargs.values())))
    kind: type = type(optimizer)
    return _is_torchs(kind) and not (has_closure or has_own_step_hooks(optimizer)[0])


def _check(optimizer: Optimizer, trusts_bound: bool) -> None:
    """With `trusts_bound`, it may be the wrapper of a composed optimizer that is bound to the buffers."""
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    for store in cast("list[Store]", stores_of(parameters)):
        own = [p for p in parameters if store_of(p) is store and p.requires_grad]
        # Of sharded gradients that the user hands over, none may have fallen to this rank.
        is_handed_over = any(p.grad is not None for p in own) or (store.has_lent and store.settings.sharded)
        if own and not is_handed_over and not (trusts_bound and store.optimizers):
            name = type(optimizer).__name__
            raise StateError(
                f"{store.slot(own[0]).member.name} has gradient buffers, which drain `.grad`, so {name} "
                f"finds no gradient to apply. Use gradkit.step.ComposedOptimizer(parameters, {name}), set "
                "`p.grad = buffers.local_grad(p)` before each step, or close() the buffers."
            )


@functools.lru_cache(maxsize=64)
def _is_torchs(kind: type) -> bool:
    """Whether all of its code is. A subclass may find its gradients elsewhere in any method."""
    return all(
        base.__module__.startswith("torch.optim.") or not _methods(base) - {"__init__"}
        for base in kind.__mro__
    )


@functools.lru_cache(maxsize=64)
def _reads_only_grad(kind: type) -> bool:
    """Whether its methods, and the functions that they call by name, mention `.grad` and not the buffers."""
    bases = [base for base in kind.__mro__ if base is not Optimizer]
    waiting = [getattr(base, name) for base in bases for name in _methods(base)]
    names, seen = set[str](), set[object]()
    while waiting:
        function = inspect.unwrap(waiting.pop())
        if isinstance(function, FunctionType) and function not in seen:
            seen.add(function)
            names.update(found := set(_names_in(function.__code__)))
            waiting += filter(inspect.isfunction, map(function.__globals__.get, found))
    return "grad" in names and names.isdisjoint(_WAYS_TO_THE_BUFFERS)


def _methods(kind: type) -> set[str]:
    return {name for name, value in vars(kind).items() if isinstance(value, FunctionType | staticmethod)}


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names_in(constant)
        elif isinstance(constant, str):  # as in getattr(p, "main_grad")
            yield constant
