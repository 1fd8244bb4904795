"""Cast, scale and add in plain torch."""

from collections.abc import Sequence

import torch
from torch import Tensor

from gradkit.kernels.backend import TINY, Scalar, compute_dtype
from gradkit.kernels.reference.compact import loaded, store
from gradkit.kernels.reference.slices import as_dtype, flat_slices, for_storing


class ElementwiseReference:
    @torch.no_grad()
    def accumulate(
        self, dst: Sequence[Tensor], src: Sequence[Tensor], scale: Scalar, overwrite: bool
    ) -> None:
        """torch's operations on compact tensors end here, so the other kernels need not know of those."""
        wide = compute_dtype(dst[0], src[0])
        for target, source in flat_slices(dst, src):
            value = loaded(source).to(wide) * as_dtype(scale, wide)
            store(target, for_storing(value if overwrite else loaded(target).to(wide) + value, target))

    @torch.no_grad()
    def add_cast(
        self, dst: Sequence[Tensor], first: Sequence[Tensor], second: Sequence[Tensor], scale: Scalar
    ) -> None:
        wide = compute_dtype(dst[0], first[0], second[0])
        for target, left, right in flat_slices(dst, first, second):
            target.copy_(for_storing((left.to(wide) + right.to(wide)) * as_dtype(scale, wide), target))

    @torch.no_grad()
    def scale(self, tensors: Sequence[Tensor], factor: Scalar) -> None:
        # Plain torch cannot skip work on a device value without the host reading it.
        if isinstance(factor, Tensor) or factor != 1:
            wide = compute_dtype(tensors[0])
            first = _first_factor(factor) if wide == torch.float32 else 1.0
            first, rest = as_dtype(first, wide), as_dtype(factor / first, wide)
            for (target,) in flat_slices(tensors):
                target.copy_((target.to(wide) * first).mul_(rest))


def _first_factor(factor: Scalar) -> Scalar:
    if isinstance(factor, Tensor):
        return torch.ones_like(factor).masked_fill_(factor.abs() < TINY, TINY)
    return TINY if abs(factor) < TINY else 1.0
