"""The size of a read, where the tests of memory still look for it."""

from gradkit.step.checkpoint.reader import WINDOW_BYTES

__all__ = ["WINDOW_BYTES"]
