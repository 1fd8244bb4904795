"""Loading: read into copies, agree that all went well, and only then install."""

import contextlib
import os
import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from gradkit.core import CheckpointError
from gradkit.step.checkpoint import folder
from gradkit.step.checkpoint.all_ranks import AllRanks
from gradkit.step.checkpoint.errors import listed
from gradkit.step.checkpoint.index import EXTRA, INDEX
from gradkit.step.checkpoint.locks import locked
from gradkit.step.checkpoint.models import MODEL, Models, ModelState, located_models
from gradkit.step.checkpoint.optimizers import Optimizers, OptimizerState, optimizer_states
from gradkit.step.checkpoint.reader import Reader

_ATTEMPTS = 5  # against another job's saves, where no lock can keep them off the generation that is read


class _Loaded(NamedTuple):
    models: ModelState
    optimizers: list[OptimizerState]
    new: list[Any]  # for the models and for each optimizer
    old: list[Any]
    extra: Any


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
    # Tensors made under inference_mode could not be updated by the steps that follow.
    with torch.inference_mode(False), torch.no_grad():
        loaded = _read_current(ranks, model, optimizer)
        _install(ranks, [loaded.models, *loaded.optimizers], loaded.new, loaded.old)
        with ranks.together():
            for each in loaded.optimizers:
                each.optimizer.zero_grad()
            loaded.models.discard_gradients()
    return loaded.extra


def _read_current(ranks: AllRanks, model: Models, optimizer: Optimizers | None) -> _Loaded:
    def current() -> tuple[str, str]:
        generation, index_sha256 = folder.current_generation(ranks.path)
        held.enter_context(locked(ranks.path / generation / INDEX, shared=True))
        return generation, index_sha256

    with contextlib.ExitStack() as held:
        pointer = ranks.on_first(current)
        for _ in range(_ATTEMPTS):
            try:
                return _read(ranks, *pointer, model, optimizer)
            except CheckpointError:
                tried, pointer = pointer, ranks.on_first(current)
                if pointer == tried:
                    raise
    raise CheckpointError(
        f"Another job replaced the checkpoint at {ranks.path} {_ATTEMPTS} times while it was being loaded. "
        "Try again, or have that job save less often or to a new folder each time."
    )


def _read(
    ranks: AllRanks, generation: str, index_sha256: str, model: Models, optimizer: Optimizers | None
) -> _Loaded:
    models = located_models(ranks, model)
    with ranks.together():
        reader = Reader(ranks.path / generation, index_sha256, ranks.rank, ranks.size)
        if ranks.rank == 0:
            reader.check_files()
    with ranks.together():
        optimizers, scopes = optimizer_states(optimizer, models, to_load=True)
        weights = models.read(reader)
        new = [weights, *(each.read(reader) for each in optimizers)]
        for each in optimizers:
            each.convert_weights(reader, weights)
        extra = reader.read_object(EXTRA, reader.version(EXTRA, or_first=True))
    taken = {*models.values, *(key for each in optimizers for key in each.group_keys)}
    ranks.combine(
        lambda: (taken, models.scopes, scopes), lambda wishes: _check_nothing_is_lost(reader, wishes)
    )
    with ranks.together():
        if models.taken_from_first:
            warnings.warn(
                f"{listed(models.taken_from_first)} differed between the {reader.index.ranks} ranks that "
                "saved them. This rank takes the first one's.",
                stacklevel=4,
            )
        old = [models.snapshot(), *(each.snapshot() for each in optimizers)]
    return _Loaded(models, optimizers, new, old, extra)


def _check_nothing_is_lost(reader: Reader, wishes: Sequence[tuple[set[str], set[str], set[str]]]) -> None:
    """Some rank must take each saved value, except those of models and optimizers that a dict leaves out."""
    taken, model_scopes, optimizer_scopes = (set[str]().union(*sets) for sets in zip(*wishes, strict=True))
    left_out = _of_labels_left_out(reader, taken, model_scopes)
    left = reader.index.entries.keys() - taken - left_out
    if lost := [key for key in left if key.startswith(tuple(model_scopes))]:
        raise CheckpointError(f"No rank's model has {listed(lost)}. Load it into the model that saved it.")
    left -= {f"{scope}{key.removeprefix(MODEL)}/group" for scope in optimizer_scopes for key in left_out}
    scopes = tuple(scope + model.removeprefix(MODEL) for scope in optimizer_scopes for model in model_scopes)
    if lost := [
        key.removesuffix("/group") for key in left if key.startswith(scopes) and key.endswith("/group")
    ]:
        raise CheckpointError(
            f"No rank's optimizer takes {listed(lost)}. Train the parameters that were trained then, or pass "
            "optimizer=None to load only the weights."
        )


def _of_labels_left_out(reader: Reader, taken: set[str], model_scopes: set[str]) -> set[str]:
    """By their prefix alone, the keys of a label "model.ema" would seem to belong to the label "model"."""
    by_label: dict[str, set[str]] = {}
    for set_up in reader.set_ups() if MODEL not in model_scopes else ():
        for label, keys in set_up["labels"].items():
            by_label.setdefault(f"{MODEL}{label}.", set()).update(keys)
    left_out = (keys for scope, keys in by_label.items() if scope not in model_scopes and not keys & taken)
    return set[str]().union(*left_out)


def _install(ranks: AllRanks, targets: Sequence[Any], loaded: Sequence[Any], before: Sequence[Any]) -> None:
    """A user's hook, stage or `set_extra_state` can still refuse. Then every rank puts back what it had."""
    touched = 0
    try:
        for_all = list(zip(targets, loaded, strict=True))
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
