"""The independent answer: plain torch in fp64, on the CPU, on all ranks' rows at once."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from gpu_checks.model import Batch

# An eps near the clipped gradients, or Adam would not notice a wrong scale.
ADAMW: dict[str, Any] = {"lr": 0.05, "eps": 1e-2, "weight_decay": 0.1}
MAX_NORM = 1.0  # far below every step's norm

Clip = Callable[[list[Tensor]], object]  # changes the `.grad` of these weights


def by_norm(weights: list[Tensor]) -> None:
    nn.utils.clip_grad_norm_(weights, MAX_NORM)


class Oracle:
    def __init__(self, model: nn.Module, clip: Clip = by_norm) -> None:
        self.dtype, self._clip = next(model.parameters()).dtype, clip
        self._model = copy.deepcopy(model).double()
        self.start = {name: weight.detach().clone() for name, weight in self._model.named_parameters()}
        self.masters = {name: weight.clone() for name, weight in self.start.items()}
        self._optimizer = torch.optim.AdamW(self.masters.values(), **ADAMW)

    def weights(self) -> dict[str, Tensor]:
        """The masters, rounded as the model holds them."""
        return {name: master.to(self.dtype).double() for name, master in self.masters.items()}

    def gradients(self, batch: Batch) -> dict[str, Tensor]:
        """Of the mean loss of the rows that count."""
        self._model.load_state_dict(self.weights())
        loss = batch.summed_loss(self._model) / batch.counted.sum()
        return dict(zip(self.masters, torch.autograd.grad(loss, list(self._model.parameters())), strict=True))

    def step(self, batch: Batch) -> float:
        """Clips and updates. Returns the norm before the clip."""
        gradients = self.gradients(batch)
        norm = norm_of(gradients)
        for name, master in self.masters.items():
            master.grad = gradients[name]
        self._clip(list(self.masters.values()))
        self._optimizer.step()
        return norm


def norm_of(tensors: dict[str, Tensor]) -> float:
    return float(torch.cat([tensor.flatten() for tensor in tensors.values()]).norm())
