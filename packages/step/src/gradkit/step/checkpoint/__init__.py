"""Checkpoints that load on any number of ranks. docs/checkpoints.md describes the format."""

from gradkit.step.checkpoint.load import load_checkpoint
from gradkit.step.checkpoint.save import save_checkpoint

__all__ = ["load_checkpoint", "save_checkpoint"]
