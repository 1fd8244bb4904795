"""The stage protocol, and running stages in order."""

import functools
import weakref
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack
from typing import Any, Protocol

import torch
from torch import Tensor

from gradkit.clip.internal import ClipWitness
from gradkit.core import ArgumentError, StateError
from gradkit.core.internal import profiled
from gradkit.step.gradients import Gradients
from gradkit.step.running_step import StepGradients, is_foreign
from gradkit.step.state.description import STAGE_PREFIX, Entry, Extent
from gradkit.step.views import AfterUpdate, Declared, ShardView
from gradkit.step.weights import Weights


class _AfterUpdate(Protocol):
    def after_update(self, shards: list[ShardView]) -> object: ...


Stage = Callable[[Gradients], object] | _AfterUpdate
"""Any callable `stage(grads)`, or an object with `after_update`. It may have:

- `prepare(grads)`, run before all stages, to say what it will ask for;
- `after_update(shards)`, run on each batch between its update and its gather;
- `after_step(skipped)`, run when the step is done;
- `discard()`, run when `zero_grad()` drops pending gradients;
- `nothing_to_discard()`, run when it finds none on this rank;
- `state_dict()` and `load_state_dict(state)`, with the same plain data on every rank;
- `bind_weights(weights)`, run when an optimizer takes the stage;
- `element_state`, a dict from names to dtypes, and `starts_as_weight`, some of those names;
- `whole_matrices`, `needs_old_weights`, `sees_unused` or `needs_norms_around_reduction`, set to True;
- `clips = True` or `unscales = True`, which place the reported norm between the two kinds;
- `needs_true_norm = True`, which refuses any other place for the stage, and a clip before the step;
- `hides_inf = True` or `looks_for_inf = True`, which refuse the first kind before the second.
"""

# A stage with any of these keeps something from one step to the next, and so serves one optimizer.
_LASTING = ("state_dict", "after_step", "bind_weights")
_holders = weakref.WeakValueDictionary[int, "StageSequence"]()  # by the id of such a stage


