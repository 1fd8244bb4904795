"""The Hugging Face `Trainer`, on gradient buffers and the composed step."""

import math
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from gradkit.core import ArgumentError, StateError
from gradkit.step.adapter import Adapter, clip_next_step, has_stages, world_size
from gradkit.step.engine.sequence import Stage
from gradkit.step.integrations.accelerated import report_skips
from gradkit.step.integrations.wrappers import fsdp_modules
from gradkit.step.optimizers.composed import ComposedOptimizer
from gradkit.step.shards.description import OFFLOAD_STATE
from gradkit.step.stages.clipping import ClipNorm

_INSTALL = "Install the extra `hf`: pip install 'gradkit[hf]', or 'gradkit-step[hf]' for the package alone."

try:
    from accelerate.optimizer import AcceleratedOptimizer
    from transformers import Trainer
    from transformers.trainer import OPTIMIZER_NAME, SCHEDULER_NAME
    from transformers.training_args import ParallelMode
except ImportError as error:
    raise ImportError(f"gradkit.step.huggingface needs transformers and accelerate. {_INSTALL}") from error

__all__ = ["ComposedTrainer"]

_PREPARED = "_is_accelerate_prepared"


class ComposedTrainer(Trainer):
    """`transformers.Trainer`, with `GradBuffers` in place of DDP, and its optimizer as a composed one.

    It takes the Trainer's arguments and keeps their meaning. Under FSDP2 there are no buffers. The logs gain
    what stages report, as "gradkit/skipped" and so on. For another trainer class, list this one first:
    `class Mine(ComposedTrainer, SFTTrainer)`.

    Args:
        zero_stage: 0 shards nothing, 1 the optimizer state, and 2 the gradients too.
        stages: Run before the clip of `max_grad_norm`.
        buffer_options: For `GradBuffers`: algorithm, bucket_bytes, dtype, hosts, overlap, split,
            static_graph and wire.
        master_dtype, moment_dtype: For AdamW, as for `FusedAdamW`. With `master_dtype=None`, any other
            optimizer gets 16-bit weights as they are.
        compact_sums, offload_state: As for `compose`.
    """

    optimizer: Any
    lr_scheduler: Any
    _last_noted: object = None  # the report

    def __init__(
        self,
        *args: Any,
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
        self._unlogged: dict[str, Tensor] = {}
        self._awaits_sharding = False
        super().__init__(*args, **kwargs)
        self._refuse_what_cannot_work()

    def training_step(self, *args: Any, **kwargs: Any) -> Tensor:
        if self.accelerator.sync_gradients:
            if isinstance(self.optimizer, AcceleratedOptimizer):
                report_skips(self._composed(), self.optimizer)
            return super().training_step(*args, **kwargs)
        with self._adapter.no_sync():
            return super().training_step(*args, **kwargs)

    def log(self, logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
        """With the loss go the stages' latest reports, and the number of skips, since the last such log."""
        if "loss" in logs:
            unlogged, self._unlogged = self._unlogged, {}
            logs.update({f"gradkit/{name}": float(v) for name, v in unlogged.items() if name != "grad_norm"})
        super().log(logs, *args, **kwargs)

    def _inner_training_loop(self, *args: Any, **kwargs: Any) -> Any:
        self._refuse_what_cannot_work()
        self._unlogged, self._last_noted = {}, None
        was_prepared = getattr(self.model, _PREPARED, False)
        try:
            return super()._inner_training_loop(*args, **kwargs)
        finally:
            setattr(self.model, _PREPARED, was_prepared)  # or a later trainer would leave out its DDP too
            self._adapter.end()

    def _wrap_model(self, model: nn.Module, training: bool = True, dataloader: Any = None) -> nn.Module:
        """The Trainer calls this once the optimizer exists, before it prepares that and the model."""
        model = super()._wrap_model(model, training, dataloader)
        if not training:
            return model
        if self.is_fsdp_enabled:
            self._awaits_sharding = True
            return model
        # Autocast and torch.compile, but no DDP. A second prepare does nothing.
        if model is self.model and not self.is_distributed_loading_by_transformers:
            placement = False if fsdp_modules(model) else None
            model = self.accelerator.prepare_model(model, device_placement=placement, evaluation_mode=True)
        self.optimizer = self._begin()
        if any(group.get(OFFLOAD_STATE) for group in self.optimizer.param_groups):
            # Left to the Trainer, that would take an earlier run's state to the device.
            self.optimizer = self.accelerator.prepare(self.optimizer, device_placement=[False])
        return model

    def _prepare_for_training(self, *args: Any, **kwargs: Any) -> Any:
        prepared = super()._prepare_for_training(*args, **kwargs)  # type: ignore[no-untyped-call]
        self._begin_if_sharded()
        return prepared

    def _clip_grad_norm(self, model: nn.Module) -> Any:
        optimizer = self._composed()
        if optimizer.buffers is not None and not has_stages(optimizer):
            return super()._clip_grad_norm(model)  # type: ignore[no-untyped-call]
        self.accelerator.unscale_gradients()  # as the Trainer's clip does, before the callbacks
        return clip_next_step(optimizer, ClipNorm(self.args.max_grad_norm))

    def _get_grad_norm(self, model: nn.Module, grad_norm: Any = None) -> Any:
        """Unless the clip has found it, the step does, and the Trainer needs it only afterwards."""
        self._composed()
        if self.args.max_grad_norm <= 0:
            self.accelerator.unscale_gradients()
        return grad_norm

    def _maybe_log_save_evaluate(self, tr_loss: Tensor, grad_norm: Any, *args: Any, **kwargs: Any) -> None:
        report = self._composed().report
        # A GradScaler's skip leaves the last report, and the end of an epoch comes here once more.
        if is_new := report and report is not self._last_noted:
            self._last_noted, skips = report, report["skipped"].long() + self._unlogged.get("skipped", 0)
            self._unlogged |= {**report, "skipped": skips}
        if grad_norm is None:
            has_overflowed = self.accelerator.optimizer_step_was_skipped and not is_new
            grad_norm = math.inf if has_overflowed else report.get("grad_norm")
        super()._maybe_log_save_evaluate(tr_loss, grad_norm, *args, **kwargs)

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        if self._adapter.is_sharded:  # all ranks come here, and only those that save call state_dict()
            self._composed().consolidate_state_dict(to=None if self.args.save_on_each_node else 0)
        super()._save_optimizer_and_scheduler(output_dir)

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        self._begin_if_sharded()
        files = [Path(checkpoint, name) for name in (OPTIMIZER_NAME, SCHEDULER_NAME)] if checkpoint else []
        if self.is_fsdp_enabled or not (files and all(file.is_file() for file in files)):
            super()._load_optimizer_and_scheduler(checkpoint)
            return
        # The Trainer would put the whole state on every device, where under ZeRO it need not fit.
        self.optimizer.load_state_dict(torch.load(files[0], map_location="cpu", mmap=True, weights_only=True))
        self.lr_scheduler.load_state_dict(torch.load(files[1], weights_only=True))

    def _begin(self) -> ComposedOptimizer:
        assert self.model is not None
        return self._adapter.begin(
            self.model,
            [_unwrapped(self.optimizer)],
            [] if self.lr_scheduler is None else [self.lr_scheduler],
            bucket_cap_mb=self.args.ddp_bucket_cap_mb,
            broadcast_buffers=self.args.ddp_broadcast_buffers is not False,
            static_graph=bool(getattr(self.args, "ddp_static_graph", None)),  # older versions lack it
        )[0]

    def _begin_if_sharded(self) -> None:
        """Accelerate shards the model late, and swaps the parameters of the optimizer that it has wrapped."""
        if self._awaits_sharding:
            self._awaits_sharding, self.optimizer.optimizer = False, self._begin()

    def _composed(self) -> ComposedOptimizer:
        optimizer = _unwrapped(self.optimizer)
        if not isinstance(optimizer, ComposedOptimizer):
            raise StateError(
                f"The optimizer was replaced by a {type(optimizer).__name__} after set-up, and would run "
                "no stages. Pass it as optimizers=, or build it in create_optimizer()."
            )
        return optimizer

    def _refuse_what_cannot_work(self) -> None:
        args, accelerator = self.args, self.accelerator
        is_sharded = self.model is not None and bool(fsdp_modules(self.model))
        plain = "Turn it off (zero_stage=1 or 2 shards the optimizer state), or use the plain Trainer."
        refusals = {
            f"DeepSpeed reduces and steps on its own. {plain}": args.deepspeed or self.is_deepspeed_enabled,
            f"FSDP is supported only as FSDP2 on GPUs: set version 2 in fsdp_config. {plain}": (
                (args.fsdp or self.is_fsdp_enabled) and not accelerator.is_fsdp2
            ),
            f"The adapter is for data parallelism alone, and this model is sharded otherwise. {plain}": (
                accelerator.parallelism_config is not None
                or (self.is_distributed_loading_by_transformers and not is_sharded)
            ),
            "The Trainer cannot save a model that you sharded with fully_shard. Let it shard, with "
            "fsdp=True, or pass save_strategy='no'.": (
                is_sharded
                and args.save_strategy != "no"
                and not (self.is_fsdp_enabled or self.is_distributed_loading_by_transformers)
            ),
            "The adapter does not support fp8. Pass bf16=True or fp16=True, or use the plain Trainer.": (
                accelerator.mixed_precision not in ("no", "bf16", "fp16")
            ),
            f"The parallel mode {args.parallel_mode.value} is not supported. Start one process for each CPU "
            "rank or GPU, with torchrun.": args.n_gpu > 1
            or args.parallel_mode not in (ParallelMode.NOT_PARALLEL, ParallelMode.DISTRIBUTED),
            f"The Trainer splits the data over {accelerator.num_processes} ranks, and the process group has "
            f"{world_size()}. Start the job with torchrun.": accelerator.num_processes != world_size(),
            "enable_jit_checkpoint saves on whichever ranks got the signal, and sharded state needs them "
            "all. Turn it off, or pass zero_stage=0.": (
                args.enable_jit_checkpoint and self._adapter.is_sharded
            ),
        }
        for message, applies in refusals.items():
            if applies:
                raise ArgumentError(message)


def _unwrapped(optimizer: Any) -> Any:
    while isinstance(optimizer, AcceleratedOptimizer):
        optimizer = optimizer.optimizer
    return optimizer


# A private method that the Trainer no longer has would go uncalled, and silently not clip or save.
_OWN = {"_begin", "_begin_if_sharded", "_composed", "_refuse_what_cannot_work"}
_OVERRIDES = [name for name, value in vars(ComposedTrainer).items() if callable(value) and name not in _OWN]
if _missing := [name for name in _OVERRIDES if not hasattr(Trainer, name)]:
    raise ImportError(f"The Trainer of this transformers has no {_missing}. Use version 5.27. {_INSTALL}")
