"""Joining and splitting in plain torch."""

import torch
from torch import Tensor

from gradkit.kernels.formats.reference import load_master, random_bits, store_master
from gradkit.kernels.reference.slices import flat_slices, runs_of


class MastersReference:
    """Not part of `Backend`. These may change in any release."""

    @torch.no_grad()
    def join_master(self, value: Tensor, weight: Tensor, master: Tensor) -> None:
        for out, *parts in flat_slices([value], [weight], [master]):
            out.copy_(load_master(*parts))

    @torch.no_grad()
    def split_master(
        self, value: Tensor, weight: Tensor, remainder: Tensor | None, step: Tensor, random_offset: int
    ) -> None:
        for run in runs_of(value):
            random = random_bits(random_offset + run.start, run.stop - run.start, step).weight
            store_master(weight[run], None if remainder is None else remainder[run], value[run], random)