class StageSequence:
    def __init__(self, stages: Iterable[Stage]) -> None:
        self.stages = tuple(stages)
        for stage in self.stages:
            if not (callable(stage) or hasattr(stage, "after_update")) or isinstance(stage, type):
                raise ArgumentError(
                    f"{stage!r} is not a stage. Pass instances, such as ClipNorm(1.0), or functions."
                )
        clips, unscales, judges = map(self._places_of, ("clips", "unscales", "needs_true_norm"))
        self._check_order(unscales, clips, "{0} would clip gradients that {1} has not yet unscaled.")
        self._check_order(unscales, judges, "{0} would judge a norm that {1} has not yet unscaled.")
        self._check_order(judges, clips, "{1} would judge a norm that {0} has already clipped.")
        lookers = self._places_of("looks_for_inf")
        self._check_order(lookers, self._places_of("hides_inf"), "{0} would hide an inf from {1}.")
        self._lasting = [stage for stage in self.stages if any(hasattr(stage, name) for name in _LASTING)]
        for index, stage in enumerate(self._lasting):
            if any(stage is other for other in self._lasting[:index]):
                raise ArgumentError(f"One {type(stage).__name__} is listed twice. List it once, or make two.")
        self._lookers = [type(self.stages[index]).__name__ for index in lookers]
        self._judges = [type(self.stages[index]).__name__ for index in judges]
        self._unscalers = [type(self.stages[index]).__name__ for index in unscales]
        self._witness: ClipWitness | None = None
        self.measures_contributions = bool(self._places_of("needs_norms_around_reduction"))
        self.may_defer_factor = not (self.measures_contributions or any(map(is_foreign, self.stages)))
        self.clip = bool(clips)
        self._norm_before = clips[0] if clips else unscales[-1] + 1 if unscales else 0
        self._labels = [f"stage/{getattr(s, '__name__', type(s).__name__)}" for s in self.stages]
        keys = {id(stage): key for key, stage in self._keyed("element_state").items()}
        self._declared = [_declared_by(stage, keys.get(id(stage))) for stage in self.stages]
        self.entries = dict(entry for declared in self._declared for entry in declared.values())
        self._after_update = [
            AfterUpdate(
                functools.partial(_call_in_range, label, stage.after_update),
                declared,
                getattr(stage, "needs_old_weights", False),
                getattr(stage, "sees_unused", False),
            )
            for stage, declared, label in zip(self.stages, self._declared, self._labels, strict=True)
            if hasattr(stage, "after_update")
        ]
        self.keep_state = bool(self._keyed("state_dict"))
        self.needing_matrices = [type(s).__name__ for s in self.stages if getattr(s, "whole_matrices", False)]

    def watch_for_clips(self, parameters: Iterable[Tensor]) -> None:
        if self._judges or self._unscalers or self._lookers:
            self._witness = ClipWitness(parameters)

    def run(self, grads: StepGradients) -> None:
        if self._witness and (self._witness.has_seen or grads.were_clipped):
            self._check_early_clip(by_value=self._witness.has_seen_clamp or grads.were_clamped)
        if self.measures_contributions:
            grads.expect_norms_around_reduction()
        for prepare, declared, label in self._hooks("prepare"):
            with profiled(label):
                grads.run(prepare, declared)
        for index, (stage, declared) in enumerate(zip(self.stages, self._declared, strict=True)):
            if index == self._norm_before:
                grads.mark_grad_norm()
            if callable(stage):
                with profiled(self._labels[index]):
                    grads.run(stage, declared)
        if self._norm_before == len(self.stages):
            grads.mark_grad_norm()

    def update(self, grads: StepGradients) -> None:
        grads.update(self._after_update)

    def bind(self, optimizer: object) -> None:
        """The last optimizer to take a stage has it, so a script may build a new one for its next phase."""
        _holders.update(dict.fromkeys(map(id, self._lasting), self))
        for bind_weights, declared, _ in self._hooks("bind_weights"):
            bind_weights(Weights(optimizer, declared))

    def release(self) -> None:
        for stage in self._lasting:
            if _holders.get(id(stage)) is self:
                del _holders[id(stage)]

    def check_own(self, optimizer: Callable[[], object]) -> None:
        """It takes back the stages of an optimizer that is gone."""
        holders = [_holders.get(id(stage)) for stage in self._lasting]
        for stage, holder in zip(self._lasting, holders, strict=True):
            if holder not in (None, self):
                raise StateError(
                    f"This optimizer's {type(stage).__name__} is also a stage of a later one, and would mix "
                    "up their steps. Make them the groups of one optimizer, or give each stages of its own. "
                    "To scale a loss that they share, use torch.amp.GradScaler."
                )
        if None in holders:
            self.bind(optimizer())

    def after_step(self, skipped: Tensor) -> None:
        """The step is done, so every stage hears of it even if one of them raises."""
        self._forget_clips()
        with ExitStack() as calls:
            for after_step, _, label in reversed(self._hooks("after_step")):
                calls.callback(_call_in_range, label, after_step, skipped)

    def discard(self, had_gradients: bool = True) -> None:
        self._forget_clips()
        for discard, _, _ in self._hooks("discard" if had_gradients else "nothing_to_discard"):
            discard()

    def state_dict(self) -> dict[str, Any]:
        return {key: stage.state_dict() for key, stage in self._keyed("state_dict").items()}

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        """A new stage starts afresh. State that no stage takes would be lost, so it is refused."""
        stateful = self._keyed("state_dict")
        if lost := sorted(saved.keys() - stateful.keys()):
            raise ArgumentError(
                f"The saved state has the stages {lost}, and this one only {sorted(stateful)}. Add them."
            )
        for key, state in saved.items():
            stateful[key].load_state_dict(state)

    def _check_early_clip(self, by_value: bool) -> None:
        if self._judges:
            stage = self._judges[0]
            problem = "would judge a norm that a clipping function has already clipped"
        elif self._unscalers:
            stage = self._unscalers[-1]
            problem = "would unscale gradients that a clipping function has clipped"
        elif by_value:
            stage, problem = self._lookers[0], "would miss an inf that a clip by value has hidden"
        else:
            return
        raise StateError(
            f"{stage} {problem}. Replace that call by a stage, such as "
            f"{'ClipValue' if by_value else 'ClipNorm'}, after {stage}. To only read the norm, call "
            "gradkit.norms.grad_norm."
        )

    def _forget_clips(self) -> None:
        if self._witness:
            self._witness.has_seen = self._witness.has_seen_clamp = False

    def _keyed(self, having: str) -> dict[str, Any]:
        """Keyed by class, not by position, so that stages can be added and moved between runs."""
        keyed: dict[str, Any] = {}
        for stage in self.stages:
            if hasattr(stage, having):
                name = type(stage).__name__
                keyed[f"{name}.{sum(type(other).__name__ == name for other in keyed.values())}"] = stage
        return keyed

    def _hooks(self, method: str) -> list[tuple[Any, Declared, str]]:
        rows = zip(self.stages, self._declared, self._labels, strict=True)
        return [(getattr(s, method), declared, label) for s, declared, label in rows if hasattr(s, method)]

    def _places_of(self, flag: str) -> list[int]:
        return [index for index, stage in enumerate(self.stages) if getattr(stage, flag, False)]

    def _check_order(self, first: list[int], then: list[int], problem: str) -> None:
        if first and then and first[-1] > then[0]:
            early, late = (type(self.stages[index]).__name__ for index in (then[0], first[-1]))
            raise ArgumentError(f"{problem.format(early, late)} Put {late} first.")


def _call_in_range(label: str, hook: Callable[[Any], object], argument: object) -> None:
    with profiled(label):
        hook(argument)


def _declared_by(stage: Stage, key: str | None) -> Declared:
    dtypes = getattr(stage, "element_state", {})
    if not (
        isinstance(dtypes, Mapping)
        and all(isinstance(dtype, torch.dtype | None) for dtype in dtypes.values())
    ):
        raise ArgumentError(
            f"The element_state of {type(stage).__name__} must map names to dtypes, as "
            "{'average': torch.float32} does."
        )
    copies = set(getattr(stage, "starts_as_weight", ()))
    if not copies <= dtypes.keys():
        raise ArgumentError(
            f"The starts_as_weight of {type(stage).__name__} must list names of its element_state."
        )
    return {
        name: (f"{STAGE_PREFIX}{key}.{name}", Entry(Extent.ELEMENT, dtype, starts_as_weight=name in copies))
        for name, dtype in dtypes.items()
    }
