"""The kernels beside eager torch, `_foreach`, torch in cache-sized runs and `torch.compile`."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from gradkit import kernels
from gradkit.clip import clip_grad_norm_
from gradkit.tools.bench.cache_runs import Widener
from gradkit.tools.bench.torch_private import foreach_add_, foreach_copy_, foreach_mul_, foreach_norm
from gradkit.tools.bench.workload import OURS, Run, Workload, memory_yardstick, relative_error, worst

PEER_TOLERANCE = 1e-5  # where no norm is taken
CHUNKED, COMPILED = "chunked torch", "torch.compile"
MAGNITUDES = (0.5, 1.0)  # of the values in each checked run, so that their norms differ too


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

    @property
    def gains_from_runs(self) -> bool:
        """Whether torch would make a whole fp32 copy of the narrow operand."""
        return self.device.type == "cpu" and self.dtype != torch.float32

    @property
    def norm_tolerance(self) -> float:
        """For peers. torch's fp32 norm drifts with the length: it is 3% off at 192M elements on a CPU."""
        return min(0.2, 1e-4 + 1e-9 * self.numel)

    def random(self, dtype: torch.dtype = torch.float32) -> list[Tensor]:
        return [torch.empty(shape, device=self.device).uniform_(-1, 1).to(dtype) for shape in self.shapes]

    def workload(
        self,
        name: str,
        contenders: dict[str, Run],
        error_of: Callable[[Run], float],
        tolerance: float,
        bytes_per_element: float,
        peer_tolerance: float = PEER_TOLERANCE,
    ) -> Workload:
        if self.compile and "eager torch" in contenders and COMPILED not in contenders:
            contenders = {**contenders, COMPILED: torch.compile(contenders["eager torch"], dynamic=False)}
        nbytes = int(self.numel * bytes_per_element)
        return Workload(
            f"{name}, {self.label}",
            contenders,
            lambda contender: error_of(contenders[contender]),
            tolerance,
            peer_tolerance=peer_tolerance,
            nbytes=nbytes,
            yardstick=memory_yardstick(nbytes, self.device),
        )


def refill(tensors: Sequence[Tensor], magnitude: float = 1.0) -> None:
    for tensor in tensors:
        tensor.uniform_(-magnitude, magnitude)


def on_fresh(tensors: Sequence[Tensor], error_of: Callable[[Run], float]) -> Callable[[Run], float]:
    """Checks several runs, each with new values in `tensors`, so that no earlier result passes."""

    def once(run: Run, magnitude: float) -> float:
        refill(tensors, magnitude)
        return error_of(run)

    return lambda run: worst(*(once(run, magnitude) for magnitude in MAGNITUDES))


def error_in(outputs: Sequence[Tensor], exact: Callable[[], Sequence[Tensor]]) -> Callable[[Run], float]:
    """For a run that writes `outputs`. `exact` is called before it, and says what it should write."""

    def error_of(run: Run) -> float:
        expected = exact()
        run()
        return relative_error(outputs, expected)

    return error_of


def _flattened(*lists: Sequence[Tensor]) -> list[list[Tensor]]:
    return [[tensor.view(-1) for tensor in tensors] for tensors in zip(*lists, strict=True)]


def accumulate(case: Case) -> Workload:
    sums, grads = case.random(), case.random(case.dtype)
    contenders: dict[str, Run] = {
        OURS: lambda: kernels.cast_scale_accumulate_(sums, grads, 0.25),
        "eager torch": lambda: [
            total.add_(grad, alpha=0.25) for total, grad in zip(sums, grads, strict=True)
        ],
        "_foreach": lambda: foreach_add_(sums, grads, alpha=0.25),
    }
    if case.gains_from_runs:
        add_, pairs = Widener(case.device).add_, _flattened(sums, grads)
        contenders[CHUNKED] = lambda: [add_(total, grad, 0.25) for total, grad in pairs]

    def error_of(run: Run) -> float:
        before = [total.clone() for total in sums]
        run()
        changes = [total.double().sub_(old) for total, old in zip(sums, before, strict=True)]
        return relative_error(changes, [grad.double().mul_(0.25) for grad in grads])

    name, nbytes = f"accumulate {case.dtype_name} into fp32", 8 + case.dtype.itemsize
    return case.workload(name, contenders, on_fresh(sums + grads, error_of), 1e-6, nbytes)


