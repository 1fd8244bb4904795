"""The wording that errors of a save or a load share."""

from collections.abc import Iterable

from gradkit.core import CheckpointError


def damaged(cause: str) -> CheckpointError:
    return CheckpointError(f"The checkpoint is damaged: {cause}. Restore it from a copy, or load another.")


def listed(names: Iterable[str], limit: int = 5) -> str:
    ordered = sorted(names)
    return ", ".join(ordered[:limit]) + (f" and {len(ordered) - limit} more" if len(ordered) > limit else "")
