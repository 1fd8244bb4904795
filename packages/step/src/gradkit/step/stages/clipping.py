"""The clipping rules of `gradkit.clip`, as stages."""

import copy
import math
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from gradkit.clip.internal import (
    HistoryRule,
    check_real,
    checked_limit,
    clamp_,
    clip_factor,
    clip_units_,
    take_back_if,
)
from gradkit.core import ArgumentError
from gradkit.core.internal import Gradient
from gradkit.norms.internal import checked_order
from gradkit.step.engine.gradients import Gradients
from gradkit.step.engine.sequence import asks_before_writing


@asks_before_writing
class ClipNorm:
    """Scales by `min(1, max_norm / (norm + 1e-6))`. It costs no pass: the update applies the factor."""

    clips = True

    def __init__(self, max_norm: float, norm_type: float | str = 2.0) -> None:
        self.max_norm, self.norm_type = checked_limit("max_norm", max_norm), checked_order(norm_type)

    def prepare(self, grads: Gradients) -> None:
        grads.expect_norm(self.norm_type)

    def __call__(self, grads: Gradients) -> None:
        grads.scale(clip_factor(grads.norm(self.norm_type, dtype=torch.float64), self.max_norm))


@asks_before_writing
class ClipAdaptive:
    """As `ClipNorm`, with the threshold of an `AutoClip` or `ZClip`. Reports "clip_threshold".

    A step that is skipped, or raises before its end, stays out of the history.
    """

    clips = True
    _before: HistoryRule | None = None  # the rule without the step that is under way

    def __init__(self, rule: HistoryRule, norm_type: float | str = 2.0) -> None:
        if not isinstance(rule, HistoryRule):
            raise ArgumentError(f"ClipAdaptive takes an AutoClip() or a ZClip(), not {rule!r}.")
        self.rule, self.norm_type = rule, checked_order(norm_type)

    def prepare(self, grads: Gradients) -> None:
        grads.expect_norm(self.norm_type)

    def __call__(self, grads: Gradients) -> None:
        norm = grads.norm(self.norm_type, dtype=torch.float64)
        before = copy.copy(self.rule)  # enough, since `threshold` writes to none of its tensors
        threshold = self.rule.threshold(norm.masked_fill(grads.skipping, math.nan))
        self._before = before
        grads.scale(clip_factor(norm, threshold))
        grads.report("clip_threshold", threshold)

    def after_step(self, skipped: Tensor) -> None:
        before, self._before = self._before, None
        if before is not None:
            take_back_if(skipped, self.rule, before)

    def discard(self) -> None:
        before, self._before = self._before, None
        if before is not None:
            self.rule.load_state_dict(before.state_dict())

    def state_dict(self) -> dict[str, Any]:
        return self.rule.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.rule.load_state_dict(state)


@asks_before_writing
class ClipValue:
    """Clamps each element to `[-clip_value, clip_value]`. That hides an inf, so it stands after skips."""

    clips = hides_inf = True

    def __init__(self, clip_value: float) -> None:
        self.clip_value = checked_limit("clip_value", clip_value)

    def __call__(self, grads: Gradients) -> None:
        shards = _every_gradient(grads)
        check_real(shards)
        clamp_([shard.local for shard in shards if shard.local is not None], self.clip_value)


@asks_before_writing
class ClipUnitwise:
    """AGC, as `gradkit.clip.clip_grad_unitwise_`, on all parameters but those of `exclude`."""

    clips = True

    def __init__(self, clipping: float = 0.01, eps: float = 1e-3, *, exclude: Iterable[Tensor] = ()) -> None:
        self.clipping, self.eps = checked_limit("clipping", clipping), checked_limit("eps", eps)
        self._exclude = {id(parameter): parameter for parameter in exclude}

    def __call__(self, grads: Gradients) -> None:
        clip_units_(
            [shard for shard in _every_gradient(grads) if id(shard.owner) not in self._exclude],
            self.clipping,
            self.eps,
        )


def _every_gradient(grads: Gradients) -> list[Gradient]:
    return [Gradient(each.parameter, each.grad, each.layout, each.start) for each in grads.shards(every=True)]
