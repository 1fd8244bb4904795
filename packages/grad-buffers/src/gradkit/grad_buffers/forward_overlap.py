"""Letting the next forward begin while weights are still being gathered.

Hooks make each module wait for the weights that it is likely to use. Any other use meets a `Tripwire`.
A compiled graph cannot wait halfway, so the hooks vanish from it, and the last one outside waits for it all.
"""

from collections.abc import Callable, Iterator, Sequence
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from gradkit.core.internal import (
    children_table,
    compiler_callback,
    is_compiled,
    not_compiled_alone,
    recheck_parameters,
)
from gradkit.grad_buffers.torch_private import before_other_hooks
from gradkit.kernels.internal import never_traced

_InMode = tuple[nn.Module, bool]  # and whether it is training


class ForwardOverlap:
    """Makes each module wait for the weights that it is about to use.

    Those are its own, and those of submodules that are never called themselves, as the output projection of
    `MultiheadAttention` is not. Training and evaluation are learnt apart, since one may take a fused path.
    """

    def __init__(self, root: nn.Module, wait: Callable[[Sequence[Tensor] | None], None]) -> None:
        self._root, self._wait = root, wait
        self._called: set[_InMode] = set()
        self._needs: dict[tuple[nn.Module, bool | None], list[Tensor]] = {}  # None: compiled
        self._handles: dict[nn.Module, list[RemovableHandle]] = {}
        self._is_first_call = True  # since the step
        self._before_use, self._before_all = Hook(self._wait_for_use), Hook(self._wait_for_all)
        self._hook_modules()
        self._handles[root].append(root.register_forward_hook(self._before_all))

    @property
    def runs_eagerly(self) -> bool:
        """Whether any module has been called outside a compiled graph, where it can wait."""
        return bool(self._called)

    def expect_forward(self) -> None:
        self._is_first_call = True
        recheck_parameters(self._handles)

    def remove_hooks(self) -> None:
        for handle in chain.from_iterable(self._handles.values()):
            handle.remove()
        vars(self).clear()  # the hooks lead back here, and that cycle would keep the buckets' memory

    def _hook_modules(self) -> None:
        """Also those that came later, such as the wrapper of a block that was compiled."""
        for module in self._root.modules():
            if module not in self._handles:
                self._handles[module] = [
                    before_other_hooks(module, self._before_use),
                    module.register_state_dict_pre_hook(self._before_all),
                    module.register_load_state_dict_pre_hook(self._before_all),
                ]
        self._tables = list(filter(None, map(children_table, self._handles)))
        self._children = self._current_children()
        self._needs.clear()

    def _current_children(self) -> list[int]:
        return list(map(id, chain.from_iterable(map(dict.values, self._tables))))

    @never_traced
    def _wait_for_use(self, module: nn.Module, below_compiled_call: bool) -> None:
        if self._is_first_call:
            self._is_first_call = False
            if self._current_children() != self._children:
                self._hook_modules()
        if (module, module.training) not in self._called:
            self._called.add((module, module.training))
            self._needs.clear()
        compiled = below_compiled_call or is_compiled(module)
        key = module, None if compiled else module.training
        if key not in self._needs:
            self._needs[key] = list(module.parameters() if compiled else self._used_directly(module))
        self._wait(self._needs[key])

    @never_traced
    def _wait_for_all(self, *_: object) -> None:
        self._wait(None)

    def _used_directly(self, module: nn.Module) -> Iterator[Tensor]:
        yield from module.parameters(recurse=False)
        for child in module.children():
            if (child, child.training) not in self._called:
                yield from self._used_directly(child)


class Hook:
    def __init__(self, action: Callable[[nn.Module, bool], None] | None = None) -> None:
        self._action = action

    @not_compiled_alone
    def __call__(self, module: nn.Module, *_: Any) -> None:
        if not torch.compiler.is_dynamo_compiling() and self._action is not None:
            self._action(module, compiler_callback() is not None)

    def __reduce__(self) -> tuple[Any, ...]:
        return Hook, ()  # a copied or pickled model has no buffers to wait for


_Hook = Hook  # the name in models that were pickled under `overlap_gather`
