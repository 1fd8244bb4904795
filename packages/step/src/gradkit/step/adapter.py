"""What the framework adapters share: taking over a run's gradients and its optimizer."""

import contextlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.optim import Optimizer

from gradkit.core import ArgumentError
from gradkit.grad_buffers import GradBuffers
from gradkit.grad_buffers.internal import store_behind
from gradkit.step.composing import check_zero_stage, compose
from gradkit.step.engine.gradients import Gradients
from gradkit.step.engine.sequence import Stage, StageSequence, asks_before_writing
from gradkit.step.integrations.taking_over import redirect, state_options, successor_of
from gradkit.step.integrations.wrappers import fsdp_modules
from gradkit.step.optimizers.composed import ComposedOptimizer

# The others would change what the framework's loss means, or let it save weights that are still travelling.
BUFFER_OPTIONS = ("algorithm", "bucket_bytes", "dtype", "hosts", "overlap", "split", "static_graph", "wire")


@asks_before_writing
class FrameworkClip:
    """Runs the clips that the framework has asked for since the last step, after the other stages."""

    clips = True

    def __init__(self, companions: tuple[Stage, ...]) -> None:
        self.companions = companions  # the stages that the same adapter added
        self.requests: list[Callable[[Gradients], object]] = []

    def __call__(self, grads: Gradients) -> None:
        requests, self.requests = self.requests, []
        for clip in requests:
            clip(grads)

    def discard(self) -> None:
        self.requests.clear()

    nothing_to_discard = discard


class Adapter:
    """Holds the buffers from `begin` to `end`."""

    def __init__(
        self,
        zero_stage: int,
        stages: Iterable[Stage],
        buffer_options: Mapping[str, Any] | None,
        master_dtype: torch.dtype | None,
        moment_dtype: torch.dtype,
        compact_sums: bool,
        offload_state: bool,
    ) -> None:
        self._of_state = state_options(master_dtype, moment_dtype, offload_state)
        self._stages, self._options = _checked(stages), dict(buffer_options or {})
        check_zero_stage(zero_stage)
        if unknown := sorted(self._options.keys() - set(BUFFER_OPTIONS)):
            raise ArgumentError(f"buffer_options may hold {BUFFER_OPTIONS}. Remove {unknown}.")
        self._zero_stage, self._compact_sums = zero_stage, compact_sums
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
        optimizers: Sequence[Optimizer],
        schedulers: Iterable[Any],
        *,
        bucket_cap_mb: float | None,
        broadcast_buffers: bool,
        static_graph: bool,
    ) -> list[ComposedOptimizer]:
        """Stands in for DDP with these three arguments. Returns the optimizers that schedulers now drive."""
        self.end()
        if self._stages and len(optimizers) > 1:
            raise ArgumentError(
                "Each of several optimizers needs stages of its own. Leave out stages=, and build each as a "
                "ComposedOptimizer with its stages."
            )
        as_ddp: dict[str, Any] = {} if fsdp_modules(model) else {"broadcast_buffers": broadcast_buffers}
        if as_ddp and bucket_cap_mb is not None:
            as_ddp["bucket_bytes"] = int(bucket_cap_mb * 2**20)
        results = []
        for optimizer in optimizers:
            if isinstance(built := successor_of(optimizer), ComposedOptimizer):
                engine = built.gradkit_engine
                engine.set_stages(_own_stages(built), engine.mesh, engine.pipeline)
            composed = compose(
                model,
                optimizer,
                zero_stage=self._zero_stage,
                compact_sums=self._compact_sums,
                stages=[*self._stages, FrameworkClip(self._stages)],
                **{**as_ddp, **self._options, **self._of_state},
            )
            self._buffers = self._buffers or composed.buffers
            composed.zero_grad()
            results.append(composed)
        # DDP's promises less than that of the buffers, so it is not simply passed on.
        if static_graph and "static_graph" not in self._options and self._buffers is not None:
            store_behind(self._buffers).reduction.try_static_graph()
        for scheduler in schedulers:
            owner = successor_of(getattr(scheduler, "optimizer", results[0]))
            redirect([scheduler], owner if owner in results else results[0])
        return results

    def no_sync(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext() if self._buffers is None else self._buffers.no_sync()

    def as_one_forward(self) -> contextlib.AbstractContextManager[None]:
        if self._buffers is None:
            return contextlib.nullcontext()
        return store_behind(self._buffers).before_forward.as_one_forward()

    def leave_module_buffers(self) -> None:
        """From now on, each rank keeps its own."""
        if self._buffers is not None:
            store_behind(self._buffers).module_buffers.are_followed = False

    def end(self) -> None:
        buffers, self._buffers = self._buffers, None
        if buffers is not None:
            buffers.close()


def clip_next_step(optimizer: ComposedOptimizer, clip: Callable[[Gradients], object]) -> None:
    next(stage for stage in optimizer.stages if isinstance(stage, FrameworkClip)).requests.append(clip)


def has_stages(optimizer: ComposedOptimizer) -> bool:
    """They must see the gradients before the framework's clip."""
    return not all(isinstance(stage, FrameworkClip) for stage in optimizer.stages)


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
    added = {id(last), *map(id, last.companions)} if isinstance(last, FrameworkClip) else set()
    return tuple(stage for stage in stages if id(stage) not in added)
