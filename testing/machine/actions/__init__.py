"""What a training script may do next. Each action does it to the trainer and to the oracle."""

from testing.machine.actions import batches, changes, discarding, resuming
from testing.machine.actions.table import ACTIONS, idle

__all__ = ["ACTIONS", "batches", "changes", "discarding", "idle", "resuming"]
