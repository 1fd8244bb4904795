"""The kernels beside eager torch, `_foreach`, fused AdamW and `torch.compile`."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from gradkit import kernels
from gradkit.clip import clip_grad_norm_
from gradkit.step import FusedAdamW
from gradkit.tools.bench.torch_private import foreach_add_, foreach_copy_, foreach_mul_, foreach_norm
from gradkit.tools.bench.workload import OURS, Run, Workload, memory_yardstick, relative_error

# torch's fp32 norm drifts with the length: it is 3% off at 192M elements on a CPU.
PEER_TOLERANCE = 0.2
COMPILED = "torch.compile"


@dataclass(frozen=True)
class Case:
    """The tensors that a kernel runs over. `dtype` is that of gradients and weights; the rest is fp32."""

    label: str
    shapes: Sequence[tuple[int, ...]]
    dtype: torch.dtype
    device: torch.device
    compile: bool = False

    @property
    def numel(self) -> int:
        return sum(map(math.prod, self.shapes))

    @property
    def dtype_name(self) -> str:
        return {torch.float32: "fp32", torch.bfloat16: "bf16", torch.float16: "fp16"}[self.dtype]

    def random(self, dtype: torch.dtype = torch.float32) -> list[Tensor]:
        return [torch.empty(shape, device=self.device).uniform_(-1, 1).to(dtype) for shape in self.shapes]

    def workload(
        self,
        name: str,
        contenders: dict[str, Run],
        error_of: Callable[[Run], float],
        tolerance: float,
        bytes_per_element: float,
    ) -> Workload:
        if self.compile and "eager torch" in contenders:
            contenders = {**contenders, COMPILED: torch.compile(contenders["eager torch"])}
        nbytes = int(self.numel * bytes_per_element)
        return Workload(
            f"{name}, {self.label}",
            contenders,
            lambda contender: error_of(contenders[contender]),
            tolerance,
            peer_tolerance=PEER_TOLERANCE,
            nbytes=nbytes,
            yardstick=memory_yardstick(nbytes, self.device),
        )


def error_in(outputs: Sequence[Tensor], exact: Callable[[], Sequence[Tensor]]) -> Callable[[Run], float]:
    """For a run that writes `outputs`. `exact` is called before it, and says what it should write."""

    def error_of(run: Run) -> float:
        expected = exact()
        run()
        return relative_error(outputs, expected)

    return error_of


def accumulate(case: Case) -> Workload:
    sums, grads = case.random(), case.random(case.dtype)
    contenders: dict[str, Run] = {
        OURS: lambda: kernels.cast_scale_accumulate_(sums, grads, 0.25),
        "eager torch": lambda: [
            total.add_(grad, alpha=0.25) for total, grad in zip(sums, grads, strict=True)
        ],
        "_foreach": lambda: foreach_add_(sums, grads, alpha=0.25),
    }
    error_of = error_in(
        sums, lambda: [s.double().add_(g, alpha=0.25) for s, g in zip(sums, grads, strict=True)]
    )
    return case.workload(
        f"accumulate {case.dtype_name} into fp32", contenders, error_of, 1e-6, 8 + case.dtype.itemsize
    )


def add_cast(case: Case) -> Workload:
    payloads, sums, grads = case.random(case.dtype), case.random(), case.random(case.dtype)
    contenders: dict[str, Run] = {
        OURS: lambda: kernels.add_cast_(payloads, sums, grads),
        "eager torch": lambda: [
            torch.add(total, grad, out=payload)
            for payload, total, grad in zip(payloads, sums, grads, strict=True)
        ],
    }

    def exact() -> list[Tensor]:
        for payload in payloads:
            payload.zero_()
        return [total.double() + grad for total, grad in zip(sums, grads, strict=True)]

    return case.workload(
        f"add {case.dtype_name} to fp32, and pack",
        contenders,
        error_in(payloads, exact),
        torch.finfo(case.dtype).eps / 2,
        4 + 2 * case.dtype.itemsize,
    )


def scale(case: Case) -> Workload:
    values, factor = case.random(), torch.tensor(-0.99, device=case.device)
    contenders: dict[str, Run] = {
        OURS: lambda: kernels.scale_(values, factor),
        "eager torch": lambda: [value.mul_(factor) for value in values],
        "_foreach": lambda: foreach_mul_(values, factor),
    }
    error_of = error_in(values, lambda: [value.double().mul_(factor) for value in values])
    return case.workload("scale fp32", contenders, error_of, 1e-6, 8)


def sum_of_squares(case: Case) -> Workload:
    values = case.random()
    exact = torch.stack([value.double().square_().sum() for value in values]).sum()
    contenders: dict[str, Run] = {
        OURS: lambda: kernels.sum_of_squares(values),
        "eager torch": lambda: torch.stack([torch.dot(v.view(-1), v.view(-1)) for v in values]).sum(),
        "_foreach": lambda: torch.stack(foreach_norm(values)).square().sum(),
    }
    return case.workload(
        "sum of squares of fp32",
        contenders,
        lambda run: relative_error([torch.as_tensor(run())], [exact]),
        4e-7 if kernels.backend_for(case.device).name == "triton" else 1e-9,  # it sums tiles in fp32
        4,
    )


def adamw(case: Case) -> Workload:
    weights, grads = case.random(case.dtype), case.random(case.dtype)
    narrow, lr = case.dtype != torch.float32, 0.1
    masters = [weight.float() for weight in weights] if narrow else weights
    wide_grads = [grad.float() for grad in grads]
    ours = FusedAdamW(weights, lr, weight_decay=0.0)
    fused = torch.optim.AdamW(masters, lr, weight_decay=0.0, fused=True)
    for weight, master, grad, wide in zip(weights, masters, grads, wide_grads, strict=True):
        master.grad, weight.grad = wide, grad

    def with_torch(optimizer: torch.optim.AdamW) -> None:  # it is spared the widening of the gradients
        optimizer.step()
        if narrow:
            foreach_copy_(weights, masters)

    def error_of(run: Run) -> float:
        if narrow:
            foreach_copy_(masters, weights)
        # With the same gradient at every step, Adam moves each weight by lr * g / (|g| + eps).
        expected = [
            w.double() - lr * g.double() / (g.double().abs() + 1e-8)
            for w, g in zip(weights, grads, strict=True)
        ]
        run()
        return relative_error(weights, expected)

    size = case.dtype.itemsize
    contenders: dict[str, Run] = {OURS: ours.step, "fused AdamW": lambda: with_torch(fused)}
    if case.compile:
        traceable = torch.optim.AdamW(masters, lr, weight_decay=0.0, foreach=True)
        contenders[COMPILED] = torch.compile(lambda: with_torch(traceable))
    tolerance = max(torch.finfo(case.dtype).eps, 1e-5)
    return case.workload(
        f"AdamW on {case.dtype_name}", contenders, error_of, tolerance, 24 + size + narrow * size
    )


def _clip(case: Case, name: str, share_of_norm: float, bytes_per_element: int) -> Workload:
    grads = case.random()
    parameters = [grad.new_zeros(()).expand_as(grad) for grad in grads]
    for parameter, grad in zip(parameters, grads, strict=True):
        parameter.grad = grad
    norm = math.sqrt(kernels.sum_of_squares(grads))
    limit = share_of_norm * norm  # constant, or torch.compile would compile again for each

    def restore_norm() -> None:
        foreach_mul_(grads, norm / math.sqrt(kernels.sum_of_squares(grads)))

    def exact() -> list[Tensor]:
        restore_norm()
        return [grad.double().mul_(min(1.0, share_of_norm)) for grad in grads]

    contenders: dict[str, Run] = {
        OURS: lambda: clip_grad_norm_(parameters, limit),
        "torch, foreach": lambda: torch.nn.utils.clip_grad_norm_(parameters, limit, foreach=True),
    }
    if case.compile:
        contenders[COMPILED] = torch.compile(contenders["torch, foreach"])
    workload = case.workload(name, contenders, error_in(grads, exact), 1e-6, bytes_per_element)
    workload.before = restore_norm
    return workload


def clip(case: Case) -> Workload:
    return _clip(case, "clip_grad_norm_ that clips", 0.9, 12)


def clip_under_threshold(case: Case) -> Workload:
    return _clip(case, "clip_grad_norm_ under the threshold", 2.0, 4)
