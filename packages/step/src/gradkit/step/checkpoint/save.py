"""Saving: describe, agree on who writes what, write a new generation, and switch to it."""

import contextlib
import importlib
import os
from concurrent.futures import Future
from typing import Any

import torch

from gradkit.step.checkpoint import folder
from gradkit.step.checkpoint.all_ranks import AllRanks
from gradkit.step.checkpoint.background import forget_failures, start_save
from gradkit.step.checkpoint.contents import Contents, merged
from gradkit.step.checkpoint.index import EXTRA, Version
from gradkit.step.checkpoint.models import Models, ModelState
from gradkit.step.checkpoint.optimizers import Optimizers, optimizer_states

_ACTION = "save a checkpoint to"


def save_checkpoint(
    path: str | os.PathLike[str], model: Models, optimizer: Optimizers | None, *, extra: Any = None
) -> None:
    """Saves to the folder `path`, replacing the checkpoint there only once the new one is complete.

    Every rank calls it, between steps, and writes only elements that it holds.

    Args:
        model, optimizer: Each one, a list or a dict. `optimizer` is any of torch's or gradkit's, or None.
        extra: Tensors and plain data, such as a scheduler's `state_dict()`. It may differ between ranks.

    Raises:
        CheckpointError: On every rank, if any fails.
    """
    ranks = AllRanks(_ACTION, path)
    _write(ranks, _describe(ranks, model, optimizer, extra, as_snapshot=False))


def async_save_checkpoint(
    path: str | os.PathLike[str], model: Models, optimizer: Optimizers | None, *, extra: Any = None
) -> Future[None]:
    """As `save_checkpoint`, but returns once it has a snapshot, and writes that while training goes on.

    The snapshot takes CPU memory for this rank's weights and state, which is kept for the model's next one.
    A later save or load, and Python's exit, wait for this save.

    Returns:
        A future that is done when the checkpoint is complete. If the writing fails on any rank, it holds a
        `CheckpointError` on every rank. That is also logged. Unless the future is asked, or a later save to
        `path` succeeds, a load from `path` raises it, or else the process exits with status 1.

    Raises:
        CheckpointError: On every rank, if any cannot take its snapshot.

    >>> import tempfile, torch
    >>> model = torch.nn.Linear(2, 2)
    >>> with tempfile.TemporaryDirectory() as path:
    ...     saving = async_save_checkpoint(path, model, None)
    ...     _ = torch.nn.init.zeros_(model.weight)  # the checkpoint has the earlier weights
    ...     saving.result()
    """
    ranks = AllRanks(_ACTION, path)
    contents = _describe(ranks, model, optimizer, extra, as_snapshot=True)
    return start_save(ranks.path, lambda: _write(ranks, contents))


def check_can_save(path: str | os.PathLike[str]) -> None:
    """Prepares the folder as a save would, and raises if that fails. A checkpoint there stays as it is."""
    ranks = AllRanks(_ACTION, path)
    with ranks.together():
        if ranks.rank == 0:
            with folder.new_generation(ranks.path):
                pass


@torch.inference_mode(False)  # what is allocated here is written to again, in any mode
@torch.no_grad()
def _describe(
    ranks: AllRanks, model: Models, optimizer: Optimizers | None, extra: Any, *, as_snapshot: bool
) -> Contents:
    contents, models = Contents(), ModelState(ranks, model)
    with ranks.together():
        # It takes a second, which only a checkpoint should cost. A thread might still be at it on exit.
        importlib.import_module("gradkit.step.checkpoint.writer")
        contents.add_object([EXTRA], extra, "`extra`")
        models.save_into(contents)
        for each in optimizer_states(optimizer, models, to_load=False):
            each.save_into(contents)
        if as_snapshot:
            contents.take_snapshot(models.first_module)
    return contents


def _write(ranks: AllRanks, contents: Contents) -> None:
    from gradkit.step.checkpoint import writer

    entries: dict[str, list[Version]] = {}  # on rank 0
    with ranks.together():
        pieces, blobs = contents.hashed()
        planner = writer.BlobPlanner(blobs)

    def share_out(offers: list[Any]) -> list[Any]:
        entries.update(merged([theirs for theirs, _ in offers]))
        return writer.share_out_blobs(generation, entries, [theirs for _, theirs in offers])

    def write() -> dict[str, writer.Written]:
        with folder.naming_rivals(generation):
            return writer.write_blobs(generation, own_plan, planner)

    def complete(by_rank: list[dict[str, writer.Written]]) -> None:
        written = {name: each for theirs in by_rank for name, each in theirs.items()}
        with folder.naming_rivals(generation):
            folder.switch_to(generation, writer.write_index(generation, ranks.size, entries, written))
        held.close()  # so that no rank goes on before the old generation is gone

    with contextlib.ExitStack() as held:
        generation = ranks.on_first(lambda: held.enter_context(folder.new_generation(ranks.path)))
        own_plan = ranks.share_out(lambda: (pieces, planner.create_local_plan()), share_out)
        ranks.combine(write, complete)
    forget_failures([ranks.path])  # this save would have replaced that one
