"""torch's AdamW and Adam."""

from typing import Any

from torch import Tensor

from gradkit import kernels
from gradkit.kernels.internal import ADAMW, AMSGRAD, Formula, Kernel, adamw, adamw_kernel, checked_option
from gradkit.step.rules.rule import STEP, Options
from gradkit.step.rules.traced import TracedRule


class AdamW(TracedRule):
    name = "AdamW"

    def formula(self, options: Options) -> Formula:
        return AMSGRAD if options.get("amsgrad") else ADAMW

    def could_have_saved(self, options: Options, names: set[str]) -> bool:
        is_coupled = options.get("weight_decay") and not options.get("decoupled_weight_decay", True)
        return not is_coupled and _are_adams(names)

    def kernel(self, options: Options, weight: Tensor) -> Kernel:
        """It goes through the back end's `adamw`, which may be a user's."""
        lr, (beta1, beta2) = checked_option("lr", options["lr"], weight), options["betas"]
        others = options["eps"], options["weight_decay"], options["maximize"]
        return adamw_kernel(kernels.AdamWSettings(lr, beta1, beta2, *others))


def adam(
    weight: Tensor,
    grad: Tensor,
    *moments: Tensor,
    step: int,
    lr: float,
    betas: tuple[float, float],
    eps: float,
    weight_decay: float,
    maximize: bool,
    decoupled_weight_decay: bool,
) -> tuple[Tensor, ...]:
    grad = -grad if maximize else grad
    if not decoupled_weight_decay:
        grad, weight_decay = grad.add(weight, alpha=weight_decay) if weight_decay != 0 else grad, 0.0
    others: dict[str, Any] = {"eps": eps, "weight_decay": weight_decay, "maximize": False}
    return adamw(weight, grad, *moments, step=step, lr=lr, beta1=betas[0], beta2=betas[1], **others)


_ADAM, _ADAM_WITH_PEAK = (
    Formula(adam, list(each.moments), list(each.moments)[1:]) for each in (ADAMW, AMSGRAD)
)


class Adam(TracedRule):
    name = "Adam"

    def formula(self, options: Options) -> Formula:
        return _ADAM_WITH_PEAK if options.get("amsgrad") else _ADAM

    def could_have_saved(self, options: Options, names: set[str]) -> bool:
        return _are_adams(names)


def _are_adams(names: set[str]) -> bool:
    return not names or names >= {STEP, *ADAMW.moments}
