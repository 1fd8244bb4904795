"""Sending small tensors the ways that large ones take."""

from contextlib import contextmanager
from unittest import mock

from gradkit.grad_buffers.layout import keeping
from gradkit.grad_buffers.reduce import intake
from testing.collectives import in_two_hops


@contextmanager
def as_if_large():
    """For buffers that are built inside. A bucket of the very smallest may stay small."""
    with (
        mock.patch.object(keeping, "LEAST_MEAN_ELEMENTS", 0),
        mock.patch.object(intake, "STILL_IN_CACHE_ELEMENTS", 70),
        in_two_hops(),
    ):
        yield
