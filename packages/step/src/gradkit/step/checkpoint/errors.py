"""What a save or a load raises."""

from collections.abc import Iterable

from gradkit.kernels.errors import GradkitError


class CheckpointError(GradkitError, RuntimeError):
    """A save or a load failed, on every rank. Checkpoint, model and optimizer are as they were."""


class NoCheckpointError(CheckpointError, FileNotFoundError):
    """Nothing was ever saved there. Never raised for damage, so that starting afresh is safe."""


def damaged(cause: str) -> CheckpointError:
    return CheckpointError(f"The checkpoint is damaged: {cause}. Restore it from a copy, or load another.")


def listed(names: Iterable[str], limit: int = 5) -> str:
    ordered = sorted(names)
    return ", ".join(ordered[:limit]) + (f" and {len(ordered) - limit} more" if len(ordered) > limit else "")
