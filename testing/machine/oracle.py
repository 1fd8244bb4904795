"""What all ranks together should compute, in one process, in fp64 and in plain torch."""

import torch
from torch import nn

from testing.machine.set_ups import LOSS_SCALE


class Oracle:
    def __init__(self, clip, scales_loss):
        self.weights, self.optimizers = {}, []  # an optimizer for each group
        self.stepped = {}  # each weight as its last update left it
        self.shown = {}  # each weight in the model's dtype, which unit-wise clipping reads
        self.travel = 0.0  # the root of the summed squares of each step's largest move
        self.clip, self.norms = clip, []
        self.scales_loss, self.scale, self.good_steps = scales_loss, 1.0, 0
        if scales_loss:
            self.scale = LOSS_SCALE["initial"]

    def add_group(self, weights, rule):
        weights = {name: weight.detach().double() for name, weight in weights.items()}
        self.weights |= weights
        self.stepped |= {name: weight.clone() for name, weight in weights.items()}
        self.optimizers.append(rule.torchs(weights.values(), **rule.options))

    def state_of(self, name):
        weight = self.weights[name]
        return next((each.state[weight] for each in self.optimizers if weight in each.state), {})

    def set_weight(self, name, value):
        self.weights[name].copy_(value)

    def forget(self, name):
        """The master goes with the rest of the state, so the rounded weight is all that remains."""
        self.state_of(name).clear()
        self.weights[name].copy_(self.shown[name])

    def start_momenta(self):
        """As torch's checkpoint code does. Only a dampened SGD can tell zeros from no state."""
        for optimizer in self.optimizers:
            [group] = optimizer.param_groups
            for weight in group["params"] if group.get("dampening") else ():
                optimizer.state[weight].setdefault("momentum_buffer", torch.zeros_like(weight))

    def backward(self, gradients_by_rank):
        for gradients in gradients_by_rank:
            for name, gradient in gradients.items():
                weight, share = self.weights[name], gradient.double() * self.scale / len(gradients_by_rank)
                weight.grad = share if weight.grad is None else weight.grad + share

    def zero_grad(self):
        self._consume()

    def norm(self, norm_type=2.0, names=None):
        flat = [weight.grad.flatten() for name, weight in self._used() if names is None or name in names]
        return torch.linalg.vector_norm(torch.cat([torch.zeros(1).double(), *flat]), norm_type).item()

    def clip_norm(self, limit, norm_type=2.0, names=None):
        weights = [weight for name, weight in self._used() if names is None or name in names]
        nn.utils.clip_grad_norm_(weights, limit, norm_type)

    def clip_value(self, limit):
        for _, weight in self._used():
            weight.grad.clamp_(-limit, limit)

    def clip_units(self, clipping, eps):
        for name, weight in self._used():
            dims = tuple(range(1, weight.dim())) or None
            size, length = (
                torch.linalg.vector_norm(each, dim=dims, keepdim=True)
                for each in (self.shown[name].double(), weight.grad)
            )
            weight.grad *= (clipping * size.clamp(min=eps) / length).clamp(max=1)

    def clip_to_quantile(self, quantile):
        if norm := self.norm():
            self.norms.append(norm)
            self.clip_norm(torch.tensor(self.norms, dtype=torch.float64).quantile(quantile).item())

    def discard(self, names):
        for name in names:
            self.weights[name].grad = None

    def step(self, is_vetoed=False):
        """Returns the norm, and whether it was not finite."""
        for _, weight in self._used():
            weight.grad /= self.scale
        norm, skipped = self.norm(), not all(weight.grad.isfinite().all() for _, weight in self._used())
        if not (skipped or is_vetoed):
            self.clip(self)
            self._update()
        if self.scales_loss:
            self.good_steps = 0 if skipped else self.good_steps + 1
            grows = not skipped and self.good_steps % LOSS_SCALE["growth_interval"] == 0
            self.scale *= 0.5 if skipped else 2 if grows else 1
        self._consume()
        return norm, skipped

    def _update(self):
        before = {name: weight.clone() for name, weight in self._used()}
        for optimizer in self.optimizers:
            optimizer.step()
        moves = [(self.weights[name] - old).abs().max().item() for name, old in before.items()]
        self.travel = (self.travel**2 + max(moves, default=0) ** 2) ** 0.5
        self.stepped |= {name: self.weights[name].clone() for name in before}

    def _used(self):
        return [(name, w) for name, w in self.weights.items() if w.grad is not None and w.numel()]

    def _consume(self):
        for weight in self.weights.values():
            weight.grad = None
