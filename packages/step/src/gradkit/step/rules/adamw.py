"""AdamW in one pass over each weight."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor

from gradkit import kernels
from gradkit.core import ArgumentError
from gradkit.kernels.internal import PreparedAdamW
from gradkit.step.rules.rule import Decided, Options, Rule, Update, Work
from gradkit.step.rules.standalone import RuleOptimizer
from gradkit.step.shard import Shard, real_view
from gradkit.step.state.description import (
    MASTER,
    Description,
    Entry,
    Extent,
    State,
    master_of,
    rule_entries,
    wide,
)

_MEAN, _VARIANCE, _PEAK, _STEP = "exp_avg", "exp_avg_sq", "max_exp_avg_sq", "step"
_DTYPE = attrgetter("dtype")


class AdamW(Rule):
    name = "AdamW"
    on_device = True

    def declare(self, options: Options, dtype: torch.dtype) -> Description:
        moments = (_MEAN, _VARIANCE, _PEAK) if options.get("amsgrad") else (_MEAN, _VARIANCE)
        step, moment = Entry(Extent.TENSOR, torch.float32), Entry(Extent.ELEMENT, wide(dtype))
        return {_STEP: step, **dict.fromkeys(moments, moment), **master_of(dtype)}

    def accept_saved(self, shard: Shard, options: Options, saved: State) -> State:
        names = rule_entries(saved).keys()
        coupled = options.get("weight_decay") and not options.get("decoupled_weight_decay", True)
        if coupled or (names and not {_STEP, _MEAN, _VARIANCE} <= names):
            raise ArgumentError(
                f"The saved state of {shard.name}, {sorted(saved)}, is not AdamW's. "
                "Use the class that saved it."
            )
        return saved

    def prepare(self) -> Update:
        calls: dict[object, PreparedAdamW] = defaultdict(PreparedAdamW)

        def update(options: Options, work: Work, decided: Decided) -> None:
            # Most steps are as the last, which the kernel's own check finds sooner than sorting would.
            if (
                None in calls
                and work.shards
                and self._launch(calls[None].repeat, options, work, decided, Work.stored)
            ):
                return
            for kind, alike in _by_kind(work).items():
                self._launch(calls[kind], options, alike, decided, Work.column)

        return update

    def _launch(
        self,
        call: Callable[..., Any],
        options: Options,
        work: Work,
        decided: Decided,
        read: Callable[[Work, str, Entry], list[Tensor]],
    ) -> Any:
        dtype, device = work.weights[0].dtype, work.weights[0].device
        state = {name: read(work, name, entry) for name, entry in self.declare(options, dtype).items()}
        steps, weights, grads = state.pop(_STEP), work.weights, work.grads
        if dtype.is_complex and read is Work.column:
            weights, grads = list(map(real_view, weights)), list(map(real_view, grads))
            state = {name: list(map(real_view, column)) for name, column in state.items()}
        lr, (beta1, beta2) = options["lr"], map(float, options["betas"])
        lr = lr.to(device) if isinstance(lr, Tensor) and not lr.is_cpu else lr
        return call(
            kernels.AdamWTensors(
                weights, grads, state[_MEAN], state[_VARIANCE], steps, state.get(MASTER), state.get(_PEAK)
            ),
            kernels.AdamWSettings(
                lr, beta1, beta2, options["eps"], options["weight_decay"], options["maximize"]
            ),
            decided.on(device),
        )


def _by_kind(work: Work) -> dict[object, Work]:
    """The shards that can share a launch."""
    traits: list[list[Any]] = [
        list(map(_DTYPE, work.weights)),
        list(map(_DTYPE, work.grads)),
        list(map(Tensor.get_device, work.weights)),
    ]
    if work.shards and all(trait.count(trait[0]) == len(trait) for trait in traits):
        return {None: work}
    kinds = list(zip(*traits, strict=True))
    return {kind: work.where([each == kind for each in kinds]) for kind in dict.fromkeys(kinds)}


class FusedAdamW(RuleOptimizer):
    """`torch.optim.AdamW`, with its arguments and results, in one kernel for many tensors.

    16-bit weights get fp32 moments and an fp32 master, which torch's do not. `foreach`, `capturable` and
    `fused` change nothing: it is always fused and never makes the host wait.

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
        super().__init__(params, {**update, **variants, **ignored})
