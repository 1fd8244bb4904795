"""The regions of plain slices, as Muon and as a checkpoint work them out, against slices that were cut."""

import pytest
import torch

from gradkit.step.shards.region import Sharding, plain_region, regions_of


@pytest.mark.parametrize("dims", [(0, 0), (0, 1), (1, 0), (1, 1)])
def test_uneven_plain_slices_along_two_axes(dims):
    whole = torch.arange(13 * 17).view(13, 17)
    halves = whole.tensor_split([5], dims[0])
    slices = [third for half in halves for third in half.tensor_split([1, 3], dims[1])]
    shardings = []
    for rank, own in enumerate(slices):
        teams = range(rank % 3, 6, 3), range(rank - rank % 3, rank - rank % 3 + 3)
        shardings.append(Sharding(tuple(own.shape), teams, dims))
    regions = regions_of("weight", range(6), shardings.__getitem__)
    for rank, (own, region) in enumerate(zip(slices, regions, strict=True)):
        (((top, rows),), ((left, columns),)) = region.runs
        assert region.shape == whole.shape
        assert torch.equal(whole[top : top + rows, left : left + columns], own)
        assert plain_region("weight", rank, [{"weight": each} for each in shardings]) == region
