"""Checkpoints that load on any number of ranks. docs/internals/saving.md describes the format."""

from gradkit.core import CheckpointError
from gradkit.step.checkpoint.load import load_checkpoint
from gradkit.step.checkpoint.save import async_save_checkpoint, save_checkpoint

__all__ = ["CheckpointError", "async_save_checkpoint", "load_checkpoint", "save_checkpoint"]