def add_cast(case: Case) -> Workload:
    payloads, sums, grads = case.random(case.dtype), case.random(), case.random(case.dtype)
    contenders: dict[str, Run] = {
        OURS: lambda: kernels.add_cast_(payloads, sums, grads),
        "eager torch": lambda: [
            torch.add(total, grad, out=payload)
            for payload, total, grad in zip(payloads, sums, grads, strict=True)
        ],
    }
    if case.gains_from_runs:
        add_cast_, triples = Widener(case.device).add_cast_, _flattened(payloads, sums, grads)
        contenders[CHUNKED] = lambda: [add_cast_(*triple) for triple in triples]

    def exact() -> list[Tensor]:
        return [total.double() + grad for total, grad in zip(sums, grads, strict=True)]

    return case.workload(
        f"add {case.dtype_name} to fp32, and pack",
        contenders,
        on_fresh(payloads + sums + grads, error_in(payloads, exact)),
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
    return case.workload("scale fp32", contenders, on_fresh(values, error_of), 1e-6, 8)


def sum_of_squares(case: Case) -> Workload:
    values = case.random()
    contenders: dict[str, Run] = {
        OURS: lambda: kernels.sum_of_squares(values),
        "eager torch": lambda: torch.stack([torch.dot(v.view(-1), v.view(-1)) for v in values]).sum(),
        "_foreach": lambda: torch.stack(foreach_norm(values)).square().sum(),
    }
    if case.compile:  # it would leave a dot to the library
        contenders[COMPILED] = torch.compile(
            lambda: torch.stack([value.square().sum() for value in values]).sum(), dynamic=False
        )
    return case.workload(
        "sum of squares of fp32",
        contenders,
        on_fresh(values, lambda run: relative_error([torch.as_tensor(run())], [_exact_squares(values)])),
        4e-7 if kernels.backend_for(case.device).name == "triton" else 1e-9,  # it sums tiles in fp32
        4,
        case.norm_tolerance,
    )


def _exact_squares(values: Sequence[Tensor]) -> Tensor:
    return torch.stack([value.double().square_().sum() for value in values]).sum()


def _clip(case: Case, name: str, share_of_norm: float, bytes_per_element: int) -> Workload:
    grads = case.random()
    parameters = [grad.new_zeros(()).expand_as(grad) for grad in grads]
    for parameter, grad in zip(parameters, grads, strict=True):
        parameter.grad = grad
    originals = [grad.clone() for grad in grads]
    limit = share_of_norm * math.sqrt(_exact_squares(grads))  # constant, or torch.compile would compile again

    def error_of(run: Run) -> float:
        norm = _exact_squares(grads).sqrt()
        expected = [grad.double().mul_((limit / (norm + 1e-6)).clamp(max=1.0)) for grad in grads]
        # Under the threshold, only the norm shows that anything was done.
        return worst(relative_error([torch.as_tensor(run())], [norm]), relative_error(grads, expected))

    def with_branch() -> Tensor:
        norm = torch.stack([torch.dot(grad, grad) for (grad,) in vectors]).sum().sqrt()
        if norm > limit:
            foreach_mul_(grads, limit / (norm + 1e-6))
        return norm

    vectors = _flattened(grads)
    contenders: dict[str, Run] = {
        OURS: lambda: clip_grad_norm_(parameters, limit),
        "torch, foreach": lambda: torch.nn.utils.clip_grad_norm_(parameters, limit, foreach=True),
    }
    if case.device.type == "cpu":  # on a GPU, the branch would make the host wait
        contenders["torch, dot and a branch"] = with_branch
    if case.compile:
        contenders[COMPILED] = torch.compile(contenders["torch, foreach"], dynamic=False)
    workload = case.workload(
        name, contenders, on_fresh(grads, error_of), 1e-6, bytes_per_element, case.norm_tolerance
    )
    workload.before = lambda: foreach_copy_(grads, originals)
    return workload


def clip(case: Case) -> Workload:
    return _clip(case, "clip_grad_norm_ that clips", 0.25, 12)


def clip_under_threshold(case: Case) -> Workload:
    return _clip(case, "clip_grad_norm_ under the threshold", 2.0, 4)
