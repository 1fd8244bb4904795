"""Thresholds that follow the history of the gradient norm."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from gradkit.clip.by_norm import clip_to_threshold_
from gradkit.clip.scaling import checked_limit
from gradkit.core import ArgumentError
from gradkit.core.internal import CPU, MeshLike, Parameters, Pipeline
from gradkit.kernels.internal import refuse_capture, untraced

_FORMAT = 1


class HistoryRule(ABC):
    """The history stays on the norm's device, and a norm of 0, NaN or inf never enters it."""

    _state: dict[str, Tensor]

    @untraced
    def clip_(
        self,
        parameters: Parameters,
        norm_type: float | str = 2.0,
        error_if_nonfinite: bool = False,
        *,
        mesh: MeshLike | None = None,
        pipeline: Pipeline | None = None,
    ) -> Tensor:
        """As `clip_grad_norm_`, with this step's threshold for `max_norm`."""
        return clip_to_threshold_(parameters, self.threshold, norm_type, error_if_nonfinite, mesh, pipeline)

    @untraced
    @torch.no_grad()
    def threshold(self, norm: Tensor) -> Tensor:
        """Records one step's norm, and returns what that step is to be clipped to."""
        refuse_capture(f"A replay would not advance {type(self).__name__}'s history. Clip to a fixed norm.")
        self._state = {name: value.to(norm.device) for name, value in self._state.items()}
        norm = norm.double().reshape(())
        return self._observe(norm.masked_fill(norm == 0, math.nan))  # a threshold of 0 would stop training

    @abstractmethod
    def _observe(self, norm: Tensor) -> Tensor: ...

    @untraced
    def state_dict(self) -> dict[str, Any]:
        """A copy of the history, without the settings."""
        tensors = {name: value.clone() for name, value in self._state.items()}
        return {"format": _FORMAT, "rule": type(self).__name__, **tensors}

    @untraced
    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Takes over a history that the same rule saved."""
        if state.get("format") != _FORMAT or not self._state.keys() <= state.keys():
            raise ArgumentError(
                f"This is the state of {state.get('rule')} in format {state.get('format')}, and "
                f"{type(self).__name__} reads its own in format {_FORMAT}. Use the rule and release that "
                "saved it."
            )
        self._state = {name: state[name].to(torch.float64, copy=True) for name in self._state}


def take_back_if(condition: Tensor, rule: HistoryRule, before: HistoryRule) -> None:
    """Gives `rule` the history of `before`, an earlier copy of it, without reading the condition."""
    for name, new in rule._state.items():
        old = before._state[name].to(new.device)
        if new.dim():  # a list of norms, which has grown. An inf at its start does not count
            old = torch.nn.functional.pad(old, (len(new) - len(old), 0), value=math.inf)
        rule._state[name] = torch.where(condition, old, new)


class AutoClip(HistoryRule):
    """Clips to a percentile of all norms so far, this step's included (Seetharaman et al., 2020).

    With `window`, only that many of the latest norms in the history count.

    >>> rule = AutoClip(percentile=50)
    >>> [rule.threshold(torch.tensor(norm)).item() for norm in (1.0, 3.0, 100.0)]
    [1.0, 2.0, 3.0]
    """

    def __init__(self, percentile: float = 10.0, *, window: int | None = None) -> None:
        if not 0 <= percentile <= 100 or (window is not None and window < 1):
            raise ArgumentError(
                f"Pass a percentile from 0 to 100 and a window of 1 or more, not {percentile}, {window}."
            )
        self._fraction, self._window = percentile / 100, window
        self._state = {"norms": torch.empty(0, dtype=torch.float64, device=CPU)}

    def _observe(self, norm: Tensor) -> Tensor:
        # The host cannot know whether the norm counts, so the history grows either way: by the norm at its
        # end, or by an inf at its start. Infs sort last, and leave a window first.
        old, unused = self._state["norms"], norm.new_full((1,), math.inf)
        norms = torch.where(norm.isfinite(), torch.cat([old, norm[None]]), torch.cat([unused, old]))
        self._state["norms"] = norms = norms[-self._window :] if self._window else norms
        position = (norms.isfinite().sum() - 1).clamp(min=0).double() * self._fraction
        below, above = norms.sort().values[torch.stack([position.floor(), position.ceil()]).long()]
        return torch.where(below == above, below, below.lerp(above, position.frac()))


class ZClip(HistoryRule):
    """Clips spikes by their z-score against a moving mean and variance (Kumar et al., 2025).

    The first `warmup_steps` finite norms start the statistics, unclipped. After that, a norm with a z-score
    above `z_threshold` is clipped to `mean + z_threshold ** 2 / z * deviation`, and enters the statistics so.
    `max_norm` is a fixed limit on top of that, which also holds while warming up.
    """

    def __init__(
        self,
        alpha: float = 0.97,
        z_threshold: float = 2.5,
        *,
        warmup_steps: int = 25,
        eps: float = 1e-6,
        max_norm: float = math.inf,
    ) -> None:
        if not (0 <= alpha < 1 and z_threshold > 0 and warmup_steps >= 1 and eps >= 0):
            raise ArgumentError(
                "ZClip needs 0 <= alpha < 1, z_threshold > 0, warmup_steps >= 1 and eps >= 0."
            )
        self._max_norm = checked_limit("max_norm", max_norm)
        self._alpha, self._z_threshold, self._warmup_steps, self._eps = alpha, z_threshold, warmup_steps, eps
        self._state = {
            name: torch.zeros((), dtype=torch.float64, device=CPU) for name in ("count", "mean", "variance")
        }

    def _observe(self, norm: Tensor) -> Tensor:
        count, mean, variance = self._state["count"] + 1, self._state["mean"], self._state["variance"]
        warming = count <= self._warmup_steps
        z = (norm - mean) / (variance.sqrt() + self._eps)
        spike = ~warming & (z > self._z_threshold)
        clipped = torch.where(spike, mean + self._z_threshold**2 / z * variance.sqrt(), norm)
        # Warming up, these are Welford's running mean and variance. Later they are moving averages.
        weight = torch.where(warming, 1 / count, 1 - self._alpha)
        new_mean = mean.lerp(clipped, weight)
        spread = (clipped - new_mean) * (clipped - torch.where(warming, mean, new_mean))
        new = {"count": count, "mean": new_mean, "variance": variance.lerp(spread, weight)}
        self._state = {
            name: torch.where(norm.isfinite(), new[name], old) for name, old in self._state.items()
        }
        return torch.where(spike, clipped, math.inf).clamp_(max=self._max_norm)
