"""Loading: check all, let users' code refuse, and only then read the weights and state into their places.

So a bad checkpoint changes nothing, although no rank holds anything twice.
"""

import contextlib
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

import torch

from gradkit.core import CheckpointError
from gradkit.step.checkpoint import folder
from gradkit.step.checkpoint.all_ranks import AllRanks
from gradkit.step.checkpoint.background import forget_failures
from gradkit.step.checkpoint.index import EXTRA
from gradkit.step.checkpoint.models import MODEL, Models, ModelState, listed
from gradkit.step.checkpoint.optimizers import Optimizers, OptimizerState, optimizer_states
from gradkit.step.checkpoint.reader import Reader

_ATTEMPTS = 5  # against another job's saves, where no lock can keep them off the generation that is read


def load_checkpoint(
    path: str | os.PathLike[str],
    model: Models,
    optimizer: Optimizers | None,
    *,
    if_ranks_differed: Literal["refuse", "first"] = "refuse",
) -> Any:
    """Loads what `save_checkpoint` saved, on any number of ranks, and returns its `extra`.

    Every rank calls it. With `optimizer=None` it loads only the model. Pending gradients are discarded.

    Args:
        if_ranks_differed: As many ranks as saved it each get their own `extra`, module buffers and options.
            Where those differed, another number is refused, or with "first" gets the first rank's.

    Raises:
        CheckpointError: On every rank, if any fails. A bad checkpoint changes nothing.
            It is also a `FileNotFoundError` if no save to `path` ever completed, and only then.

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
    with ranks.together():
        if causes := forget_failures([ranks.path]):
            raise CheckpointError(
                "The last async_save_checkpoint to it failed, and no rank asked its future. This call "
                f"did nothing. Repeat it to load what was there before. The failure was: {causes[0]}"
            )
        if if_ranks_differed not in ("refuse", "first"):
            raise CheckpointError(f"if_ranks_differed is 'refuse' or 'first', not {if_ranks_differed!r}.")
    load = _Load(ranks, model, optimizer, takes_first=if_ranks_differed == "first")
    # Tensors made under inference_mode could not be updated by the steps that follow.
    with torch.inference_mode(False), torch.no_grad():
        try:
            return load.current()
        except CheckpointError as error:
            if not load.has_committed:
                raise
            raise CheckpointError(
                f"{error} That happened after the checkpoint had passed its checks, so model and optimizer "
                "are partly loaded. Load again before using them."
            ) from error


class _Load:
    def __init__(
        self, ranks: AllRanks, model: Models, optimizer: Optimizers | None, takes_first: bool
    ) -> None:
        self._ranks, self._model, self._optimizer, self._takes_first = ranks, model, optimizer, takes_first
        self.has_committed = False

    def current(self) -> Any:
        ranks = self._ranks

        def find() -> tuple[Path, str]:
            return held.enter_context(folder.current_generation(ranks.path))

        with contextlib.ExitStack() as held:
            found = ranks.on_first(find)
            for _ in range(_ATTEMPTS):
                try:
                    return self._generation(*found)
                except CheckpointError:
                    tried, found = found, ranks.on_first(find)
                    if found == tried:
                        raise
        raise CheckpointError(
            f"Another job replaced the checkpoint at {ranks.path} {_ATTEMPTS} times while it was being "
            "loaded. Try again, or have that job save less often or to a new folder each time."
        )

    def _generation(self, generation: Path, index_sha256: str) -> Any:
        ranks = self._ranks
        models = ModelState(ranks, self._model)
        with ranks.together():
            reader = Reader(generation, index_sha256, ranks.rank, ranks.size, self._takes_first)
            if ranks.rank == 0:
                reader.check_files()
        with ranks.together():
            optimizers = optimizer_states(self._optimizer, models, to_load=True)
        extra = self._check_and_begin(reader, models, optimizers)
        self.has_committed = True
        with ranks.together():
            if models.loads_in_place:
                with models.writable():
                    weights = models.read_in_place(reader)
                    for each in optimizers:
                        each.convert_weights(reader, weights)
            for each in optimizers:
                each.read_state(reader)
        with ranks.together():
            for each in optimizers:
                each.optimizer.zero_grad()
            models.discard_gradients()
            models.follow_first_rank()
        return extra

    def _check_and_begin(
        self, reader: Reader, models: ModelState, optimizers: Sequence[OptimizerState]
    ) -> Any:
        """Returns `extra`. All that can be refused happens here, and the old state goes with this call."""
        ranks = self._ranks
        with ranks.together():
            weights = models.read(reader, "meta" if models.loads_in_place else "cpu")
            settings = {each: each.read_settings(reader) for each in optimizers}
            for each in optimizers:
                each.convert_weights(reader, weights)
            extra = reader.read_object(EXTRA, reader.version(EXTRA, or_first=True))
        taken = {*models.values, *(key for each in optimizers for key in each.group_keys)}
        wanted = taken, models.scopes, {each.scope for each in optimizers}
        ranks.combine(lambda: wanted, lambda by_rank: _check_nothing_is_lost(reader, by_rank))
        with ranks.together():
            if models.loads_in_place:
                models.check_writable()
            of_models = [] if models.loads_in_place else [(models, weights, models.snapshot())]
            of_optimizers = [(each, new, each.snapshot()) for each, new in settings.items()]
        # The models first, so that their failure costs no residuals.
        _install(ranks, of_models, of_optimizers)
        return extra


def _check_nothing_is_lost(reader: Reader, by_rank: Sequence[tuple[set[str], set[str], set[str]]]) -> None:
    """Some rank must take each saved value, except those of models and optimizers that a dict leaves out."""
    taken, model_scopes, optimizer_scopes = (set[str]().union(*sets) for sets in zip(*by_rank, strict=True))
    left_out = _of_labels_left_out(reader, taken, model_scopes)
    left = reader.index.entries.keys() - taken - left_out
    if lost := [key for key in left if key.startswith(tuple(model_scopes))]:
        raise CheckpointError(f"No rank's model has {listed(lost)}. Load it into the model that saved it.")
    left -= {f"{scope}{key.removeprefix(MODEL)}/group" for scope in optimizer_scopes for key in left_out}
    scopes = tuple(scope + model.removeprefix(MODEL) for scope in optimizer_scopes for model in model_scopes)
    if lost := [k.removesuffix("/group") for k in left if k.startswith(scopes) and k.endswith("/group")]:
        raise CheckpointError(
            f"No rank's optimizer takes {listed(lost)}. Train the parameters that were trained then, or pass "
            "optimizer=None to load only the weights."
        )


def _of_labels_left_out(reader: Reader, taken: set[str], model_scopes: set[str]) -> set[str]:
    """By their prefix alone, the keys of a label "model.ema" would seem to belong to the label "model"."""
    if MODEL in model_scopes:
        return set()
    by_label: dict[str, set[str]] = {}
    for set_up in reader.set_ups():
        for label, keys in set_up["labels"].items():
            by_label.setdefault(f"{MODEL}{label}.", set()).update(keys)
    left_out = (keys for scope, keys in by_label.items() if scope not in model_scopes and not keys & taken)
    return set[str]().union(*left_out)


def _install(ranks: AllRanks, *phases: Sequence[tuple[Any, Any, Any]]) -> None:
    """A user's hook, stage or `set_extra_state` can still refuse. Then every rank puts back what it had.

    A phase lists models or optimizers, each with what it is to get and with its snapshot.
    """
    touched = []
    try:
        for phase in phases:
            with ranks.together():
                for target, new, old in phase:
                    touched.append((target, old))
                    target.install(new)
    except CheckpointError:
        for target, old in touched:
            with contextlib.suppress(Exception):  # a hook that always raises must not stop the rest
                target.install(old)
        raise
