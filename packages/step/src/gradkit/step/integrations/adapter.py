"""What the framework adapters share: taking over a run's gradients and its optimizer."""

import contextlib
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer

from gradkit.core import ArgumentError
from gradkit.core.internal import DATA_AXIS
from gradkit.grad_buffers import GradBuffers
from gradkit.step.gradients import Gradients
from gradkit.step.integrations.rebuilding import SUCCESSOR, composed_like, hand_over
from gradkit.step.optimizer import ComposedOptimizer
from gradkit.step.stages.sequence import Stage, StageSequence
from gradkit.step.state.formats import MASTER_DTYPE, MOMENT_DTYPE, check_formats
from gradkit.step.torch_private import ignored_by_ddp

# The others would change what the framework's loss means, or let it save weights that are still travelling.
BUFFER_OPTIONS = ("algorithm", "bucket_bytes", "dtype", "hosts", "overlap", "split", "wire")


class FrameworkClip:
    """Runs the clips that the framework has asked for since the last step."""

    clips = True

    def __init__(self, companions: tuple[Stage, ...]) -> None:
        self.companions = companions  # the stages that the same adapter added
        self.requests: list[Callable[[Gradients], object]] = []

    def __call__(self, grads: Gradients) -> None:
        requests, self.requests = self.requests, []
        for clip in requests:
            clip(grads)


class Adapter:
    """Holds the buffers from `begin` to `end`. Outside, the model's `.grad` works as ever."""

    def __init__(
        self,
        zero_stage: int,
        stages: Iterable[Stage],
        buffer_options: Mapping[str, Any] | None,
        master_dtype: torch.dtype | None,
        moment_dtype: torch.dtype,
    ) -> None:
        check_formats(formats := {MASTER_DTYPE: master_dtype, MOMENT_DTYPE: moment_dtype})
        self._own_options = {name: dtype for name, dtype in formats.items() if dtype != torch.float32}
        self._stages, self._options = _checked(stages), dict(buffer_options or {})
        if zero_stage not in (0, 1, 2):
            raise ArgumentError(f"zero_stage must be 0 (no sharding), 1 or 2, not {zero_stage!r}.")
        if unknown := sorted(self._options.keys() - set(BUFFER_OPTIONS)):
            raise ArgumentError(f"buffer_options may hold {BUFFER_OPTIONS}. Remove {unknown}.")
        if zero_stage:
            self._options.update(shard=DATA_AXIS, zero_stage=zero_stage)
        self._zero_stage, self._clip = zero_stage, FrameworkClip(self._stages)
        self._buffers: GradBuffers | None = None

    @property
    def is_sharded(self) -> bool:
        return bool(self._zero_stage) and world_size() > 1

    @property
    def is_running(self) -> bool:
        return self._buffers is not None

    def begin(
        self,
        model: nn.Module,
        optimizer: Optimizer,
        schedulers: Iterable[Any],
        *,
        bucket_cap_mb: float | None,
        broadcast_buffers: bool,
    ) -> ComposedOptimizer:
        """Stands in for DDP with these two arguments. Returns the optimizer that the schedulers now drive."""
        if ignored := ignored_by_ddp(model):
            raise ArgumentError(
                f"The model keeps {ignored} from DDP, and the adapter would reduce them. Write the loop "
                "yourself, and give GradBuffers only the other parameters."
            )
        self.end()
        composed = getattr(optimizer, SUCCESSOR, optimizer)
        if not isinstance(composed, ComposedOptimizer):
            composed = composed_like(optimizer, self._own_options)
        if unmet := [
            k for k, v in self._own_options.items() if composed._arguments.get(k, torch.float32) != v
        ]:
            raise ArgumentError(
                f"This ComposedOptimizer is built already. Give it the {unmet[0]}, not the adapter."
            )
        composed._use_stages([*_own_stages(composed), *self._stages, self._clip])
        size = {} if bucket_cap_mb is None else {"bucket_bytes": int(bucket_cap_mb * 2**20)}
        self._buffers = GradBuffers(
            model,
            **{**size, "split": _split_for(composed), **self._options},
            broadcast_buffers=broadcast_buffers,
        )
        composed.zero_grad()  # finds the buffers, and refuses a pairing that cannot work
        if composed is not optimizer:
            hand_over(optimizer, composed, schedulers)
        return composed

    def no_sync(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext() if self._buffers is None else self._buffers.no_sync()

    def clip_next_step(self, clip: Callable[[Gradients], object]) -> None:
        self._clip.requests.append(clip)

    def end(self) -> None:
        buffers, self._buffers = self._buffers, None
        self._clip.requests.clear()
        if buffers is not None:
            buffers.close()


def world_size() -> int:
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1


def _checked(stages: Iterable[Stage]) -> tuple[Stage, ...]:
    checked = StageSequence(stages).stages
    for stage in checked:
        if getattr(stage, "unscales", False):
            raise ArgumentError(
                f"{type(stage).__name__} needs a loss that was scaled for it, and the framework scales "
                "it in its own way. Leave the stage out, or write the loop yourself."
            )
    return checked


def _own_stages(optimizer: ComposedOptimizer) -> tuple[Stage, ...]:
    """Without those that an adapter added for an earlier run."""
    stages = _checked(optimizer.stages)
    last = stages[-1] if stages else None
    return stages[: -1 - len(last.companions)] if isinstance(last, FrameworkClip) else stages


def _split_for(optimizer: ComposedOptimizer) -> Callable[[Tensor], str]:
    """Whole tensors for the optimizers that may need them."""
    whole = {
        id(s.parameter)
        for rule, shards, _ in optimizer._groups_of_state()
        if rule.needs_whole
        for s in shards
    }
    return lambda parameter: "tensors" if id(parameter) in whole else "elements"
