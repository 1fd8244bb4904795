"""The kernels at the two ends of a wire. They take one flat tensor."""

from collections.abc import Callable

import torch
from torch import Tensor

from gradkit import kernels
from gradkit.tools.bench.cache_runs import Widener
from gradkit.tools.bench.kernel_workloads import CHUNKED, COMPILED, Case, error_in, on_fresh
from gradkit.tools.bench.workload import OURS, Run, Workload, relative_error, worst

ROWS = 2
INT8_BYTES = kernels.int8_bytes(1024) / 1024  # for each value
INT8_ERROR = 1 / 253  # half a block's scale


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
    nbytes = 4 + ROWS * case.dtype.itemsize
    return case.workload(
        name, contenders, on_fresh([total, rows], error_of), 1e-6, nbytes, case.norm_tolerance
    )


def pack(case: Case) -> Workload:
    values, payload = _flat(case), _flat(case, case.dtype)
    contenders: dict[str, Run] = {
        OURS: lambda: kernels.cast_scale_accumulate_(payload, values, overwrite=True),
        "eager torch": lambda: payload.copy_(values),
    }
    error_of, tolerance = _error_of_copy(payload, values), torch.finfo(case.dtype).eps / 2
    return case.workload(
        f"pack fp32 as {case.dtype_name}", contenders, error_of, tolerance, 4 + case.dtype.itemsize
    )


def unpack(case: Case) -> Workload:
    values, payload = _flat(case), _flat(case, case.dtype)
    contenders: dict[str, Run] = {
        OURS: lambda: kernels.sum_rows_(values, payload[None], overwrite=True),
        "eager torch": lambda: values.copy_(payload),
    }
    error_of = _error_of_copy(values, payload)
    return case.workload(
        f"unpack {case.dtype_name} to fp32", contenders, error_of, 0.0, 4 + case.dtype.itemsize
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
        12 + INT8_BYTES,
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
    return case.workload("unpack int8 to fp32", contenders, error_of, INT8_ERROR, 4 + INT8_BYTES)


def _error_of_copy(output: Tensor, source: Tensor) -> Callable[[Run], float]:
    return on_fresh([output, source], error_in([output], lambda: [source.double()]))
