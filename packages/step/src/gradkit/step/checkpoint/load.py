"""Loading: read into staging, agree that all went well, and only then install."""

import contextlib
import os
import warnings
from collections.abc import Sequence
from typing import Any

from gradkit.core import CheckpointError
from gradkit.step.checkpoint import folder
from gradkit.step.checkpoint.all_ranks import AllRanks
from gradkit.step.checkpoint.errors import listed
from gradkit.step.checkpoint.index import EXTRA
from gradkit.step.checkpoint.models import MODEL, Models, ModelState
from gradkit.step.checkpoint.optimizers import Optimizers, OptimizerState, optimizer_states
from gradkit.step.checkpoint.reader import Reader


def load_checkpoint(path: str | os.PathLike[str], model: Models, optimizer: Optimizers | None) -> Any:
    """Loads what `save_checkpoint` saved, on any number of ranks, and returns its `extra`.

    Every rank calls it. With `optimizer=None` it loads only the model. Pending gradients are discarded.
    Each rank gets its own `extra` if there are as many as saved it, and otherwise rank 0's.

    Raises:
        CheckpointError: On every rank, if any fails. Model and optimizer are then as they were. It is also a
            `FileNotFoundError` if no save to `path` ever completed, and only then.

    >>> import tempfile, torch
    >>> from gradkit.step import ComposedOptimizer, save_checkpoint
    >>> model = torch.nn.Linear(2, 2)
    >>> optimizer = ComposedOptimizer(model)
    >>> with tempfile.TemporaryDirectory() as path:
    ...     save_checkpoint(path, model, optimizer, extra={"step": 7})
    ...     load_checkpoint(path, model, optimizer)
    {'step': 7}
    """
    ranks = AllRanks("load the checkpoint at", path)
    generation, index_sha256 = ranks.on_first(lambda: folder.current_generation(ranks.path))
    with ranks.together():
        reader = Reader(ranks.path / generation, index_sha256, ranks.rank, ranks.size)
        if ranks.rank == 0:
            reader.check_files()
        models = ModelState(model)
    shards = ranks.exchange(models.shards)
    with ranks.together():
        models.locate(ranks.rank, shards)
        optimizers, scopes = optimizer_states(optimizer, models)
        weights = models.read(reader)
        staged = [weights, *(each.read(reader) for each in optimizers)]
        for each in optimizers:
            each.widen_weights(reader, weights)
        extra = reader.read_object(EXTRA, reader.version(EXTRA, or_first=True))
    taken = {*models.values, *(key for each in optimizers for key in each.group_keys)}
    wishes = ranks.collect((taken, models.scopes, scopes))
    with ranks.together():
        _check_nothing_is_lost(reader, wishes)
        if models.taken_from_first:
            warnings.warn(
                f"{listed(models.taken_from_first)} differed between the {reader.index.ranks} ranks that "
                "saved them. This rank takes the first one's.",
                stacklevel=2,
            )
        targets: list[ModelState | OptimizerState] = [models, *optimizers]
        before = [target.snapshot() for target in targets]
    _install(ranks, targets, staged, before)
    with ranks.together():
        for each in optimizers:
            each.optimizer.zero_grad()
        models.discard_gradients()
    return extra


def _check_nothing_is_lost(reader: Reader, wishes: Sequence[tuple[set[str], set[str], set[str]]]) -> None:
    """Some rank must take each saved value, except those of models and optimizers that a dict leaves out."""
    if not wishes:
        return
    taken, model_scopes, optimizer_scopes = (set[str]().union(*sets) for sets in zip(*wishes, strict=True))
    left = reader.index.entries.keys() - taken
    if lost := [key for key in left if key.startswith(tuple(model_scopes))]:
        raise CheckpointError(f"No rank's model has {listed(lost)}. Load it into the model that saved it.")
    scopes = tuple(scope + model.removeprefix(MODEL) for scope in optimizer_scopes for model in model_scopes)
    if lost := [
        key.removesuffix("/group") for key in left if key.startswith(scopes) and key.endswith("/group")
    ]:
        raise CheckpointError(
            f"No rank's optimizer takes {listed(lost)}. Train the parameters that were trained then, or pass "
            "optimizer=None to load only the weights."
        )


def _install(ranks: AllRanks, targets: Sequence[Any], staged: Sequence[Any], before: Sequence[Any]) -> None:
    """A user's hook, stage or `set_extra_state` can still refuse. Then every rank puts back what it had."""
    touched = 0
    try:
        for_all = list(zip(targets, staged, strict=True))
        for phase in (for_all[:1], for_all[1:]):  # the models first, so that their failure costs no residuals
            with ranks.together():
                for target, values in phase:
                    touched += 1
                    target.install(values)
    except CheckpointError:
        for target, values in zip(targets[:touched], before, strict=False):
            with contextlib.suppress(Exception):  # a hook that always raises must not stop the rest
                target.install(values)
        raise
