"""8-bit moments of any shape. Blocks follow the memory of the codes, and end where a rank's share does.

State that moves to another layout travels with a scale for each element, which is exact wherever it is cut.
"""

import torch
from torch import Tensor

from gradkit.core.internal import local_tensor, memory_order, view_in_order, wrapped_like
from gradkit.kernels.internal import BLOCK, formats


def for_each_element(codes: Tensor, scales: Tensor) -> Tensor:
    """The scales of the blocks, shaped and placed like the codes."""
    local = local_tensor(codes)
    flat = formats.for_each_element(local_tensor(scales).reshape(-1), local.numel())
    return wrapped_like(codes, _like(local, flat.contiguous().to(local.device)))


def for_each_block(codes: Tensor, scales: Tensor) -> Tensor | None:
    """The inverse, for plain tensors. None if the elements of some block have different scales."""
    flat = _flat(scales, codes)
    firsts = flat[::BLOCK].clone()
    is_exact = flat.is_meta or torch.equal(
        *(_bits(each) for each in (formats.for_each_element(firsts, len(flat)), flat))
    )
    return firsts if is_exact else None


def decoded(codes: Tensor, scales: Tensor) -> Tensor:
    """The fp32 values, given the scales of the blocks."""
    spread = local_tensor(for_each_element(codes, scales))
    return wrapped_like(codes, formats.decoded(local_tensor(codes), spread))


def encoded(values: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """The nearest codes of a plain tensor, and the scales of their blocks."""
    codes, scales = formats.encoded(_flat(values, values).float(), dtype)
    return _like(values, codes), scales


def _flat(values: Tensor, like: Tensor) -> Tensor:
    return values.permute(memory_order(like)).reshape(-1)


def _like(like: Tensor, flat: Tensor) -> Tensor:
    return view_in_order(flat, like.shape, memory_order(like))


def _bits(values: Tensor) -> Tensor:
    return values.contiguous().view(torch.int32)
