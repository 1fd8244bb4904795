"""AdamW in one pass over each weight."""

from collections.abc import Callable, Iterable, Sequence
from operator import itemgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import increment_version

from gradkit import kernels
from gradkit.core import ArgumentError, DtypeError, StateError
from gradkit.core.internal import local_tensor, store_of
from gradkit.step.capture import refuse_capture
from gradkit.step.collect import complete_gradients
from gradkit.step.loading import load_uncast, parts_of, restored_state
from gradkit.step.part import Part, State, real_view
from gradkit.step.torch_private import never_compiled

MOMENTS = ("exp_avg", "exp_avg_sq")


class Work(NamedTuple):
    """One part to update."""

    part: Part
    gradient: Tensor
    state: State


class FusedAdamW(torch.optim.Optimizer):
    """`torch.optim.AdamW`, with its arguments and results, in one kernel for many tensors.

    16-bit weights get fp32 moments and an fp32 master, which torch's do not. `foreach`, `capturable` and
    `fused` change nothing: it is always fused and never makes the host wait.

    >>> weight = torch.ones(1, requires_grad=True)
    >>> weight.grad = torch.ones(1)
    >>> FusedAdamW([weight], lr=0.1, weight_decay=0.0).step()
    >>> weight.detach()
    tensor([0.9000])
    """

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

    @never_compiled
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Updates each parameter that has a gradient, and returns what `closure` did."""
        loss = run_closure(closure)
        with torch.no_grad():
            groups = self._loose_parts()
            gradients = iter(complete_gradients([part.parameter for parts in groups for part in parts]))
            work = [
                [Work(part, g.local, self.state[part.parameter]) for part, g in pairs if g.local is not None]
                for pairs in (zip(parts, gradients, strict=False) for parts in groups)
            ]
            check_dense([item for items in work for item in items])
            for group, items in zip(self.param_groups, work, strict=True):
                fused_update(group, items, 1.0, None)
                increment_version([item.part.parameter for item in items])
        return loss

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Loads this class's state or `torch.optim.AdamW`'s, keeping fp32 state in fp32."""

        def restore(part: Part, group: dict[str, Any], saved: State, _: int) -> State:
            check_adamw_state(part, group, saved)
            return restored_state(part, saved, steps_on_device=True)

        load_uncast(self, state_dict, self._loose_parts(), restore)

    def _loose_parts(self) -> list[list[Part]]:
        if any(store_of(parameter) for group in self.param_groups for parameter in group["params"]):
            raise StateError(
                "These parameters have gradient buffers, which drain `.grad`, so FusedAdamW alone would "
                "update nothing. Use ComposedOptimizer, whose default it is."
            )
        return parts_of(self.param_groups)


def run_closure(closure: Callable[[], Any] | None) -> Any:
    with torch.enable_grad():
        return None if closure is None else closure()


def check_dense(work: Sequence[Work]) -> None:
    for part, gradient, _ in work:
        if gradient.layout is not torch.strided:
            raise DtypeError(
                f"{part.name} has a sparse gradient, which AdamW does not take. Put it in GradBuffers, "
                "which make it dense, or in a group with optimizer_class=torch.optim.SparseAdam."
            )


def check_adamw_state(part: Part, group: dict[str, Any], saved: State) -> None:
    needed = {"step", *MOMENTS}
    coupled = group.get("weight_decay") and not group.get("decoupled_weight_decay", True)
    if coupled or (saved.keys() - {"master"} and not needed <= saved.keys()):
        raise ArgumentError(
            f"The saved state of {part.name}, {sorted(saved)}, is not AdamW's. Use the class that saved it."
        )


def fused_update(
    group: dict[str, Any], work: Sequence[Work], factor: float | Tensor, skip: Tensor | None
) -> None:
    """AdamW on `gradient * factor`, unless `skip`."""
    moments = (*MOMENTS, "max_exp_avg_sq") if group["amsgrad"] else MOMENTS
    moments_of = itemgetter(*moments)
    launches: dict[tuple[torch.device, bool], list[list[Tensor]]] = {}
    for part, gradient, state in work:
        weight = part.weight
        if moments[-1] not in state:
            refuse_capture(weight.device, "Each replay would reset the new moments. Run one step first.")
            state.setdefault("step", torch.zeros((), dtype=torch.float32, device=weight.device))
            state.update({name: part.new_state() for name in moments if name not in state})
        tensors = [weight, gradient, *map(local_tensor, moments_of(state))]
        if has_master := part.needs_master:
            tensors.append(part.master_in(state))
        if weight.is_complex():
            tensors = list(map(real_view, tensors))
        launches.setdefault((weight.device, has_master), []).append([state["step"], *tensors])

    for (device, has_masters), rows in launches.items():
        steps, weights, gradients, means, variances, *rest = zip(*rows, strict=True)
        masters, peaks = rest[-1] if has_masters else None, rest[0] if group["amsgrad"] else None
        lr, (beta1, beta2) = group["lr"], map(float, group["betas"])
        lr = lr.to(device) if isinstance(lr, Tensor) and not lr.is_cpu else lr
        kernels.adamw_(
            kernels.AdamWTensors(weights, gradients, means, variances, steps, masters, peaks),
            kernels.AdamWSettings(lr, beta1, beta2, group["eps"], group["weight_decay"], group["maximize"]),
            factor=factor.to(device) if isinstance(factor, Tensor) else factor,
            skip=None if skip is None else skip.to(device),
        )
