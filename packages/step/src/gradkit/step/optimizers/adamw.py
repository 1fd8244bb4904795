"""AdamW as a torch optimizer."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from gradkit.core import ArgumentError
from gradkit.step.optimizers.base import RuleOptimizer
from gradkit.step.rules.adam import AdamW
from gradkit.step.shards.description import (
    MASTER_DTYPE,
    MOMENT_DTYPE,
    check_formats,
)


class FusedAdamW(RuleOptimizer):
    """`torch.optim.AdamW`, with its arguments and results, in one kernel for many tensors.

    16-bit weights get fp32 moments and an fp32 master, which torch's do not. `foreach`, `capturable` and
    `fused` change nothing: it is always fused and never makes the host wait.

    Args:
        master_dtype: What a 16-bit weight keeps beside it. `torch.float32` is a whole copy, `torch.int16` the
            rest of the fp32 value, and `torch.int8` 8 more bits. With None, the weight rounds stochastically.
        moment_dtype: `torch.float32`, `torch.bfloat16`, or `torch.int8` in blocks. Like `master_dtype`, it is
            also an option of a group, and loading a state does not change it.

    >>> weight = torch.ones(1, requires_grad=True)
    >>> weight.grad = torch.ones(1)
    >>> FusedAdamW([weight], lr=0.1, weight_decay=0.0).step()
    >>> weight.detach()
    tensor([0.9000])
    """

    _rule_class = AdamW

    def __init__(
        self,
        params: Iterable[Any],
        lr: float | Tensor = 1e-3,
        betas: tuple[float | Tensor, float | Tensor] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        master_dtype: torch.dtype | None = torch.float32,
        moment_dtype: torch.dtype = torch.float32,
    ) -> None:
        if isinstance(lr, Tensor) and lr.numel() != 1:
            raise ArgumentError(f"A tensor lr must have one element, not {lr.numel()}.")
        for name, value in (("lr", lr), ("eps", eps), ("weight_decay", weight_decay)):
            if not (isinstance(value, Tensor) and not value.is_cpu) and not value >= 0:
                raise ArgumentError(f"{name} must be 0 or more, not {value}.")
        if len(betas) != 2 or not all(0 <= beta < 1 for beta in betas):
            raise ArgumentError(f"betas must be two numbers from 0 up to but not including 1, not {betas}.")
        if differentiable:
            raise ArgumentError("Autograd cannot see through FusedAdamW. Use torch.optim.AdamW for that.")
        update = {"lr": lr, "betas": tuple(map(float, betas)), "eps": eps, "weight_decay": weight_decay}
        variants = {"amsgrad": amsgrad, "maximize": maximize, "decoupled_weight_decay": True}
        ignored = {"foreach": foreach, "capturable": capturable, "differentiable": False, "fused": fused}
        check_formats(formats := {MASTER_DTYPE: master_dtype, MOMENT_DTYPE: moment_dtype})
        super().__init__(params, {**update, **variants, **ignored, **formats})
