"""Holds the claim of the manual's table of the hooks' errors."""

import pytest

from benchmarks.reduction_error import errors


@pytest.mark.slow
def test_our_error_does_not_grow_with_the_ranks_and_torchs_does(ranks):
    two, four = (ranks(size, errors, 2**17)[0] for size in (2, 4))  # too long for one hop
    for label in two:
        growth = four[label] / two[label]
        assert growth < 1.03 if label.startswith("gradkit") else growth > 1.1, (label, growth)
