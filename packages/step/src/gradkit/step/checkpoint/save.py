"""Saving: describe, agree on who writes what, write a new generation, and switch to it."""

import os
from typing import Any

from gradkit.core import CheckpointError
from gradkit.step.checkpoint import folder
from gradkit.step.checkpoint.all_ranks import AllRanks
from gradkit.step.checkpoint.contents import Contents
from gradkit.step.checkpoint.index import EXTRA
from gradkit.step.checkpoint.models import Models, ModelState
from gradkit.step.checkpoint.optimizers import Optimizers, optimizer_states
from gradkit.step.checkpoint.plan import assign_writers, merge_claims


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
    ranks = AllRanks("save a checkpoint to", path)
    contents = _describe(ranks, model, optimizer, extra)
    generation = ranks.on_first(lambda: folder.begin_generation(ranks.path))
    try:
        index_sha256 = _write(ranks, generation, contents)
    except CheckpointError:
        if ranks.rank == 0:
            folder.sweep(ranks.path)
        raise
    ranks.on_first(lambda: folder.switch_to(ranks.path, folder.Pointer(generation, index_sha256)))
    ranks.on_first(lambda: folder.sweep(ranks.path))


def check_can_save(path: str | os.PathLike[str]) -> None:
    """Claims the folder as a save would, and raises if that fails. A checkpoint there stays as it is."""
    ranks = AllRanks("save a checkpoint to", path)
    ranks.on_first(lambda: (ranks.path / folder.begin_generation(ranks.path)).rmdir())


def _describe(ranks: AllRanks, model: Models, optimizer: Optimizers | None, extra: Any) -> Contents:
    contents = Contents()
    with ranks.together():
        contents.add_object([EXTRA], extra, "`extra`")
        models = ModelState(model)
    shards = ranks.exchange(models.shards)
    with ranks.together():
        models.locate(ranks.rank, shards)
        models.save_into(contents)
        for each in optimizer_states(optimizer, models)[0]:
            each.save_into(contents)
    return contents


def _write(ranks: AllRanks, generation: str, contents: Contents) -> str:
    claims = ranks.collect(contents.claims)
    sizes = ranks.collect({name: blob.size for name, blob in contents.blobs.items()})
    with ranks.together():
        # Importing torch.distributed.checkpoint takes a second, which only a save should cost.
        from gradkit.step.checkpoint.writer import write_blobs, write_index

        entries = merge_claims(claims)
    writers = ranks.on_first(lambda: assign_writers(entries, sizes))
    with ranks.together():
        own = [blob for name, blob in contents.blobs.items() if writers.get(name) == ranks.rank]
        written = write_blobs(ranks.path / generation, ranks.rank, own)
    written = {name: each for theirs in ranks.collect(written) for name, each in theirs.items()}
    return ranks.on_first(lambda: write_index(ranks.path / generation, ranks.size, entries, written))
