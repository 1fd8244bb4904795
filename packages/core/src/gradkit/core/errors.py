"""Warnings, and the errors of all packages, so that one import catches any. Those of kernels lie below."""

import inspect
import warnings

from gradkit.kernels import GradkitError
from gradkit.kernels.internal import StateError


class NonFiniteNormError(GradkitError, RuntimeError):
    """The norm is NaN or inf, and `error_if_nonfinite` is set. All ranks raise it together."""


class OutOfStepError(StateError):
    """Some ranks finished a step that others discarded. All of them raise it."""


class TooManySkipsError(GradkitError, RuntimeError):
    """The gradients were NaN or inf too many steps in a row. All ranks raise it after the same step."""


class ReplicaMismatchError(GradkitError, RuntimeError):
    """Ranks that should hold the same weights do not. All ranks raise it, before the step changes any."""


class CheckpointError(GradkitError, RuntimeError):
    """A save or a load failed, on every rank. Checkpoint, model and optimizer are as they were."""


class NoCheckpointError(CheckpointError, FileNotFoundError):
    """Nothing was ever saved there. Never raised for damage, so that starting afresh is safe."""


def warn_caller(message: str) -> None:
    """Warns at the first line outside gradkit and torch, since Python shows one warning a line."""
    frame, level = inspect.currentframe(), 1
    between = ("gradkit.", "torch.", "contextlib")
    while frame is not None and frame.f_globals.get("__name__", "").startswith(between):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, stacklevel=level)
