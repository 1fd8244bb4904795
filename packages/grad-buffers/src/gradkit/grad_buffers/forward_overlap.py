"""Letting the next forward begin while weights are still being gathered."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

_InMode = tuple[nn.Module, bool]  # and whether it is training


class ForwardOverlap:
    """Makes each module wait for the weights that it is about to use.

    Those are its own, and those of submodules that are never called themselves, as the output projection of
    `MultiheadAttention` is not. Training and evaluation are learnt apart, since one may take a fused path.
    """

    def __init__(self, modules: Sequence[nn.Module], wait: Callable[[Sequence[Tensor] | None], None]) -> None:
        self._wait = wait
        self._called: set[_InMode] = set()
        self._needs: dict[_InMode, list[Tensor]] = {}
        before_use, before_all = _Hook(self._before_use), _Hook(lambda _: wait(None))
        self.handles: list[RemovableHandle] = []
        for module in modules:
            self.handles += [
                module.register_forward_pre_hook(before_use, prepend=True),
                module.register_state_dict_pre_hook(before_all),
                module.register_load_state_dict_pre_hook(before_all),
            ]
        self.handles.append(modules[0].register_forward_hook(before_all))

    def _before_use(self, module: nn.Module) -> None:
        key = module, module.training
        if key not in self._called:
            self._called.add(key)
            self._needs.clear()
        if key not in self._needs:
            self._needs[key] = list(self._used_directly(module))
        self._wait(self._needs[key])

    def _used_directly(self, module: nn.Module) -> Iterator[Tensor]:
        yield from module.parameters(recurse=False)
        for child in module.children():
            if (child, child.training) not in self._called:
                yield from self._used_directly(child)


class _Hook:
    def __init__(self, action: Callable[[nn.Module], None] | None = None) -> None:
        self._action = action and torch.compiler.disable(action)

    def __call__(self, module: nn.Module, *_: Any) -> None:
        if self._action is not None:
            self._action(module)

    def __reduce__(self) -> tuple[Any, ...]:
        return _Hook, ()  # a copied or pickled model has no buffers to wait for
