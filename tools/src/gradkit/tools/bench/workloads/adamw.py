"""AdamW beside torch's, with a check that a wrong update cannot pass."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from gradkit import kernels
from gradkit.step import FusedAdamW
from gradkit.tools.bench.harness.memory_limit import Traffic
from gradkit.tools.bench.harness.workload import OURS, Run, Workload, relative_error, worst
from gradkit.tools.bench.peers.chunked import CHUNK, chunks
from gradkit.tools.bench.torch_private import foreach_add_, foreach_copy_, fused_adamw_
from gradkit.tools.bench.workloads.case import CHUNKED, COMPILED, Case, refill

LR, BETAS, DECAY = 0.1, (0.8, 0.9), 0.1
EPS = 0.1  # near the gradients, so that an update shows their scale
TOLERANCE = 2e-5  # of the largest change

_PLAIN_STEPS = [(1.0, False)] * 3  # each step's factor, and whether it is skipped
_SCALED_STEPS = [(0.5, False), (1.0, True), (0.25, False)]


class _AdamW:
    """The tensors, and each way to update them. Only `FusedAdamW` has state of its own."""

    def __init__(self, case: Case) -> None:
        self.weights, self.grads = case.random(case.dtype), case.random(case.dtype)
        self.narrow = case.dtype != torch.float32
        self.masters = [weight.float() for weight in self.weights] if self.narrow else self.weights
        self.wide_grads = [grad.float() for grad in self.grads]
        self.means, self.variances = ([torch.zeros_like(each) for each in self.masters] for _ in range(2))
        self.steps = [master.new_zeros(()) for master in self.masters]
        for index, (weight, master) in enumerate(zip(self.weights, self.masters, strict=True)):
            master.grad, weight.grad = self.wide_grads[index], self.grads[index]
        self.ours = FusedAdamW(self.weights, LR, BETAS, EPS, DECAY)
        self._fused = torch.optim.AdamW(self.masters, LR, BETAS, EPS, DECAY, fused=True)
        for master, *state in zip(self.masters, self.steps, self.means, self.variances, strict=True):
            self._fused.state[master] = dict(zip(("step", "exp_avg", "exp_avg_sq"), state, strict=True))

    def fused(self) -> None:
        """It is spared the widening of the gradients."""
        self._fused.step()
        if self.narrow:
            foreach_copy_(self.weights, self.masters)

    def chunked(self) -> Run:
        """Widens, updates and narrows each chunk while it is in the cache."""
        buffer = torch.empty(CHUNK)
        columns = (self.weights, self.grads, self.masters, self.means, self.variances)
        pieces = [
            (step, buffer[: chunk[0].numel()], *chunk)
            for step, *tensors in zip(self.steps, *columns, strict=True)
            for chunk in chunks(*(tensor.view(-1) for tensor in tensors))
        ]
        update = functools.partial(
            fused_adamw_, lr=LR, beta1=BETAS[0], beta2=BETAS[1], weight_decay=DECAY, eps=EPS
        )

        def step_in_chunks() -> None:
            foreach_add_(self.steps, 1)
            for step, wide, weight, grad, master, mean, variance in pieces:
                update(
                    [master],
                    [wide.copy_(grad)],
                    [mean],
                    [variance],
                    [],
                    [step],
                    amsgrad=False,
                    maximize=False,
                )
                weight.copy_(master)

        return step_in_chunks

    def traceable(self) -> None:
        """The formula, which a compiler can make one pass. All step counts are equal."""
        foreach_add_(self.steps, 1)
        first, second = (1 - beta ** self.steps[0] for beta in BETAS)
        rate, root = LR / first, second.rsqrt()
        columns = self.weights, self.grads, self.masters, self.means, self.variances
        for weight, grad, master, mean, variance in zip(*columns, strict=True):
            mean.lerp_(grad.float(), 1 - BETAS[0])
            variance.lerp_(grad.float().square(), 1 - BETAS[1])
            master.mul_(1 - LR * DECAY).sub_(rate * mean / (variance.sqrt() * root + EPS))
            if self.narrow:
                weight.copy_(master)

    def error_of(self, run: Run) -> float:
        if run != self.ours.step:
            return self._error_of_steps(lambda *_: run(), _PLAIN_STEPS, lambda: self.masters)
        # The optimizer alone passes no factor and never skips, but the composed step does both.
        return worst(
            self._error_of_steps(lambda *_: run(), _PLAIN_STEPS, self._our_masters),
            self._error_of_steps(self._kernel, _SCALED_STEPS, lambda: self.masters),
        )

    def _kernel(self, factor: float, skip: bool) -> None:
        tensors = kernels.AdamWTensors(self.weights, self.grads, self.means, self.variances, self.steps)
        kernels.adamw_(
            replace(tensors, masters=self.masters if self.narrow else None),
            kernels.AdamWSettings(LR, *BETAS, EPS, DECAY),
            factor=self.steps[0].new_tensor(factor),
            skip=self.steps[0].new_tensor(skip, dtype=torch.bool),
        )

    def _our_masters(self) -> list[Tensor]:
        return [self.ours.state.get(weight, {}).get("master", weight) for weight in self.weights]

    def _restart(self) -> None:
        refill(self.weights)
        own = [tensor for state in self.ours.state.values() for tensor in state.values()]
        for tensor in (*own, *self.means, *self.variances, *self.steps):
            tensor.zero_()
        if self.narrow:
            foreach_copy_(self.masters, self.weights)
            foreach_copy_(self._our_masters(), self.weights)

    def _error_of_steps(
        self,
        step: Callable[[float, bool], object],
        plan: Sequence[tuple[float, bool]],
        masters: Callable[[], list[Tensor]],
    ) -> float:
        self._restart()
        start, exact = [weight.clone() for weight in self.weights], [w.double() for w in self.weights]
        oracle = torch.optim.AdamW(exact, LR, BETAS, EPS, DECAY, foreach=False)
        for factor, skip in plan:
            refill(self.grads)
            if self.narrow:
                foreach_copy_(self.wide_grads, self.grads)
            for weight, grad in zip(exact, self.grads, strict=True):
                weight.grad = None if skip else grad.double().mul_(factor)
            oracle.step()
            step(factor, skip)
        if not all(map(_is_rounded, self.weights, masters())):
            return math.inf
        changes = [master.double().sub_(before) for master, before in zip(masters(), start, strict=True)]
        return relative_error(
            changes, [after.sub_(before) for after, before in zip(exact, start, strict=True)]
        )


def _is_rounded(weight: Tensor, master: Tensor) -> bool:
    return torch.equal(weight, master.to(weight.dtype))


def adamw(case: Case) -> Workload:
    job, size = _AdamW(case), case.dtype.itemsize
    contenders: dict[str, Run] = {OURS: job.ours.step, "fused AdamW": job.fused}
    if case.gains_from_chunks:
        contenders[CHUNKED] = job.chunked()
    if case.compile:
        contenders[COMPILED] = torch.compile(job.traceable, dynamic=False)
    traffic = Traffic([size], updated=[4, 4, 4], written=[size] if job.narrow else [])
    return case.workload(f"AdamW on {case.dtype_name}", contenders, job.error_of, TOLERANCE, traffic)
