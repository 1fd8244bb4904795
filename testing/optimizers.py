"""Optimizers as other people write them."""

import torch
from torch import optim

from gradkit.step import SkipNonFinite


class Lean(optim.Optimizer):
    """Keeps a moment of each dtype, a table that is not shaped like the weights, and a list of tensors."""

    elementwise = True

    def __init__(self, params, table=False, lr=1.0):
        super().__init__(params, {"table": table, "lr": lr})

    @torch.no_grad()
    def step(self, closure=None):
        for p in (p for p in self.param_groups[0]["params"] if p.grad is not None):
            state = self.state[p]
            for name, dtype in (("narrow", torch.bfloat16), ("double", torch.float64), ("usual", p.dtype)):
                p.sub_(state.setdefault(name, torch.zeros_like(p, dtype=dtype)).add_(p.grad / 3))
            if self.param_groups[0]["table"]:
                levels = state.setdefault("levels", torch.linspace(0, 1, 7))
                blocks = state.setdefault("blocks", [torch.zeros(2)])
                p.sub_(levels[3] * blocks[0].add_(p.grad.sum())[0])


class Counting(optim.Optimizer):
    """Counts its steps in its group and under a name in `state`, and makes each count on first use."""

    elementwise = True

    def __init__(self, params, lr=1.0):
        super().__init__(params, {"lr": lr})

    def step(self, closure=None):
        self.state["calls"] = self.state.get("calls", 0) + 1
        for group in self.param_groups:
            group["step"] = group.get("step", 0) + 1
            for p in group["params"]:
                if p.requires_grad and p.grad is not None:
                    p.data = p.data - group["lr"] * p.grad / (group["step"] * self.state["calls"])


def skip_beside_any_clip():
    """For random scripts, which know themselves what a clip by value does to an inf."""
    stage = SkipNonFinite()
    stage.looks_for_inf = False
    return stage
