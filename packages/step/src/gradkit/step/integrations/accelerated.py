"""An optimizer that Accelerate has prepared."""

import gc
import sys
import weakref
from typing import Any

from torch.optim import Optimizer

from gradkit.core import ArgumentError
from gradkit.step.optimizers.composed import ComposedOptimizer
from gradkit.step.torch_private import set_skipped, step_through_scaler


class Accelerated:
    """Accelerate steps, saves and loads through its wrapper, so the composed optimizer goes inside that."""

    def __init__(self, wrapper: Any, is_sharded: bool) -> None:
        self._wrapper, self.inner = wrapper, wrapper.optimizer
        if (kind := wrapper.accelerator_state.distributed_type) in ("DEEPSPEED", "MEGATRON_LM", "XLA"):
            raise ArgumentError(
                f"{kind.value} reduces and steps on its own. Turn it off: zero_stage=1 or 2 shards the "
                "optimizer state."
            )
        self._accelerator = _accelerator_of(wrapper) if is_sharded else None

    @classmethod
    def if_it_is(cls, optimizer: Optimizer, is_sharded: bool) -> "Accelerated | None":
        module = sys.modules.get("accelerate.optimizer")
        is_prepared = module and isinstance(optimizer, module.AcceleratedOptimizer)
        return cls(optimizer, is_sharded) if is_prepared else None

    def attach(self, composed: ComposedOptimizer) -> None:
        accelerator, state = self._accelerator, self._wrapper.gradient_state
        self._wrapper.optimizer = composed
        vars(composed)["step_was_skipped"] = False
        report_skips(composed, self._wrapper)
        composed.gradkit_engine.callbacks.is_due = lambda: bool(state.sync_gradients)
        if self._wrapper.scaler is not None:
            step_through_scaler(self._wrapper)
        if accelerator is None:
            return
        to = None if accelerator.project_configuration.save_on_each_node else 0
        reference = weakref.ref(composed)  # the hook outlasts `accelerator.free_memory()`

        def before_saving(*_: object) -> None:
            """Unless the script has gathered the state, all ranks come here. Only some then write it."""
            if (optimizer := reference()) is None:
                return
            engine = optimizer.gradkit_engine
            if engine.is_sharded and {None, to}.isdisjoint(engine.saving.consolidated_for):
                optimizer.consolidate_state_dict(to=to)

        accelerator.register_save_state_pre_hook(before_saving)


def report_skips(composed: ComposedOptimizer, wrapper: Any) -> None:
    """A step that a stage skips then counts as one that a GradScaler has skipped."""
    reference = weakref.ref(wrapper)

    def after_step(optimizer: ComposedOptimizer, is_skipped: bool) -> None:
        vars(optimizer)["step_was_skipped"] = is_skipped
        if (wrapper := reference()) is not None:
            set_skipped(wrapper, is_skipped)

    composed.gradkit_engine.callbacks.report_skip = after_step


def _accelerator_of(wrapper: Any) -> Any:
    """The wrapper does not know it, and Accelerate keeps no list, so this searches memory."""
    classes = [sys.modules["accelerate"].Accelerator]
    for kind in classes:
        classes += kind.__subclasses__()
    for found in gc.get_referrers(*classes):
        if type(found) in classes and any(own is wrapper for own in vars(found).get("_optimizers", ())):
            return found
    raise ArgumentError(
        "No Accelerator holds this prepared optimizer, so its save_state would lose other ranks' shards. "
        "Call compose right after accelerator.prepare, and before any gc.freeze(), which hides it."
    )
