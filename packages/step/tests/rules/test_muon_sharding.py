"""The regions that each rank derives for the others, against those that a checkpoint would give them."""

import itertools

import pytest

from gradkit.step.rules.muon.sharding import Axis, Sharding, regions_of
from gradkit.step.shards.region import PlainShard, plain_region


@pytest.mark.parametrize("dims", [(0, 0), (0, 1), (1, 0), (1, 1)])
def test_uneven_plain_slices_along_two_axes(dims):
    derived, told = {}, []
    for rank, (outer, inner) in enumerate(itertools.product(range(2), range(3))):
        axes = [Axis(range(inner, 6, 3), outer), Axis(range(3 * outer, 3 * outer + 3), inner)]
        shape = [5, 5]
        shape[dims[0]] += outer
        shape[dims[1]] += 2 * inner
        derived[rank] = Sharding(tuple(shape), (0, 1), dims, is_dtensor=False), axes
        cuts = tuple((tuple(axis.ranks), dim) for axis, dim in zip(axes, dims, strict=True))
        told.append({"weight": PlainShard(tuple(shape), cuts)})
    assert regions_of("weight", derived) == [plain_region("weight", rank, told) for rank in range(6)]
