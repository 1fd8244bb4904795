"""The stage protocol, and running stages in order."""

from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack
from typing import Any

from torch import Tensor

from gradkit.core import ArgumentError
from gradkit.step.gradients import Gradients, StepGradients

Stage = Callable[[Gradients], object]
"""Any callable `stage(grads)`. It may also have:

- `prepare(grads)`, run before all stages, to say what it will ask for;
- `after_step(skipped)`, run after the update;
- `discard()`, run when `zero_grad()` drops pending gradients;
- `state_dict()` and `load_state_dict(state)`, with the same plain data on every rank;
- `clips = True` or `unscales = True`, which place the reported norm between the two kinds.
"""


class StageSequence:
    def __init__(self, stages: Iterable[Stage]) -> None:
        self.stages = tuple(stages)
        for stage in self.stages:
            if not callable(stage) or isinstance(stage, type):
                raise ArgumentError(
                    f"{stage!r} is not a stage. Pass instances, such as ClipNorm(1.0), or functions."
                )
        clips = [index for index, stage in enumerate(self.stages) if getattr(stage, "clips", False)]
        unscales = [index for index, stage in enumerate(self.stages) if getattr(stage, "unscales", False)]
        if clips and unscales and unscales[-1] > clips[0]:
            late, clip = (type(self.stages[index]).__name__ for index in (unscales[-1], clips[0]))
            raise ArgumentError(
                f"{clip} would clip gradients that {late} has not yet unscaled. Put {late} first."
            )
        self._norm_before = clips[0] if clips else unscales[-1] + 1 if unscales else 0

    def run(self, grads: StepGradients) -> None:
        self._call("prepare", grads)
        for stage in self.stages[: self._norm_before]:
            stage(grads)
            grads.end_stage()
        grads.mark_grad_norm()
        for stage in self.stages[self._norm_before :]:
            stage(grads)
            grads.end_stage()

    def after_step(self, skipped: Tensor) -> None:
        """The step is done, so every stage hears of it even if one of them raises."""
        with ExitStack() as calls:
            for stage in reversed(self.stages):
                if hasattr(stage, "after_step"):
                    calls.callback(stage.after_step, skipped)

    def discard(self) -> None:
        self._call("discard")

    def state_dict(self) -> dict[str, Any]:
        return {key: stage.state_dict() for key, stage in self._stateful().items()}

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        """A new stage starts afresh. State that no stage takes would be lost, so it is refused."""
        stateful = self._stateful()
        if lost := sorted(saved.keys() - stateful.keys()):
            raise ArgumentError(
                f"The saved state has the stages {lost}, and this one only {sorted(stateful)}. Add them."
            )
        for key, state in saved.items():
            stateful[key].load_state_dict(state)

    def _stateful(self) -> dict[str, Any]:
        """Keyed by class, not by position, so that stages can be added and moved between runs."""
        keyed: dict[str, Any] = {}
        for stage in self.stages:
            if hasattr(stage, "state_dict"):
                name = type(stage).__name__
                keyed[f"{name}.{sum(type(other).__name__ == name for other in keyed.values())}"] = stage
        return keyed

    def _call(self, method: str, *arguments: object) -> None:
        for stage in self.stages:
            if hasattr(stage, method):
                getattr(stage, method)(*arguments)
