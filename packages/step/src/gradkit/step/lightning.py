"""A Lightning strategy that trains on gradient buffers and the composed step."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch.optim import Optimizer

from gradkit.core import ArgumentError, StateError
from gradkit.norms import grad_norm
from gradkit.step.adapter import Adapter, clip_next_step, has_stages
from gradkit.step.engine.sequence import Stage
from gradkit.step.integrations.wrappers import fsdp_modules
from gradkit.step.optimizers.composed import ComposedOptimizer
from gradkit.step.shards.description import OFFLOAD_STATE
from gradkit.step.stages.clipping import ClipNorm, ClipValue

try:
    from lightning.pytorch import LightningModule, Trainer
    from lightning.pytorch.core.optimizer import LightningOptimizer
    from lightning.pytorch.strategies import DDPStrategy
    from lightning.pytorch.utilities import GradClipAlgorithmType
    from lightning.pytorch.utilities.model_helpers import is_overridden
except ImportError as error:
    raise ImportError(
        "gradkit.step.lightning needs Lightning. Install the extra `lightning`: pip install "
        "'gradkit[lightning]', or 'gradkit-step[lightning]' for the package alone."
    ) from error

__all__ = ["ComposedStrategy"]

# DDP's arguments that are honoured, or that only tune what the buffers do anyway.
_DDP_ARGUMENTS = {
    "broadcast_buffers",
    "bucket_cap_mb",
    "find_unused_parameters",
    "gradient_as_bucket_view",
    "static_graph",
}
_DDP_HOOKS = ("ddp_comm_hook", "ddp_comm_state", "ddp_comm_wrapper", "model_averaging_period")


class ComposedStrategy(DDPStrategy):
    """`DDPStrategy`, with `GradBuffers` in place of DDP, and the module's optimizers as composed ones.

    It works on one device too. Each step logs the optimizer's `report`, as "gradkit/grad_norm" and so on.

    Args:
        zero_stage: 0 shards nothing, 1 the optimizer state, and 2 the gradients too.
        stages: Run before the clip of `gradient_clip_val`.
        buffer_options: For `GradBuffers`: algorithm, bucket_bytes, dtype, hosts, overlap, split,
            static_graph and wire.
        master_dtype, moment_dtype: For AdamW, as for `FusedAdamW`. With `master_dtype=None`, any other
            optimizer gets 16-bit weights as they are.
        compact_sums, offload_state: As for `compose`.
        kwargs: As for `DDPStrategy`, without its communication hooks.
    """

    def __init__(
        self,
        *,
        zero_stage: int = 0,
        stages: Iterable[Stage] = (),
        buffer_options: Mapping[str, Any] | None = None,
        master_dtype: torch.dtype | None = torch.float32,
        moment_dtype: torch.dtype = torch.float32,
        compact_sums: bool = False,
        offload_state: bool = False,
        **kwargs: Any,
    ) -> None:
        self._adapter = Adapter(
            zero_stage, stages, buffer_options, master_dtype, moment_dtype, compact_sums, offload_state
        )
        self._last_states: dict[Optimizer, dict[str, Any]] = {}
        self._before_clip: dict[str, torch.Tensor] = {}  # what the step will come too late to report
        super().__init__(**kwargs)
        hooks = [name for name in _DDP_HOOKS if kwargs.get(name) is not None]
        if unusable := hooks + sorted(self._ddp_kwargs.keys() - _DDP_ARGUMENTS):
            raise ArgumentError(
                f"There is no DDP to take {unusable}. Remove them; buffer_options={{'wire': torch.bfloat16}} "
                "compresses the gradients."
            )

    def configure_ddp(self) -> None:
        """The buffers reduce on their own."""

    def setup_optimizers(self, trainer: Trainer) -> None:
        module = trainer.lightning_module
        self._check_run(module)
        self._adapter.end()
        self._last_states = {}
        super().setup_optimizers(trainer)
        self.optimizers = [
            *self._adapter.begin(
                module,
                self.optimizers,
                [config.scheduler for config in self.lr_scheduler_configs],
                bucket_cap_mb=self._ddp_kwargs.get("bucket_cap_mb"),
                broadcast_buffers=self._ddp_kwargs.get("broadcast_buffers") is not False,
                static_graph=bool(self._ddp_kwargs.get("static_graph")),
            )
        ]
        if not module.automatic_optimization:  # Lightning then runs DDP's forward as if under no_sync
            self._adapter.leave_module_buffers()
        # Lightning clips through the precision plugin, whose class is the user's choice.
        vars(self.precision_plugin)["clip_gradients"] = self._clip_gradients

    @contextmanager
    def block_backward_sync(self) -> Iterator[None]:
        with self._adapter.no_sync():
            yield

    def training_step(self, *args: Any, **kwargs: Any) -> Any:
        with self._adapter.as_one_forward():
            return super().training_step(*args, **kwargs)

    def validation_step(self, *args: Any, **kwargs: Any) -> Any:
        with self._adapter.as_one_forward():
            return super().validation_step(*args, **kwargs)

    def optimizer_step(
        self, optimizer: Optimizer, closure: Callable[[], Any], model: Any = None, **kwargs: Any
    ) -> Any:
        composed, module = _composed(optimizer), self.lightning_module
        output = super().optimizer_step(optimizer, closure, model, **kwargs)
        report, self._before_clip = composed.report | self._before_clip, {}
        if module is not None and not module.trainer.barebones:
            suffix = f"-{self.optimizers.index(composed)}" if len(self.optimizers) > 1 else ""
            for name, value in report.items():
                module.log(f"gradkit/{name}{suffix}", value.float(), on_step=True, on_epoch=False)
        return output

    def optimizer_state(self, optimizer: Optimizer) -> dict[str, Any]:
        if self._last_states:
            return self._last_states[_composed(optimizer)]
        if self._adapter.is_sharded:  # Lightning's own call would put the whole state on every rank
            return _composed(optimizer).consolidate_state_dict(to=0) or {}
        return optimizer.state_dict()

    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        groups = (group for optimizer in self.optimizers for group in optimizer.param_groups)
        if not any(group.get(OFFLOAD_STATE) for group in groups):
            return super().load_optimizer_state_dict(checkpoint)  # which moves all state to the device
        for optimizer, saved in zip(self.optimizers, checkpoint["optimizer_states"], strict=False):
            optimizer.load_state_dict(saved)

    def teardown(self) -> None:
        module = self.lightning_module
        try:
            # The shards cannot be joined without the buffers, and save_checkpoint() may follow fit().
            running = self._adapter.is_running and module is not None and not module.trainer.interrupted
            if running and self._adapter.is_sharded:
                self._last_states = {each: self.optimizer_state(each) for each in self.optimizers}
        finally:
            vars(self.precision_plugin).pop("clip_gradients", None)
            self._adapter.end()
        super().teardown()

    def _clip_gradients(
        self,
        optimizer: Optimizer,
        clip_val: float = 0.0,
        gradient_clip_algorithm: GradClipAlgorithmType = GradClipAlgorithmType.NORM,
    ) -> None:
        """It waits for the step, unless the module has asked for it, and may look at the result."""
        composed, module, plugin = _composed(optimizer), self.lightning_module, self.precision_plugin
        assert module is not None
        is_modules = is_overridden("configure_gradient_clipping", module) or not module.automatic_optimization
        if is_modules and not has_stages(composed):
            if module.automatic_optimization and not self._before_clip:
                self._before_clip = {"grad_norm": grad_norm(list(plugin.main_params(composed)))}
            type(plugin).clip_gradients(plugin, optimizer, clip_val, gradient_clip_algorithm)
        elif clip_val > 0:
            by_value = gradient_clip_algorithm == GradClipAlgorithmType.VALUE
            clip_next_step(composed, ClipValue(clip_val) if by_value else ClipNorm(clip_val))

    def _check_run(self, module: LightningModule) -> None:
        if fsdp_modules(module):
            raise ArgumentError(
                "ComposedStrategy would save one rank's slices of a model under FSDP2. Use Lightning's "
                "ModelParallelStrategy, and return a ComposedOptimizer from configure_optimizers()."
            )


def _composed(optimizer: Optimizer | LightningOptimizer) -> ComposedOptimizer:
    optimizer = optimizer.optimizer if isinstance(optimizer, LightningOptimizer) else optimizer
    if not isinstance(optimizer, ComposedOptimizer):
        raise StateError(
            f"The optimizer was replaced by a {type(optimizer).__name__} after set-up, and would run "
            "no stages. Return it from configure_optimizers(), and call "
            "trainer.strategy.setup_optimizers(trainer)."
        )
    return optimizer
