"""Whether memory overlaps, against the sets of elements that views of one arena hold."""

import itertools

import torch
from torch._subclasses.fake_tensor import FakeTensorMode

from gradkit.kernels.internal import Shared, overlap, sharing_memory

ARENA = torch.arange(24.0)  # each element holds its own place
MATRIX = ARENA.view(4, 6)
GAPLESS = [ARENA, MATRIX.T, ARENA[:6], MATRIX[1], MATRIX[1:3], ARENA[11:13], ARENA[23]]
WITH_GAPS = [MATRIX[:, 0], ARENA[::6], MATRIX[:, 1], MATRIX[:, :2], MATRIX[:, :2].T, MATRIX[2:, 3:]]


def elements(view):
    return set(view.flatten().tolist())


def test_views_without_gaps_are_paired_just_if_they_have_an_element_in_common():
    found = {frozenset(pair): shared for *pair, shared in sharing_memory(dict(enumerate(GAPLESS)))}
    for (i, first), (j, second) in itertools.combinations(enumerate(GAPLESS), 2):
        expected = Shared.RUN if elements(first) & elements(second) else None
        if elements(first) == elements(second):
            expected = Shared.ALL
        assert found.get(frozenset({i, j})) is expected
        assert overlap(first, second) == (expected is not None)


def test_views_with_gaps_are_paired_only_where_that_is_certain():
    views = GAPLESS + WITH_GAPS
    found = {frozenset(pair): shared for *pair, shared in sharing_memory(dict(enumerate(views)))}
    for (i, first), (j, second) in itertools.combinations(enumerate(views), 2):
        shared = found.get(frozenset({i, j}))
        assert (shared is Shared.ALL) == (elements(first) == elements(second))
        assert shared is None or elements(first) & elements(second)
        assert overlap(first, second) or not elements(first) & elements(second)
    crossing = {"column": MATRIX[:, 1], "row": MATRIX[0]}
    assert list(sharing_memory(crossing)) == [("row", "column", Shared.FIRST)]


def test_tensors_without_memory_share_none():
    with FakeTensorMode():
        fake = torch.ones(3)
    for tensor in (fake, torch.ones(3, device="meta"), ARENA[:0]):
        assert list(sharing_memory({0: tensor, 1: tensor})) == []
        assert not overlap(tensor, tensor)
