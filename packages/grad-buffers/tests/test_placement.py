"""Placing parameters in buckets and shards."""

import random

import pytest

from gradkit.grad_buffers.layout.placement import Footprint, default_bucket_bytes, plan_buckets


def draw(seed):
    rng = random.Random(seed)
    sizes = [0, 1, 7, 64, 65, 1000, 5000]
    footprints = [
        Footprint(rng.choice(sizes), rng.random() < 0.4, rng.choice("ab"), rng.choice([None, None, "tied"]))
        for _ in range(rng.randint(1, 30))
    ]
    return (
        footprints,
        rng.choice([1, 2, 3, 8, 4096]),
        rng.choice([0, 500, 4000, 10**9]),
        rng.choice([1, 96, 256]),
    )


def test_every_element_has_one_place_and_one_owner():
    for seed in range(60):
        footprints, ranks, capacity, block = draw(seed)
        plans = plan_buckets(footprints, ranks, capacity, block)
        assert sorted(member for plan in plans for member in plan.members) == list(range(len(footprints)))
        for plan in plans:
            assert len(plan.bounds) == ranks + 1
            assert all(start % block == 0 for start in (*plan.bounds, *plan.offsets))
            assert all(gap.start <= gap.stop for gap in plan.gaps())
            assert sum(plan.numels) + sum(map(len, plan.gaps())) == plan.numel
            assert len({footprints[member][1:] for member in plan.members}) == 1
            small = sum(plan.numels) - max(plan.numels)  # may ride with one tensor that fills the bucket
            assert sum(plan.numels) <= capacity or small <= capacity // 64
            for position, member in enumerate(plan.members):
                runs = [run for rank in range(ranks) if (run := plan.spread(position).owned(rank))]
                assert [index for run in runs for index in run] == list(range(footprints[member].numel))
                assert len(runs) <= 1 or not footprints[member].whole


def test_a_family_is_placed_alike_whatever_is_beside_it():
    def placed(footprints, *arguments):
        plans = [p for p in plan_buckets(footprints, *arguments) if footprints[p.members[0]].family == "tied"]
        return [(plan.offsets, plan.numels, list(plan.bounds)) for plan in plans]

    for seed in range(60):
        footprints, *arguments = draw(seed)
        assert placed(footprints, *arguments) == placed([e for e in footprints if e.family], *arguments)


def test_buckets_follow_backward():
    plans = plan_buckets([Footprint(64)] * 5, ranks=1, capacity=128)
    assert [plan.members for plan in plans] == [(4, 3), (2, 1), (0,)]


@pytest.mark.parametrize("ranks", [2, 3, 8])
def test_whole_tensors_are_balanced_across_buckets(ranks):
    sizes = [64 * size for size in (48, 1, 16, 1, 64, 4, 64, 1)] * 12
    plans = plan_buckets([Footprint(size, whole=True) for size in sizes], ranks, capacity=8000)
    loads = [sum(plan.bounds[rank + 1] - plan.bounds[rank] for plan in plans) for rank in range(ranks)]
    assert sum(loads) == sum(sizes)
    assert max(loads) <= 1.02 * sum(sizes) / ranks


def test_default_buckets_keep_rows_long_on_many_ranks():
    assert default_bucket_bytes("cuda", 4096) // 4096 >= 128 << 10
