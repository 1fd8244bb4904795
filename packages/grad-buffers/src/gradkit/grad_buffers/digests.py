"""Comparing values between ranks through an exchange that can only tell whether any rank set a flag."""

from collections.abc import Sequence
from itertools import compress

from gradkit.core.internal import fingerprint

_BITS = 48


def flags_of(value: object) -> list[bool]:
    """A digest and its complement. Merged with any other digest's, some place is set in both."""
    digest = fingerprint(value)
    bits = [bool(digest >> place & 1) for place in range(_BITS)]
    return [*bits, *(not bit for bit in bits)]


def differ(merged: Sequence[bool]) -> bool:
    return any(compress(merged, merged[_BITS:]))
