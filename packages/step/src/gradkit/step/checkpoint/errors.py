"""The wording that errors of a save or a load share."""

from collections.abc import Iterable

from gradkit.core import CheckpointError
from gradkit.step.wording import first_few


def damaged(cause: str) -> CheckpointError:
    return CheckpointError(f"The checkpoint is damaged: {cause}. Restore it from a copy, or load another.")


def listed(names: Iterable[str]) -> str:
    return first_few(sorted(names))
