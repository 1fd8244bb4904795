"""Three published optimizers as fused rules. Import one, or time it:

gradkit bench rule examples/own_rules.py:Lion
"""

import math

from torch import Tensor

from gradkit.step import fused_optimizer


@fused_optimizer(state=["exp_avg"])
def Lion(
    weight: Tensor,
    grad: Tensor,
    exp_avg: Tensor,
    *,
    lr: float = 1e-4,
    betas: tuple[float, float] = (0.9, 0.99),
    weight_decay: float = 0.0,
) -> tuple[Tensor, ...]:
    """Chen et al., "Symbolic Discovery of Optimization Algorithms", 2023."""
    direction = exp_avg.lerp(grad, 1 - betas[0]).sign()
    return weight * (1 - lr * weight_decay) - lr * direction, exp_avg.lerp(grad, 1 - betas[1])


@fused_optimizer(state=["fast", "slow", "variance"], squares=["variance"])
def AdEMAMix(
    weight: Tensor,
    grad: Tensor,
    fast: Tensor,
    slow: Tensor,
    variance: Tensor,
    *,
    step: int,
    lr: float = 1e-3,
    betas: tuple[float, float, float] = (0.9, 0.999, 0.9999),
    alpha: float = 5.0,
    warmup: int | None = None,
    eps: float = 1e-8,
    weight_decay: float = 0.0,
) -> tuple[Tensor, ...]:
    """Pagliardini, Ablin and Grangier, "The AdEMAMix Optimizer: Better, Faster, Older", 2024."""
    beta1, beta2, beta3 = betas
    if warmup is not None:
        done = min(step / warmup, 1)
        alpha, beta3 = done * alpha, math.exp(1 / ((1 - done) / math.log(beta1) + done / math.log(beta3)))
    fast, slow = fast.lerp(grad, 1 - beta1), slow.lerp(grad, 1 - beta3)
    variance = variance.lerp(grad**2, 1 - beta2)
    update = (fast / (1 - beta1**step) + alpha * slow) / ((variance / (1 - beta2**step)).sqrt() + eps)
    return weight - lr * (update + weight_decay * weight), fast, slow, variance


@fused_optimizer(state=["exp_avg", "exp_avg_sq"], squares=["exp_avg_sq"])
def Adam(
    weight: Tensor,
    grad: Tensor,
    exp_avg: Tensor,
    exp_avg_sq: Tensor,
    *,
    step: int,
    lr: float = 1e-3,
    betas: tuple[float, float] = (0.9, 0.999),
    eps: float = 1e-8,
    weight_decay: float = 1e-2,
) -> tuple[Tensor, ...]:
    """Kingma and Ba, 2015, with Loshchilov and Hutter's decoupled decay, 2019."""
    exp_avg, exp_avg_sq = exp_avg.lerp(grad, 1 - betas[0]), exp_avg_sq.lerp(grad**2, 1 - betas[1])
    update = exp_avg / (1 - betas[0] ** step) / ((exp_avg_sq / (1 - betas[1] ** step)).sqrt() + eps)
    return weight - lr * (update + weight_decay * weight), exp_avg, exp_avg_sq
