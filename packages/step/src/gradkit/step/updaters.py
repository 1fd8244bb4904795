"""How one parameter group is updated: by the fused kernel, or by any torch optimizer."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, optim

from gradkit import kernels
from gradkit.core import ArgumentError
from gradkit.core.internal import local_tensor
from gradkit.step.fused_adamw import FusedAdamW, Work
from gradkit.step.part import MASTER, Part

OptimizerFactory = Callable[..., optim.Optimizer]

# Exactly these classes: a subclass may have changed the rule.
_ELEMENTWISE = frozenset(
    {optim.ASGD, optim.Adadelta, optim.Adagrad, optim.Adam, optim.AdamW, optim.Adamax, optim.NAdam}
    | {optim.RAdam, optim.RMSprop, optim.Rprop, optim.SGD, FusedAdamW}
)
_NOT_OPTIONS = ("params", "param_names")


def options_of(group: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in group.items() if key not in _NOT_OPTIONS}


def accepted_by(
    factory: OptimizerFactory, options: dict[str, Any], *, by_name_only: bool = False
) -> dict[str, Any]:
    """The options that a class or factory has an argument for."""
    parameters = inspect.signature(factory).parameters
    takes_any = not by_name_only and any(p.kind is p.VAR_KEYWORD for p in parameters.values())
    return {key: value for key, value in options.items() if takes_any or key in parameters}


class Updater:
    """The optimizer of one group. State and options stay in the outer optimizer, which is the one that
    schedulers and checkpoints see, so the inner one can be rebuilt at any time.
    """

    def __init__(
        self, factory: OptimizerFactory, arguments: dict[str, Any], group: dict[str, Any], elementwise: bool
    ) -> None:
        self._factory = factory
        self._arguments = {**arguments, **accepted_by(factory, options_of(group), by_name_only=True)}
        # Empty stand-ins show what the factory makes, and let it refuse the group on every rank alike.
        device = local_tensor(group["params"][0]).device if group["params"] else None
        dims = sorted({parameter.dim() for parameter in group["params"]}) or [2]
        probe = self._build([torch.zeros((0,) * dim, device=device) for dim in dims])
        self.defaults = options_of(probe.param_groups[0])
        self.name = type(probe).__name__
        self.fused = type(probe) is FusedAdamW
        self._elementwise = elementwise or type(probe) in _ELEMENTWISE or getattr(probe, "elementwise", False)
        self._inner: optim.Optimizer | None = None
        self._stand_ins: dict[Part, Tensor] = {}

    def check(self, parts: Sequence[Part]) -> None:
        cut = None if self._elementwise else next((part for part in parts if part.cuts_matrices), None)
        if cut is not None:
            way_out = "Build its buffers with split='tensors'" if cut.sharded else "Make it a DTensor"
            raise ArgumentError(
                f"{self.name} may need whole tensors, and {cut.name} is cut between ranks. {way_out}; or, if "
                f"{self.name} treats every element on its own, pass elementwise=True."
            )

    def forget(self) -> None:
        self._inner, self._stand_ins = None, {}

    def update(self, group: dict[str, Any], work: Sequence[Work]) -> None:
        """One step of the inner optimizer, on gradients that are already scaled."""
        if not work:
            return
        inner = self._inner_for(work)
        inner.param_groups[0].update(options_of(group))
        for part, gradient, state in work:
            stand_in = self._stand_ins[part]
            stand_in.grad = part.as_state(_fitted(part, gradient, local_tensor(stand_in)))
            if state.keys() - {MASTER}:
                inner.state[stand_in] = {key: value for key, value in state.items() if key != MASTER}
        inner.step()
        group.update(options_of(inner.param_groups[0]))
        for part, _, state in work:
            state.update(inner.state.pop(self._stand_ins[part], {}))
            self._stand_ins[part].grad = None
        narrow = [(part.weight, part.master_in(state)) for part, _, state in work if part.needs_master]
        kernels.cast_scale_accumulate_(
            [pair[0] for pair in narrow], [pair[1] for pair in narrow], overwrite=True
        )

    def _inner_for(self, work: Sequence[Work]) -> optim.Optimizer:
        for part, _, state in work:
            weight, known = part.precise_weight(state), self._stand_ins.get(part)
            if known is None or not local_tensor(known).is_set_to(weight):
                self._stand_ins[part], self._inner = part.as_state(weight.detach()), None
        if self._inner is None:
            self._inner = self._build(list(self._stand_ins.values()))
        return self._inner

    def _build(self, tensors: list[Tensor]) -> optim.Optimizer:
        built = self._factory(tensors, **self._arguments)
        if not isinstance(built, optim.Optimizer) or len(built.param_groups) != 1:
            raise ArgumentError(
                f"optimizer_class must make a torch optimizer with one group, but made {built!r}. "
                "Give ComposedOptimizer the groups."
            )
        closure = inspect.signature(built.step).parameters.get("closure")
        if closure is not None and closure.default is closure.empty:
            raise ArgumentError(
                f"{type(built).__name__} evaluates the loss again within a step, which would bypass the "
                "stages and buffers. Use it on its own."
            )
        return built


def _fitted(part: Part, gradient: Tensor, weight: Tensor) -> Tensor:
    if gradient.layout is not torch.strided:
        return gradient.to(weight.dtype)
    # torch's fused optimizers on the CPU silently assume that the strides match.
    return (
        gradient
        if (gradient.dtype, gradient.stride()) == (weight.dtype, weight.stride())
        else part.widened(gradient)
    )
