"""Choosing the cases of a test that `make test` runs. `make test-slow` runs the others."""

import pytest


def slow_except(cases, *quick):
    """For `parametrize`. A tuple is the values of several arguments."""
    cases = list(cases)
    assert all(case in cases for case in quick), quick
    return [case if case in quick else slow_case(case) for case in cases]


def slow_case(case):
    values = case if isinstance(case, tuple) else [case]
    return pytest.param(*values, marks=pytest.mark.slow)
