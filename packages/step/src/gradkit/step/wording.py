"""Lists in messages, which must stay short on thousands of ranks."""

from collections.abc import Sequence

_SHOWN = 5


def first_few(items: Sequence[str], separator: str = ", ") -> str:
    rest = len(items) - _SHOWN
    return separator.join(items[:_SHOWN]) + (f"{separator}and {rest} more" if rest > 0 else "")


def ranks_in_words(ranks: Sequence[int]) -> str:
    return f"rank{'s' * (len(ranks) > 1)} {first_few(list(map(str, ranks)))}"
