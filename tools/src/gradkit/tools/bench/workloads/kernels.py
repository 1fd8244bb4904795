"""The kernels beside eager torch, `_foreach`, torch in cache-sized chunks and `torch.compile`."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from gradkit import kernels
from gradkit.clip import clip_grad_norm_
from gradkit.tools import kernel_table
from gradkit.tools.bench.harness.memory_limit import Traffic
from gradkit.tools.bench.harness.workload import OURS, Run, Workload, relative_error, worst
from gradkit.tools.bench.peers.chunked import Widener
from gradkit.tools.bench.torch_private import foreach_add_, foreach_copy_, foreach_mul_, foreach_norm
from gradkit.tools.bench.workloads.adamw import adamw
from gradkit.tools.bench.workloads.case import CHUNKED, COMPILED, Case, error_in, on_fresh

ROWS = 2
INT8_BYTES = kernels.int8_bytes(1024) / 1024  # for each value
INT8_ERROR = 1 / 253  # half a block's scale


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
    if case.gains_from_chunks:
        add_, pairs = Widener(case.device).add_, _flattened(sums, grads)
        contenders[CHUNKED] = lambda: [add_(total, grad, 0.25) for total, grad in pairs]

    def error_of(run: Run) -> float:
        before = [total.clone() for total in sums]
        run()
        changes = [total.double().sub_(old) for total, old in zip(sums, before, strict=True)]
        return relative_error(changes, [grad.double().mul_(0.25) for grad in grads])

    name, traffic = f"accumulate {case.dtype_name} into fp32", Traffic([case.dtype.itemsize], updated=[4])
    return case.workload(name, contenders, on_fresh(sums + grads, error_of), 1e-6, traffic)


def accumulate_compact(case: Case) -> Workload:
    """Its peers keep sums in the gradients' dtype, which moves as many bytes and loses more."""
    grads, narrow = case.random(case.dtype), case.random(case.dtype)
    sums = [kernel_table.compact_like(grad.view(-1)).view_as(grad) for grad in grads]
    contenders: dict[str, Run] = {
        OURS: lambda: kernels.cast_scale_accumulate_(sums, grads, 0.25),
        f"_foreach, sums in {case.dtype_name}": lambda: foreach_add_(narrow, grads, alpha=0.25),
    }

    def error_of(run: Run) -> float:
        totals = sums if run is contenders[OURS] else narrow
        for total in totals:
            total.fill_(0.125)
        run()
        return relative_error(totals, [grad.double().mul_(0.25).add_(0.125) for grad in grads])

    name, traffic = (
        f"accumulate {case.dtype_name} into compact sums",
        Traffic([case.dtype.itemsize], updated=[2]),
    )
    return case.workload(name, contenders, on_fresh(grads, error_of), 2**-11, traffic, 2**-8)


def add_cast(case: Case) -> Workload:
    payloads, sums, grads = case.random(case.dtype), case.random(), case.random(case.dtype)
    contenders: dict[str, Run] = {
        OURS: lambda: kernels.add_cast_(payloads, sums, grads),
        "eager torch": lambda: [
            torch.add(total, grad, out=payload)
            for payload, total, grad in zip(payloads, sums, grads, strict=True)
        ],
    }
    if case.gains_from_chunks:
        add_cast_, triples = Widener(case.device).add_cast_, _flattened(payloads, sums, grads)
        contenders[CHUNKED] = lambda: [add_cast_(*triple) for triple in triples]

    def exact() -> list[Tensor]:
        return [total.double() + grad for total, grad in zip(sums, grads, strict=True)]

    return case.workload(
        f"add {case.dtype_name} to fp32, and pack",
        contenders,
        on_fresh(payloads + sums + grads, error_in(payloads, exact)),
        torch.finfo(case.dtype).eps / 2,
        Traffic([4, case.dtype.itemsize], written=[case.dtype.itemsize]),
    )


def scale(case: Case) -> Workload:
    values, factor = case.random(), torch.tensor(-0.99, device=case.device)
    contenders: dict[str, Run] = {
        OURS: lambda: kernels.scale_(values, factor),
        "eager torch": lambda: [value.mul_(factor) for value in values],
        "_foreach": lambda: foreach_mul_(values, factor),
    }
    error_of = error_in(values, lambda: [value.double().mul_(factor) for value in values])
    return case.workload("scale fp32", contenders, on_fresh(values, error_of), 1e-6, Traffic(updated=[4]))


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
        Traffic([4]),
        case.norm_tolerance,
    )


def _exact_squares(values: Sequence[Tensor]) -> Tensor:
    return torch.stack([value.double().square_().sum() for value in values]).sum()


def _clip(case: Case, name: str, share_of_norm: float, traffic: Traffic) -> Workload:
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
    workload = case.workload(name, contenders, on_fresh(grads, error_of), 1e-6, traffic, case.norm_tolerance)
    workload.before = lambda: foreach_copy_(grads, originals)
    return workload


def clip(case: Case) -> Workload:
    return _clip(case, "clip_grad_norm_ that clips", 0.25, Traffic([4], updated=[4]))


def clip_under_threshold(case: Case) -> Workload:
    return _clip(case, "clip_grad_norm_ under the threshold", 2.0, Traffic([4]))


def _flat(case: Case, dtype: torch.dtype = torch.float32, rows: int = 1) -> Tensor:
    return torch.empty(rows * case.numel, device=case.device).uniform_(-1, 1).to(dtype)


