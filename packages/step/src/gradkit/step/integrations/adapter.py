"""What the framework adapters share: taking over a run's gradients and its optimizer."""

import contextlib
import inspect
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.optim import Optimizer

from gradkit.core import ArgumentError, StateError
from gradkit.core.internal import DATA_AXIS, Team
from gradkit.grad_buffers import GradBuffers
from gradkit.grad_buffers.internal import share_module_buffers
from gradkit.step.gradients import Gradients
from gradkit.step.optimizer import ComposedOptimizer
from gradkit.step.rules.adamw import FusedAdamW
from gradkit.step.rules.choice import accepted_by
from gradkit.step.stages.sequence import Stage, StageSequence
from gradkit.step.torch_private import has_step_hooks, ignored_by_ddp, inner_schedulers

# The others would change what the framework's loss means, or let it save weights that are still travelling.
BUFFER_OPTIONS = ("algorithm", "bucket_bytes", "dtype", "hosts", "overlap", "split", "wire")

_SUCCESSOR = "_gradkit_successor"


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
        self, zero_stage: int, stages: Iterable[Stage], buffer_options: Mapping[str, Any] | None
    ) -> None:
        self._stages, self._options = _checked(stages), dict(buffer_options or {})
        if zero_stage not in (0, 1, 2):
            raise ArgumentError(f"zero_stage must be 0 (no sharding), 1 or 2, not {zero_stage!r}.")
        if unknown := sorted(self._options.keys() - set(BUFFER_OPTIONS)):
            raise ArgumentError(f"buffer_options may hold {BUFFER_OPTIONS}. Remove {unknown}.")
        if zero_stage:
            self._options.update(shard=DATA_AXIS, zero_stage=zero_stage)
        self._zero_stage, self._clip = zero_stage, FrameworkClip(self._stages)
        self._buffers: GradBuffers | None = None
        self._step_hook: Any = None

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
        composed = getattr(optimizer, _SUCCESSOR, optimizer)
        if not isinstance(composed, ComposedOptimizer):
            composed = _composed_like(optimizer)
        composed._stages = StageSequence([*_own_stages(composed), *self._stages, self._clip])
        size = {} if bucket_cap_mb is None else {"bucket_bytes": int(bucket_cap_mb * 2**20)}
        self._buffers = GradBuffers(model, **{**size, **self._options})
        composed.zero_grad()  # finds the buffers, and refuses a pairing that cannot work
        if composed is not optimizer:
            _hand_over(optimizer, composed, schedulers)
        if broadcast_buffers and world_size() > 1:
            self._step_hook = composed.register_step_post_hook(
                lambda *_: share_module_buffers(model, Team.of(None))
            )
        return composed

    def no_sync(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext() if self._buffers is None else self._buffers.no_sync()

    def clip_next_step(self, clip: Callable[[Gradients], object]) -> None:
        self._clip.requests.append(clip)

    def end(self) -> None:
        buffers, self._buffers = self._buffers, None
        self._clip.requests.clear()
        if self._step_hook is not None:
            self._step_hook.remove()
            self._step_hook = None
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


def _composed_like(optimizer: Optimizer) -> ComposedOptimizer:
    """The same rule on the same groups. That needs every setting to be visible in them."""
    kind = type(optimizer)
    arguments = list(inspect.signature(kind).parameters)[1:]
    hidden = [name for name in arguments if name not in optimizer.defaults]
    if hidden or hasattr(optimizer, "train") or has_step_hooks(optimizer):
        lost = f"its settings {hidden}" if hidden else "its step hooks or its train() and eval()"
        raise ArgumentError(
            f"Rebuilding this {kind.__name__} would lose {lost}. Give the framework a ComposedOptimizer "
            "that you built with them, or choose another optimizer."
        )
    factory = FusedAdamW if kind is torch.optim.AdamW else kind
    groups = [dict(group) for group in optimizer.param_groups]
    return ComposedOptimizer(groups, factory, **accepted_by(factory, optimizer.defaults))


def _hand_over(old: Optimizer, new: ComposedOptimizer, schedulers: Iterable[Any]) -> None:
    # A scheduler marks its optimizer's step when it is built, and warns about one without the mark.
    groups = [dict(group) for group in new.param_groups]
    torch.optim.lr_scheduler.LambdaLR(new, lambda _: 1.0)
    new.param_groups[:] = groups
    if old.state:
        new.load_state_dict(old.state_dict())
    pending = list(schedulers)
    while pending:
        scheduler = pending.pop()
        scheduler.optimizer = new
        pending += inner_schedulers(scheduler)
    # Whoever kept the old one, say to set a learning rate by hand, still reaches the groups in use.
    old.param_groups = new.param_groups
    new.register_load_state_dict_post_hook(lambda loaded: setattr(old, "param_groups", loaded.param_groups))
    old.state.clear()
    setattr(old, _SUCCESSOR, new)
    old.register_step_pre_hook(_refuse_step)


def _refuse_step(optimizer: Optimizer, *_: object) -> None:
    raise StateError(
        f"A ComposedOptimizer has taken over this {type(optimizer).__name__} and its state. Step the "
        "trainer's optimizer, or build a new one."
    )
