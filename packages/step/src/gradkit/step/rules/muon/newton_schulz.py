"""The Newton-Schulz iteration on a stack of equally shaped matrices."""

from collections.abc import Sequence

import torch
from torch import Tensor

from gradkit.step.torch_private import cpu_multiplies_bf16

Coefficients = tuple[float, float, float]

# Panels of a symmetric product are at least this tall, or their products would run slower than they save.
_PANEL_ROWS = {"cpu": 256}
_PANEL_ROWS_ON_A_DEVICE, _MOST_PANELS = 1024, 4


def orthogonalised(stack: Tensor, steps: Sequence[Coefficients], eps: float) -> Tensor:
    """Each step is `X = (a + b R + c R R) X` with `R = X X'`. It overwrites the stack."""
    is_tall = stack.shape[1] > stack.shape[2]
    wide = torch.promote_types(stack.dtype, torch.float32)
    norms = torch.linalg.vector_norm(stack, dim=2, keepdim=True).to(wide).norm(dim=1, keepdim=True)
    stack.mul_(norms.clamp_(min=eps).reciprocal_())
    matrices = stack.mT if is_tall else stack
    for run in _runs(steps, matrices.shape[1], matrices.shape[2], stack.dtype):
        multiple, rest = _product(_symmetric(matrices, matrices.mT), run)
        if is_tall:
            matrices = torch.baddbmm(matrices.mT, matrices.mT, rest, beta=multiple).mT
        else:
            matrices = torch.baddbmm(matrices, rest, matrices, beta=multiple)
    return matrices.mT if is_tall else matrices


def arithmetic(rows: int, columns: int, steps: int, dtype: torch.dtype) -> int:
    """The multiplications for one matrix."""
    short, long = sorted((rows, columns))
    runs = _runs([(0.0, 0.0, 0.0)] * steps, short, long, dtype)
    return sum(short * short * (3 * long + (4 * len(run) - 3) * short) // 2 for run in runs)


def _runs(
    steps: Sequence[Coefficients], short: int, long: int, dtype: torch.dtype
) -> list[Sequence[Coefficients]]:
    """The steps that share one Gram matrix. Its rounding errors grow with each, so it has to start anew."""
    length = 1 if 2 * long <= 3 * short else 2 if dtype.itemsize == 2 else 3
    first = min(length, 2)
    return [
        run
        for run in (steps[:first], *(steps[at : at + length] for at in range(first, len(steps), length)))
        if run
    ]


def _product(gram: Tensor, run: Sequence[Coefficients]) -> tuple[float, Tensor]:
    """The product of some steps' factors, as a multiple of the identity and the rest."""
    if len(run) == 1:  # adding the identity in would double bf16's error
        ((a, b, c),) = run
        return a, _symmetric(gram, gram, gram, b, c)
    product = factor = _factor(gram, *run[0])
    for coefficients in run[1:]:  # each Gram matrix follows from the last, without X
        gram = _symmetric(_symmetric(factor, gram), factor)
        factor = _factor(gram, *coefficients)
        product = _symmetric(factor, product)
    return 0.0, product


def _factor(gram: Tensor, a: float, b: float, c: float) -> Tensor:
    factor = _symmetric(gram, gram, gram, b, c)
    factor.diagonal(dim1=1, dim2=2).add_(a)
    return factor


def _symmetric(
    left: Tensor, right: Tensor, base: Tensor | None = None, beta: float = 0, alpha: float = 1
) -> Tensor:
    """`beta * base + alpha * left @ right`, where that is known to be symmetric."""
    size = left.shape[1]
    panels = min(size // _PANEL_ROWS.get(left.device.type, _PANEL_ROWS_ON_A_DEVICE), _MOST_PANELS)

    def lower(start: int, stop: int) -> Tensor:
        rows, columns = left[:, start:stop], right[:, :, :stop]
        if base is None:
            return rows @ columns
        return torch.baddbmm(base[:, start:stop, :stop], rows, columns, beta=beta, alpha=alpha)

    if panels < 2:
        return lower(0, size)
    result, height = left.new_empty(len(left), size, size), -(-size // (panels * 64)) * 64
    for start in range(0, size, height):
        stop = min(start + height, size)
        result[:, start:stop, :stop] = panel = lower(start, stop)
        result[:, :start, start:stop] = panel[:, :, :start].mT
    return result


def fastest_dtype(device: torch.device) -> torch.dtype:
    """Without instructions for it, a bf16 product takes many times as long as an fp32 one."""
    if device.type == "cpu":
        return torch.bfloat16 if cpu_multiplies_bf16() else torch.float32
    is_old = device.type == "cuda" and not torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.float32 if is_old else torch.bfloat16