def sum_rows(case: Case) -> Workload:
    total, rows = _flat(case), _flat(case, case.dtype, ROWS).view(ROWS, -1)

    def with_torch() -> Tensor:
        total.copy_(rows[0]).add_(rows[1]).mul_(0.5)
        return torch.dot(total, total)

    contenders: dict[str, Run] = {
        OURS: lambda: kernels.sum_rows_(total, rows, 0.5, overwrite=True),
        "eager torch": with_torch,
    }
    if case.device.type == "cpu":
        widener = Widener(case.device)
        contenders[CHUNKED] = lambda: widener.sum_rows_(total, rows.unbind(), 0.5)
    if case.compile:  # in one pass, which a dot would prevent
        contenders[COMPILED] = torch.compile(
            lambda: total.copy_((rows[0].float() + rows[1]) * 0.5).square().sum(), dynamic=False
        )

    def error_of(run: Run) -> float:
        expected = rows.sum(0, dtype=torch.float64) / 2
        squares = torch.as_tensor(run())
        return worst(
            relative_error([total], [expected]), relative_error([squares], [expected.square_().sum()])
        )

    name = f"sum {ROWS} {case.dtype_name} rows into fp32, with its norm"
    traffic = Traffic([case.dtype.itemsize] * ROWS, written=[4])
    return case.workload(
        name, contenders, on_fresh([total, rows], error_of), 1e-6, traffic, case.norm_tolerance
    )


def pack(case: Case) -> Workload:
    values, payload = _flat(case), _flat(case, case.dtype)
    contenders: dict[str, Run] = {
        OURS: lambda: kernels.cast_scale_accumulate_(payload, values, overwrite=True),
        "eager torch": lambda: payload.copy_(values),
    }
    error_of, tolerance = _error_of_copy(payload, values), torch.finfo(case.dtype).eps / 2
    return case.workload(
        f"pack fp32 as {case.dtype_name}",
        contenders,
        error_of,
        tolerance,
        Traffic([4], written=[case.dtype.itemsize]),
    )


def unpack(case: Case) -> Workload:
    values, payload = _flat(case), _flat(case, case.dtype)
    contenders: dict[str, Run] = {
        OURS: lambda: kernels.sum_rows_(values, payload[None], overwrite=True),
        "eager torch": lambda: values.copy_(payload),
    }
    error_of = _error_of_copy(values, payload)
    return case.workload(
        f"unpack {case.dtype_name} to fp32",
        contenders,
        error_of,
        0.0,
        Traffic([case.dtype.itemsize], written=[4]),
    )


def pack_int8(case: Case) -> Workload:
    values, residual = _flat(case), torch.zeros(case.numel, device=case.device)
    payload = torch.empty(kernels.int8_bytes(case.numel), dtype=torch.uint8, device=case.device)

    def error_of(run: Run) -> float:
        expected, arrived = values.double() + residual, torch.empty_like(values)
        run()
        with kernels.use_backend("reference"):
            kernels.sum_int8_(arrived, payload[None], overwrite=True)
        return worst(
            relative_error([arrived], [expected]), relative_error([arrived + residual], [expected]) * 1e4
        )

    contenders: dict[str, Run] = {OURS: lambda: kernels.pack_int8_(payload, values, residual=residual)}
    return case.workload(
        "pack fp32 as int8, with error feedback",
        contenders,
        on_fresh([values], error_of),
        INT8_ERROR,
        Traffic([4], updated=[4], written=[INT8_BYTES]),
    )


def unpack_int8(case: Case) -> Workload:
    sent, values = _flat(case), _flat(case)
    payload = torch.empty(kernels.int8_bytes(case.numel), dtype=torch.uint8, device=case.device)

    def send() -> list[Tensor]:
        with kernels.use_backend("reference"):
            kernels.pack_int8_(payload, sent)
        return [sent.double()]

    send()
    contenders: dict[str, Run] = {OURS: lambda: kernels.sum_int8_(values, payload[None], overwrite=True)}
    error_of = on_fresh([sent, values], error_in([values], send))
    return case.workload(
        "unpack int8 to fp32", contenders, error_of, INT8_ERROR, Traffic([INT8_BYTES], written=[4])
    )


def _error_of_copy(output: Tensor, source: Tensor) -> Callable[[Run], float]:
    return on_fresh([output, source], error_in([output], lambda: [source.double()]))


class Benchmark(NamedTuple):
    build: Callable[[Case], Workload]
    check: kernel_table.Check  # of the kernel that it times
    takes_many: bool = True  # or only one flat tensor
    takes_dtype: bool = False  # whether the dtype of gradients matters to it


# By the name that `--only` takes. `bench state` and `bench muon` time the other kernels.
BENCHMARKS = {
    "accumulate": Benchmark(accumulate, kernel_table.accumulate, takes_dtype=True),
    "accumulate-compact": Benchmark(accumulate_compact, kernel_table.compact_sums, takes_dtype=True),
    "pack": Benchmark(pack, kernel_table.accumulate, takes_many=False, takes_dtype=True),
    "add-cast": Benchmark(add_cast, kernel_table.add_cast, takes_dtype=True),
    "scale": Benchmark(scale, kernel_table.scale),
    "sum-of-squares": Benchmark(sum_of_squares, kernel_table.norms),
    "clip": Benchmark(clip, kernel_table.norms),
    "clip-under": Benchmark(clip_under_threshold, kernel_table.norms),
    "sum-rows": Benchmark(sum_rows, kernel_table.sum_rows, takes_many=False, takes_dtype=True),
    "unpack": Benchmark(unpack, kernel_table.sum_rows, takes_many=False, takes_dtype=True),
    "pack-int8": Benchmark(pack_int8, kernel_table.int8, takes_many=False),
    "unpack-int8": Benchmark(unpack_int8, kernel_table.int8, takes_many=False),
    "adamw": Benchmark(adamw, kernel_table.adamw, takes_dtype=True),
}
