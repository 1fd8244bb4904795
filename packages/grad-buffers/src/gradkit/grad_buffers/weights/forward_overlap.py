"""Letting the next forward begin while weights are still being gathered.

Hooks make each module wait for the weights that it is likely to use. Any other use meets a `Tripwire`.
A compiled graph cannot wait halfway, so the hooks vanish from it, and the last one outside waits for it all.
"""

import functools
import weakref
from collections.abc import Callable, Iterator, Sequence
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from gradkit.core.internal import leaves_of, local_tensors
from gradkit.grad_buffers.layout.members import Members
from gradkit.grad_buffers.layout.weak import WeakList
from gradkit.grad_buffers.torch_private import (
    DYNAMOS_FIRST_QUESTION,
    before_other_hooks,
    children_table,
    compiler_callback,
    is_compiled,
    recheck_parameters,
    without_subclass_functions,
)
from gradkit.kernels.internal import never_traced, not_compiled_alone, untraced

_Wait = Callable[[Sequence[int] | None], None]  # for these buckets, or for all

# What says nothing about the values. `zero_grad()` asks some of it of every weight, right after the step.
_ATTRIBUTES = ("grad", "requires_grad", "shape", "dtype", "device")
_NEEDS_NO_VALUES = frozenset(
    {Tensor.numel, Tensor.size, Tensor.dim}
    | {getattr(getattr(Tensor, name), access) for name in _ATTRIBUTES for access in ("__get__", "__set__")}
)

_armed: "weakref.WeakSet[Tripwire]" = weakref.WeakSet()


class _Hooked:
    """What is known of one module. It does not refer to that."""

    def __init__(self, handles: list[RemovableHandle]) -> None:
        self.handles = handles
        self.modes: set[bool] = set()  # the values of `training` with which it has been called


class ForwardOverlap:
    """Makes each module wait for the weights that it is about to use.

    Those are its own, and those of submodules that are never called themselves, as the output projection of
    `MultiheadAttention` is not. Training and evaluation are learnt apart, since one may take a fused path.
    """

    def __init__(self, members: Members, wait: "weakref.WeakMethod[_Wait]") -> None:
        _, root = members.modules[0]
        self._root, self._wait = weakref.ref(root), wait
        self._buckets = {key: member.bucket for key, member in members.by_id.items()}
        self._hooked = weakref.WeakKeyDictionary[nn.Module, _Hooked]()
        self._needs: dict[tuple[_Hooked, bool | None], list[int]] = {}  # buckets, by mode. None: compiled
        self.runs_eagerly = False  # whether any module has been called outside a graph, where it can wait
        self._is_first_call = True  # since the step
        self._hook_modules()
        self._hooked[root].handles.append(root.register_forward_hook(Hook(self._wait_for_all)))

    def expect_forward(self) -> None:
        self._is_first_call = True
        recheck_parameters(self._modules.alive())

    def remove_hooks(self) -> None:
        for hooked in self._hooked.values():
            for handle in hooked.handles:
                handle.remove()

    def _hook_modules(self) -> None:
        """Also those that came later, such as the wrapper of a block that was compiled."""
        before_use, before_all = Hook(self._wait_for_use), Hook(self._wait_for_all)
        root = self._root()
        modules = [] if root is None else root.modules()
        for module in modules:
            if module not in self._hooked:
                self._hooked[module] = _Hooked(
                    [
                        before_other_hooks(module, before_use),
                        module.register_state_dict_pre_hook(before_all),
                        module.register_load_state_dict_pre_hook(before_all),
                    ]
                )
        self._modules = WeakList(self._hooked)
        self._children = self._current_children()
        self._needs.clear()

    def _current_children(self) -> list[int]:
        tables = map(children_table, self._modules.alive())
        return list(map(id, chain.from_iterable(map(dict.values, filter(None, tables)))))

    @never_traced
    def _wait_for_use(self, module: nn.Module, below_compiled_call: bool) -> None:
        if self._is_first_call:
            self._is_first_call = False
            if self._current_children() != self._children:
                self._hook_modules()
        # A shallow copy of a module shares its hooks.
        hooked = self._hooked.get(module) or self._hooked.setdefault(module, _Hooked([]))
        if module.training not in hooked.modes:
            hooked.modes.add(module.training)
            self.runs_eagerly = True
            self._needs.clear()
        compiled = below_compiled_call or is_compiled(module)
        key = hooked, None if compiled else module.training
        if key not in self._needs:
            used = map(id, module.parameters() if compiled else self._used_directly(module))
            self._needs[key] = list(dict.fromkeys(self._buckets[p] for p in used if p in self._buckets))
        if wait := self._wait():
            wait(self._needs[key])

    @never_traced
    def _wait_for_all(self, *_: object) -> None:
        if wait := self._wait():
            wait(None)

    def _used_directly(self, module: nn.Module) -> Iterator[Tensor]:
        yield from module.parameters(recurse=False)
        for child in module.children():
            if child not in self._hooked or child.training not in self._hooked[child].modes:
                yield from self._used_directly(child)


