"""Comparing values between ranks through an exchange that can only tell whether any rank set a flag."""

from collections.abc import Sequence
from itertools import compress

from gradkit.core.internal import fingerprint


def flags_of(value: object, bits: int = 48) -> list[bool]:
    """A digest and its complement. Merged with any other digest's, some place is set in both."""
    return flags_of_number(fingerprint(value), bits)


def flags_of_number(number: int, bits: int) -> list[bool]:
    lowest = [bool(number >> place & 1) for place in range(bits)]
    return [*lowest, *(not bit for bit in lowest)]


def differ(merged: Sequence[bool]) -> bool:
    return any(compress(merged, merged[len(merged) // 2 :]))
