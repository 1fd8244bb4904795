"""The modules that an optimizer trains, and putting back what they hold beside its parameters."""

import copy
import weakref
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from gradkit.core import StateError
from gradkit.core.internal import CPU, is_dtensor, local_tensor
from gradkit.kernels.internal import never_traced
from gradkit.step.shards.shard import is_plain
from gradkit.step.torch_private import persistent_buffers


class Models:
    """As in torch, an optimizer does not keep them alive."""

    def __init__(self) -> None:
        self._known = weakref.WeakSet[nn.Module]()
        self._sought: set[int] = set()  # ids of parameters
        self._stop: weakref.finalize[Any, Any] | None = None
        self._is_too_late = False

    def add(self, model: nn.Module) -> None:
        self._known.add(model)
        self.stop_seeking()

    def seek(self, parameters: Iterable[Tensor]) -> None:
        """Parameters do not know their module, so it is found when it is called."""
        self._sought = {id(parameter) for parameter in parameters if isinstance(parameter, nn.Parameter)}
        if self._sought and not (self._known or self._stop):
            reference = weakref.ref(self)

            def before_forward(module: nn.Module, _: object) -> None:
                if (models := reference()) is not None:
                    models._look_at(module)

            handle = nn.modules.module.register_module_forward_pre_hook(never_traced(before_forward))
            self._stop = weakref.finalize(self, handle.remove)

    def stop_seeking(self) -> None:
        if self._stop is not None:
            self._stop()

    @contextmanager
    def preserved(self, others: Sequence[nn.Module]) -> Iterator[None]:
        """Afterwards these and the `others` have their buffers, extra state and dtypes back."""
        with ExitStack() as undo:
            undo.callback(setattr, self, "_is_too_late", self._is_too_late)
            self._is_too_late = not others
            for module in dict.fromkeys(each for top in (*self._known, *others) for each in top.modules()):
                _preserve(module, undo)
            yield

    def _look_at(self, module: nn.Module) -> None:
        if not (own := self._sought.intersection(map(id, module.parameters()))):
            return
        if self._is_too_late and any(each.training and persistent_buffers(each) for each in module.modules()):
            raise StateError(
                "The optimizer was given only parameters and has not seen their model run, so it cannot give "
                "that its running statistics back. Pass the model, as in ema.applied(model)."
            )
        self._known.add(module)
        self._sought -= own
        if not self._sought:
            self.stop_seeking()


def _preserve(module: nn.Module, undo: ExitStack) -> None:
    for parameter in module.parameters(recurse=False):
        if is_plain(parameter) and not (is_dtensor(parameter) or nn.parameter.is_lazy(parameter)):
            undo.callback(_undo_cast, parameter, parameter.data)
    # The others are caches, which go together with plain attributes.
    for name, buffer in persistent_buffers(module).items():
        if is_plain(buffer) and not (nn.parameter.is_lazy(buffer) or buffer.is_meta):
            undo.callback(_put_back, module, name, buffer, local_tensor(buffer).detach().to(CPU, copy=True))
    if type(module).set_extra_state is not nn.Module.set_extra_state:
        undo.callback(module.set_extra_state, copy.deepcopy(module.get_extra_state()))


def _undo_cast(parameter: Tensor, data: Tensor) -> None:
    if (parameter.dtype, parameter.device) != (data.dtype, data.device):
        parameter.data = data


def _put_back(module: nn.Module, name: str, buffer: Tensor, values: Tensor) -> None:
    local = local_tensor(buffer)
    with torch.inference_mode(local.is_inference()), torch.no_grad():
        if local.shape != values.shape:
            local.resize_(values.shape)
        if 0 not in local.stride() or local.numel() == 1:  # nothing can write to an expanded one
            local.copy_(values)
    if getattr(module, name, None) is not buffer:
        setattr(module, name, buffer)
