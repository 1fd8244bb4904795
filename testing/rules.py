"""A rule that has every operation of a back end, and any rule run eagerly in fp64."""

import math

import torch

from gradkit.step import fused_optimizer
from gradkit.step.internal import formula_of


@fused_optimizer(state=["mean", "square"], squares=["square"])
def EveryOperation(weight, grad, mean, square, *, step, lr=0.1, beta=0.8, power=0.3, period=2):
    rate = math.tanh(math.atan2(step, 2)) * math.exp(-math.log(step) / 4) / math.sqrt(1 - beta**step)
    if step % period == 0:
        rate = abs(rate - 2)
    mean, square = mean.lerp(grad.tanh(), 1 - beta), square.lerp(grad**2 + 0.1, 1 - beta)
    size = square**power + torch.exp(-mean.abs()) + (1 + square).log() / square.sqrt()
    size = torch.where((mean <= 0) | (grad == 0), size + mean**2, size)
    return weight - lr * rate * torch.atan2(mean, size), mean, square


class Eager(torch.optim.Optimizer):
    """The function of a fused optimizer on weights of any dtype, with nothing of gradkit's around it."""

    def __init__(self, params, fused, **options):
        self.formula = formula_of(fused)
        super().__init__(
            params, {name: each.default for name, each in self.formula.options.items()} | options
        )

    @torch.no_grad()
    def step(self):
        formula = self.formula
        for group in self.param_groups:
            for weight in (each for each in group["params"] if each.grad is not None):
                state, options = self.state[weight], {name: group[name] for name in formula.options}
                if formula.counts_steps:
                    options["step"] = int(state.setdefault("step", torch.tensor(0.0)).add_(1))
                moments = [state.get(name, torch.zeros_like(weight)) for name in formula.moments]
                results = formula.function(weight.clone(), weight.grad.clone(), *moments, **options)
                new, *moments = [results] if torch.is_tensor(results) else results
                state.update(zip(formula.moments, map(torch.clone, moments), strict=True))
                weight.copy_(new)
