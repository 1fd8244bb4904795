"""The Python that each tensor costs, on tensors so small that their arithmetic hardly counts.

It uses only public names, so that it can measure any release.
"""

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from gradkit.clip import clip_grad_norm_
from gradkit.grad_buffers import GradBuffers
from gradkit.step import ClipNorm, ComposedOptimizer, FusedAdamW, SkipNonFinite
from gradkit.tools.bench.harness.workload import OURS, Run, Workload, relative_error
from gradkit.tools.bench.workloads.case import COMPILED, Case

LR, DECAY = 0.1, 0.01
EPS = 0.1  # near the gradients, so that an update shows whether they were clipped
CLIPPED_TO = 0.5  # of the norm
TOLERANCE = 1e-5


class _Model:
    """One contender's parameters. Their gradients are new tensors each round, with the same values."""

    def __init__(self, case: Case) -> None:
        self.parameters = [torch.nn.Parameter(weight) for weight in case.random()]
        self._values = case.random()
        self._fresh: list[Tensor] = []
        self.max_norm = CLIPPED_TO * float(
            torch.cat([values.flatten() for values in self._values]).double().norm()
        )

    def make_gradients(self) -> None:
        self._fresh = [values.clone() for values in self._values]

    def set_gradients(self) -> None:
        for parameter, values in zip(self.parameters, self._values, strict=True):
            parameter.grad = values.clone()

    def backward(self) -> None:
        torch.autograd.backward(self.parameters, self._fresh)

    def clip_with_torch(self) -> None:
        torch.nn.utils.clip_grad_norm_(self.parameters, self.max_norm, foreach=True)

    def error_of_clip(self, run: Run) -> float:
        run()
        found = [torch.as_tensor(parameter.grad) for parameter in self.parameters]
        return relative_error(found, [values.double() * CLIPPED_TO for values in self._values])

    def error_of_update(self, run: Run, factor: float = CLIPPED_TO) -> float:
        """With the same gradient at every step, Adam moves each weight by `lr * g / (|g| + eps)`."""
        grads = [values.double() * factor for values in self._values]
        expected = [
            weight.detach().double() * (1 - LR * DECAY) - LR * grad / (grad.abs() + EPS)
            for weight, grad in zip(self.parameters, grads, strict=True)
        ]
        run()
        return relative_error(self.parameters, expected)


def _workload(
    name: str,
    contenders: dict[str, tuple[_Model, Run]],
    prepare: Callable[[_Model], None],
    error_of: Callable[[_Model, Run], float],
) -> Workload:
    def checked(contender: str) -> float:
        model, run = contenders[contender]
        prepare(model)
        return error_of(model, run)

    return Workload(
        name,
        {contender: run for contender, (_, run) in contenders.items()},
        checked,
        TOLERANCE,
        peer_tolerance=TOLERANCE,
        prepare={
            contender: functools.partial(prepare, model) for contender, (model, _) in contenders.items()
        },
    )


def _fused_in_torch(model: _Model) -> torch.optim.AdamW:
    return torch.optim.AdamW(model.parameters, LR, eps=EPS, weight_decay=DECAY, fused=True)


def adamw(case: Case) -> Workload:
    ours, theirs = _Model(case), _Model(case)
    contenders: dict[str, tuple[_Model, Run]] = {
        OURS: (ours, FusedAdamW(ours.parameters, LR, eps=EPS, weight_decay=DECAY).step),
        "fused AdamW": (theirs, _fused_in_torch(theirs).step),
    }
    error_of = functools.partial(_Model.error_of_update, factor=1.0)
    return _workload(f"AdamW, {case.label}", contenders, _Model.set_gradients, error_of)


def clip(case: Case) -> Workload:
    ours, theirs = _Model(case), _Model(case)
    contenders: dict[str, tuple[_Model, Run]] = {
        OURS: (ours, lambda: clip_grad_norm_(ours.parameters, ours.max_norm)),
        "torch, foreach": (theirs, theirs.clip_with_torch),
    }
    name = f"clip_grad_norm_ that clips, {case.label}"
    return _workload(name, contenders, _Model.set_gradients, _Model.error_of_clip)


def composed(case: Case, *, with_backward: bool) -> Workload:
    ours, theirs = _Model(case), _Model(case)
    GradBuffers(ours.parameters)  # the parameters' hooks keep them alive
    fused = _fused_in_torch(theirs)
    optimizer = ComposedOptimizer(
        ours.parameters, stages=[SkipNonFinite(), ClipNorm(ours.max_norm)], lr=LR, eps=EPS, weight_decay=DECAY
    )

    def with_gradkit() -> None:
        if with_backward:
            ours.backward()
        optimizer.step()

    def with_torch() -> None:
        if with_backward:
            theirs.backward()
        theirs.clip_with_torch()
        fused.step()
        fused.zero_grad()

    def prepare(model: _Model) -> None:
        model.make_gradients()
        if not with_backward:
            model.backward()

    contenders: dict[str, tuple[_Model, Run]] = {
        OURS: (ours, with_gradkit),
        "torch's clip, fused AdamW, zero_grad": (theirs, with_torch),
    }
    if case.compile:
        contenders[COMPILED] = _compiled_step(_Model(case), with_backward)
    name = f"{'backward and ' * with_backward}composed step, {case.label}"
    return _workload(name, contenders, prepare, _Model.error_of_update)


def _compiled_step(model: _Model, with_backward: bool) -> tuple[_Model, Run]:
    optimizer = torch.optim.AdamW(model.parameters, LR, eps=EPS, weight_decay=DECAY, foreach=True)

    @torch.compile
    def clip_and_update() -> None:
        model.clip_with_torch()
        optimizer.step()

    def step() -> None:
        if with_backward:
            model.backward()
        clip_and_update()
        optimizer.zero_grad()

    return model, step


WORKLOADS: dict[str, Callable[[Case], Workload]] = {
    "adamw": adamw,
    "clip": clip,
    "step": functools.partial(composed, with_backward=False),
    "backward-and-step": functools.partial(composed, with_backward=True),
}
