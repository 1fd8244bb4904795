"""The Newton-Schulz iteration on a stack of equally shaped matrices."""

from collections.abc import Iterator, Sequence
from itertools import chain, cycle, repeat

import torch
from torch import Tensor

from gradkit.step.torch_private import cpu_multiplies_bf16

Coefficients = tuple[float, float, float]

# Panels of a symmetric product are at least this tall, or their products would run slower than they save.
_PANEL_ROWS = {"cpu": 256}
_PANEL_ROWS_ON_A_DEVICE, _MOST_PANELS = 1024, 4
# Here a batched product copies an operand that is a panel, and a plain product does not.
_ONE_BY_ONE = {"cpu"}
# The few diagonal elements of a smaller Gram matrix round too much alike, and it saves little.
_SHORTEST_FOR_BF16_GRAM = 128


def orthogonalise_(stack: Tensor, steps: Sequence[Coefficients], eps: float) -> None:
    """Each step is `X = (a + b R + c R R) X` with `R = X X'`."""
    wide = torch.promote_types(stack.dtype, torch.float32)
    norms = torch.linalg.vector_norm(stack, dim=2, keepdim=True).to(wide).norm(dim=1, keepdim=True)
    stack.mul_(norms.clamp_(min=eps).reciprocal_())
    if stack.device.type in _ONE_BY_ONE and _panels(min(stack.shape[1:]), stack.device) > 1:
        for matrix in stack:
            _iterate_(matrix, steps)
    else:
        _iterate_(stack, steps)


def _iterate_(given: Tensor, steps: Sequence[Coefficients]) -> None:
    (rows, columns), matrices, spare = given.shape[-2:], given, torch.empty_like(given)
    is_tall = rows > columns
    for run in _runs(steps, min(rows, columns), max(rows, columns), given.dtype):
        gram = _symmetric(matrices.mT, matrices) if is_tall else _symmetric(matrices, matrices.mT)
        multiple, rest = _product(gram, run)
        left, right = (matrices, rest) if is_tall else (rest, matrices)
        _multiply(spare, left, right, matrices, multiple)
        matrices, spare = spare, matrices
    if matrices is not given:
        given.copy_(matrices)


def arithmetic(rows: int, columns: int, steps: int, dtype: torch.dtype) -> int:
    """The multiplications for one matrix."""
    short, long = sorted((rows, columns))
    runs = _runs([(0.0, 0.0, 0.0)] * steps, short, long, dtype)
    return sum(short * short * (3 * long + (4 * len(run) - 3) * short) // 2 for run in runs)


def _runs(
    steps: Sequence[Coefficients], short: int, long: int, dtype: torch.dtype
) -> list[Sequence[Coefficients]]:
    """The steps that share one Gram matrix. Its rounding errors grow with each, so it has to start anew."""
    lengths: Iterator[int] = chain([2], repeat(3))
    if dtype.itemsize == 2:  # a single step in between halves bf16's error
        lengths = cycle([2, 1] if short >= _SHORTEST_FOR_BF16_GRAM else [1])
    if 2 * long <= 3 * short:
        lengths = repeat(1)
    runs = []
    while steps:
        runs.append(steps[: next(lengths)])
        steps = steps[len(runs[-1]) :]
    return runs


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
    factor.diagonal(dim1=-2, dim2=-1).add_(a)
    return factor


def _symmetric(
    left: Tensor, right: Tensor, base: Tensor | None = None, beta: float = 0, alpha: float = 1
) -> Tensor:
    """`beta * base + alpha * left @ right`, where that is known to be symmetric."""
    size = left.shape[-2]
    result, panels = left.new_empty(*left.shape[:-1], size), _panels(size, left.device)
    height = -(-size // (panels * 64)) * 64
    for start in range(0, size, height):
        rows, columns = slice(start, start + height), slice(start + height)
        panel = result[..., rows, columns]
        added = panel if base is None else base[..., rows, columns]
        _multiply(panel, left[..., rows, :], right[..., columns], added, beta, alpha)
        if start:
            result[..., :start, rows] = panel[..., :start].mT
    return result


def _panels(size: int, device: torch.device) -> int:
    return max(1, min(size // _PANEL_ROWS.get(device.type, _PANEL_ROWS_ON_A_DEVICE), _MOST_PANELS))


def _multiply(out: Tensor, left: Tensor, right: Tensor, base: Tensor, beta: float, alpha: float = 1) -> None:
    """With a beta of 0, `base` is not read."""
    (torch.addmm if out.dim() == 2 else torch.baddbmm)(base, left, right, beta=beta, alpha=alpha, out=out)


def fastest_dtype(device: torch.device) -> torch.dtype:
    """Without instructions for it, a bf16 product takes many times as long as an fp32 one."""
    if device.type == "cpu":
        return torch.bfloat16 if cpu_multiplies_bf16() else torch.float32
    is_old = device.type == "cuda" and not torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.float32 if is_old else torch.bfloat16