class Hook:
    """Pickled models name this class."""

    def __init__(self, action: Callable[[nn.Module, bool], None] | None = None) -> None:
        self._action = action

    @not_compiled_alone
    def __call__(self, module: nn.Module, *_: Any) -> None:
        if not torch.compiler.is_dynamo_compiling() and self._action is not None:
            self._action(module, compiler_callback() is not None)

    def __reduce__(self) -> tuple[Any, ...]:
        return Hook, ()  # a copied or pickled model has no buffers to wait for


class Tripwire:
    """While armed, it calls `wait` before any torch operation on some weights. That must disarm it, or raise.

    Each then has a subclass of its own class, whose `__torch_function__` waits. Disarming gives the class
    back, so a weight that has arrived costs nothing.
    """

    def __init__(self, wait: Callable[[], None]) -> None:
        self.wait = wait
        self._tensors = WeakList[Tensor](())
        self._classes: list[type] = []

    def arm(self, parameters: list[Tensor]) -> None:
        self.disarm()
        tensors = parameters
        if (locals_ := local_tensors(parameters)) is not parameters:
            # A DTensor hands out its local tensor without any torch operation.
            tensors = list({id(tensor): tensor for tensor in parameters + locals_}.values())
        self._tensors, self._classes = WeakList(tensors), list(map(type, tensors))
        _armed.add(self)
        for tensor, kind in zip(tensors, self._classes, strict=True):
            tensor.__class__ = _in_transit(kind)

    def disarm(self) -> None:
        if self._classes:
            for tensor, kind in zip(self._tensors.each(), self._classes, strict=True):
                if tensor is not None:
                    tensor.__class__ = kind
            self._tensors, self._classes = WeakList(()), []
            _armed.discard(self)

    def guards_any(self, identities: set[int]) -> bool:
        return not identities.isdisjoint(map(id, self._tensors.alive()))


class _InTransit:
    __slots__ = ()

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        return cls.__bases__[1](*args, **kwargs)  # a copy, made as `type(weight)(...)`, is not in transit

    @classmethod
    @untraced
    def __torch_function__(
        cls, function: Callable[..., Any], _: object, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if function not in _NEEDS_NO_VALUES and trip(leaves_of((args, kwargs))):
            return function(*args, **(kwargs or {}))
        with without_subclass_functions():
            return function(*args, **(kwargs or {}))


def trip(values: Sequence[object]) -> bool:
    """Waits for the weights among the values, and says whether there were any."""
    used = set(map(id, values))
    tripped = [wire for wire in _armed if wire.guards_any(used)]
    for wire in tripped:
        wire.wait()
    return bool(tripped)


def _answer_dynamo(tensor: Tensor) -> Any:
    """Dynamo must compile for the weight's own class. It would break its graph at every use of this one."""
    trip([tensor])
    return vars(tensor).get(DYNAMOS_FIRST_QUESTION)


def _keep_answer(tensor: Tensor, answer: object) -> None:
    vars(tensor)[DYNAMOS_FIRST_QUESTION] = answer


@functools.cache
def _in_transit(kind: type) -> type:
    members = {"__slots__": (), DYNAMOS_FIRST_QUESTION: property(_answer_dynamo, _keep_answer)}
    subclass: type = type(kind)(f"{kind.__name__}InTransit", (_InTransit, kind), members)
    return subclass
