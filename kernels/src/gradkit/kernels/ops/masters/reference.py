"""Joining and splitting in plain torch."""

import torch
from torch import Tensor

from gradkit.kernels.formats.reference import load_master, random_bits, split
from gradkit.kernels.reference.slices import flat_slices, ranges


class MastersReference:
    """Not part of `Backend`. These may change in any release."""

    @torch.no_grad()
    def join_master(self, value: Tensor, weight: Tensor, master: Tensor) -> None:
        for out, *parts in flat_slices([value], [weight], [master]):
            out.copy_(load_master(*parts))

    @torch.no_grad()
    def split_master(
        self, value: Tensor, weight: Tensor, remainder: Tensor | None, step: Tensor, origin: int
    ) -> None:
        for start, stop in ranges(value):
            random = random_bits(origin + start, stop - start, step).weight
            rounded, rest = split(value[start:stop], weight.dtype, getattr(remainder, "dtype", None), random)
            weight[start:stop] = rounded
            if remainder is not None and rest is not None:
                remainder[start:stop] = rest
