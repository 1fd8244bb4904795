"""The stage protocol, and running stages in order."""

import functools
import weakref
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack
from typing import Any, NamedTuple, Protocol, TypeVar

import torch
from torch import Tensor

from gradkit.clip.internal import ClipDetector
from gradkit.core import ArgumentError, StateError
from gradkit.core.internal import profiled
from gradkit.step.engine.after_update import AfterUpdate
from gradkit.step.engine.gradients import Gradients, StepGradients
from gradkit.step.engine.plan import Plan
from gradkit.step.engine.views import Declared, ShardView
from gradkit.step.engine.weights import Weights
from gradkit.step.shards.description import STAGE_PREFIX, Entry, Extent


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
- `elementwise = True`, with which `after_update` gets offloaded state in pieces, as it passes the device;
- `clips = True` or `unscales = True`, which place the reported norm between the two kinds;
- `needs_true_norm = True`, which refuses any other place for the stage, and a clip before the step;
- `hides_inf = True` or `looks_for_inf = True`, which refuse the first kind before the second.
"""

T = TypeVar("T")

# Stages with the first mark stand before those with the second.
_ORDERS = (
    ("unscales", "clips", "{early} would clip gradients that {late} has not yet unscaled."),
    ("unscales", "needs_true_norm", "{early} would judge a norm that {late} has not yet unscaled."),
    ("needs_true_norm", "clips", "{late} would judge a norm that {early} has already clipped."),
    ("looks_for_inf", "hides_inf", "{early} would hide an inf from {late}."),
)
# A stage with any of these keeps something from one step to the next, and so serves one optimizer.
_LASTING = ("state_dict", "after_step", "bind_weights")
_holders = weakref.WeakValueDictionary[int, "StageSequence"]()  # by the id of such a stage

_asking: set[type] = set()


def asks_before_writing(kind: type[T]) -> type[T]:
    """Marks a stage that reaches the gradients only through `Gradients`, so nothing need watch `.grad`.

    A subclass does not inherit the mark, since it may do otherwise.
    """
    _asking.add(kind)
    return kind


class _Listed(NamedTuple):
    stage: Any
    declared: Declared
    label: str  # in the profiler
    may_write_unasked: bool


class StageSequence:
    def __init__(self, stages: Iterable[Stage]) -> None:
        self.stages = tuple(stages)
        for stage in self.stages:
            if not (callable(stage) or hasattr(stage, "after_update")) or isinstance(stage, type):
                raise ArgumentError(
                    f"{stage!r} is not a stage. Pass instances, such as ClipNorm(1.0), or functions."
                )
        for first, then, problem in _ORDERS:
            firsts, thens = self._places_of(first), self._places_of(then)
            if firsts and thens and firsts[-1] > thens[0]:
                early, late = self._names_of(then)[0], self._names_of(first)[-1]
                raise ArgumentError(f"{problem.format(early=early, late=late)} Put {late} first.")
        self._lasting = [stage for stage in self.stages if any(hasattr(stage, name) for name in _LASTING)]
        for index, stage in enumerate(self._lasting):
            if any(stage is other for other in self._lasting[:index]):
                raise ArgumentError(f"One {type(stage).__name__} is listed twice. List it once, or make two.")
        keys = {id(stage): key for key, stage in self._keyed("element_state").items()}
        self._listed = [
            _Listed(
                stage,
                _declared_by(stage, keys.get(id(stage))),
                f"stage/{getattr(stage, '__name__', type(stage).__name__)}",
                type(stage) not in _asking,
            )
            for stage in self.stages
        ]
        self.entries = dict(entry for listed in self._listed for entry in listed.declared.values())
        self.after_update = [
            AfterUpdate(
                functools.partial(_call_in_range, label, stage.after_update),
                declared,
                getattr(stage, "needs_old_weights", False),
                getattr(stage, "sees_unused", False),
                getattr(stage, "elementwise", False),
            )
            for stage, declared, label, _ in self._having("after_update")
        ]
        self.keep_state = bool(self._having("state_dict"))
        self.needing_matrices = self._names_of("whole_matrices")
        self.measures_contributions = bool(self._places_of("needs_norms_around_reduction"))
        are_asking = not any(listed.may_write_unasked for listed in self._listed)
        self.may_defer_factor = are_asking and not self.measures_contributions
        clips, unscales = self._places_of("clips"), self._places_of("unscales")
        self.clip = bool(clips)
        self._norm_before = clips[0] if clips else max(unscales, default=-1) + 1
        self._early_clips: ClipDetector | None = None

    def watch_for_clips(self, parameters: Iterable[Tensor]) -> None:
        if any(map(self._places_of, ("needs_true_norm", "unscales", "looks_for_inf"))):
            self._early_clips = ClipDetector(parameters)

    def check_not_clipped(self, plan: Plan) -> None:
        """Refuses a clip before the step, by our functions or through `.grad`, if a stage must come first."""
        clips, buffered = self._early_clips, plan.numbers.items()
        if clips is None or not (clips.has_seen or any(each.was_clipped(own) for each, own in buffered)):
            return
        by_value = clips.has_seen_clamp or any(each.was_clamped(own) for each, own in buffered)
        if judges := self._names_of("needs_true_norm"):
            stage, problem = judges[0], "would judge a norm that a clipping function has already clipped"
        elif unscalers := self._names_of("unscales"):
            stage, problem = unscalers[-1], "would unscale gradients that a clipping function has clipped"
        elif by_value:
            stage = self._names_of("looks_for_inf")[0]
            problem = "would miss an inf that a clip by value has hidden"
        else:
            return
        raise StateError(
            f"{stage} {problem}. Replace that call by a stage, such as "
            f"{'ClipValue' if by_value else 'ClipNorm'}, after {stage}. To only read the norm, call "
            "gradkit.norms.grad_norm."
        )

    def run(self, grads: StepGradients) -> None:
        if self.measures_contributions:
            grads.expect_norms_around_reduction()
        for stage, declared, label, may_write_unasked in self._having("prepare"):
            with profiled(label):
                grads.run(stage.prepare, declared, may_write_unasked)
        for index, (stage, declared, label, may_write_unasked) in enumerate(self._listed):
            if index == self._norm_before:
                grads.mark_grad_norm()
            if callable(stage):
                with profiled(label):
                    grads.run(stage, declared, may_write_unasked)
        if self._norm_before == len(self.stages):
            grads.mark_grad_norm()

    def bind(self, optimizer: object) -> None:
        """The last optimizer to take a stage has it, so a script may build a new one for its next phase."""
        _holders.update(dict.fromkeys(map(id, self._lasting), self))
        for listed in self._having("bind_weights"):
            listed.stage.bind_weights(Weights(optimizer, listed.declared))

    def release(self) -> None:
        for stage in self._lasting:
            if _holders.get(id(stage)) is self:
                del _holders[id(stage)]

    def check_own(self, optimizer: object) -> None:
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
            self.bind(optimizer)

    def after_step(self, skipped: Tensor) -> None:
        """The step is done, so every stage hears of it even if one of them raises."""
        self._forget_clips()
        with ExitStack() as calls:
            for listed in reversed(self._having("after_step")):
                calls.callback(_call_in_range, listed.label, listed.stage.after_step, skipped)

    def discard(self, had_gradients: bool = True) -> None:
        self._forget_clips()
        method = "discard" if had_gradients else "nothing_to_discard"
        for listed in self._having(method):
            getattr(listed.stage, method)()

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

    def _forget_clips(self) -> None:
        if self._early_clips:
            self._early_clips.has_seen = self._early_clips.has_seen_clamp = False

    def _keyed(self, having: str) -> dict[str, Any]:
        """Keyed by class, not by position, so that stages can be added and moved between runs."""
        keyed: dict[str, Any] = {}
        for stage in self.stages:
            if hasattr(stage, having):
                name = type(stage).__name__
                keyed[f"{name}.{sum(type(other).__name__ == name for other in keyed.values())}"] = stage
        return keyed

    def _having(self, method: str) -> list[_Listed]:
        return [listed for listed in self._listed if hasattr(listed.stage, method)]

    def _places_of(self, flag: str) -> list[int]:
        return [index for index, stage in enumerate(self.stages) if getattr(stage, flag, False)]

    def _names_of(self, flag: str) -> list[str]:
        return [type(self.stages[index]).__name__ for index in self._places_of(flag)]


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
