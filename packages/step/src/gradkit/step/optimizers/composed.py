"""The composed step as a torch optimizer. Its engine does the work."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from gradkit.core import ArgumentError, StateError
from gradkit.core.internal import MeshLike, Pipeline
from gradkit.grad_buffers import GradBuffers
from gradkit.kernels.internal import never_traced, untraced
from gradkit.step.engine.engine import Engine
from gradkit.step.engine.sequence import Stage
from gradkit.step.optimizers.adamw import FusedAdamW
from gradkit.step.optimizers.base import optimizer_step, with_gradients
from gradkit.step.optimizers.schedulers import OwnClassGroup, defaults_for_schedulers
from gradkit.step.rules.choice import OptimizerFactory, Request, request_for
from gradkit.step.rules.foreign.rule import load_extras
from gradkit.step.shards.description import OFFLOAD_STATE
from gradkit.step.state.dicts import with_extras
from gradkit.step.torch_private import (
    UnderGradScaler,
    check_can_compose,
    with_step_hooks,
)

_STEPS_OWN = {"optimizer_class", "elementwise", "master_dtype"}  # of the keys of a group


class ComposedOptimizer(UnderGradScaler, torch.optim.Optimizer):
    """Runs `stages` on the gradients, then updates this rank's shard of each weight with `optimizer_class`.

    It finds each parameter's `GradBuffers`, if any, and otherwise reads `.grad`. 16-bit weights get fp32
    masters, and weights that were changed from outside are adopted. The backward after a step starts afresh.

    Args:
        params: As for any torch optimizer, or a module. A group may have its own `optimizer_class`,
            `elementwise`, `offload_state`, `master_dtype` and `moment_dtype`, and takes only those of
            `defaults` that its class has.
        optimizer_class: A torch optimizer that needs no closure, or a function that makes one from
            `(params, **options)`. One instance serves all its groups, and its attributes are found here too.
        stages: Callables `stage(grads)`, run in order.
        mesh, pipeline: As for `gradkit.norms.total_norm`.
        elementwise: Declares that the optimizer treats each element on its own, so that it may run on shards.
        offload_state: Keeps masters, moments and the stages' state in pinned host memory, and streams them
            through the GPU in each step. It is for fused optimizers, and changes nothing on a CPU.
        defaults: For `optimizer_class`. If that has no `master_dtype`, then `master_dtype=None` gives it
            16-bit weights as they are, with no masters.

    Attributes:
        report: "grad_norm" (L2, unscaled, before clipping), "skipped", and what stages add: 0-d tensors of
            the last step.
        buffers: The `GradBuffers` that `compose` gave its model, or None.

    >>> from gradkit.step import ClipNorm
    >>> weight = torch.zeros(2, requires_grad=True)
    >>> optimizer = ComposedOptimizer([weight], torch.optim.SGD, stages=[ClipNorm(1.0)], lr=1.0)
    >>> weight.grad = torch.tensor([3.0, 4.0])
    >>> optimizer.step()
    >>> weight.detach(), optimizer.report["grad_norm"]
    (tensor([-0.6000, -0.8000]), tensor(5.))
    """

    buffers: GradBuffers | None = None

    def __init__(
        self,
        params: torch.nn.Module | Iterable[Any],
        optimizer_class: OptimizerFactory = FusedAdamW,
        *,
        stages: Iterable[Stage] = (),
        mesh: MeshLike | None = None,
        pipeline: Pipeline | None = None,
        elementwise: bool = False,
        offload_state: bool = False,
        **defaults: Any,
    ) -> None:
        self.gradkit_engine = engine = Engine(self, stages, mesh, pipeline)
        self.report: dict[str, Tensor] = {}
        self._factory, self._elementwise, engine.arguments = optimizer_class, elementwise, defaults
        engine.offloads = offload_state
        self._requests: list[Request] | None = []  # the first groups, which get their rules together
        if isinstance(params, torch.nn.Module):
            engine.models.add(params)
            params = params.named_parameters()
        if (mesh is not None or pipeline is not None) and not isinstance(params, Tensor):
            params = list(params) or [{"params": []}]  # a pipeline stage with no weights still takes part
        super().__init__(params, {})
        check_can_compose(self)
        requests, self._requests = self._requests, None
        engine.add_groups(requests)
        self.defaults = defaults_for_schedulers(engine.chooser.first_defaults or {}, self.param_groups)
        engine.plan()
        engine.stages.bind(self)

    @property
    def stages(self) -> Sequence[Stage]:
        """The stages, in the order that they run."""
        return self.gradkit_engine.stages.stages

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """As in torch. The group may have the same options of its own as those given first."""
        if not isinstance(param_group, dict):
            raise ArgumentError(f"A parameter group is a dict, not {type(param_group).__name__}.")
        # torch keeps the caller's dict. A class must stay out of ours, so that `weights_only` can load it.
        factory = param_group.get("optimizer_class", self._factory)
        kind = dict if factory is self._factory else OwnClassGroup
        group = kind(param_group) if param_group.keys() & _STEPS_OWN else param_group
        engine, count = self.gradkit_engine, len(self.param_groups)
        if engine.offloads is not False:
            group.setdefault(OFFLOAD_STATE, engine.offloads)
        request = request_for(group, self._factory, engine.arguments, self._elementwise)
        shown, self.defaults = self.defaults, {}
        try:
            super().add_param_group(group)
            if self._requests is None:
                engine.add_groups([request])
            else:
                self._requests.append(request)
        except Exception:
            del self.param_groups[count:]
            raise
        finally:
            self.defaults = shown
        engine.graph_guard.retire_graphs()
        if engine.callbacks.after_new_group is not None:
            engine.callbacks.after_new_group(self)

    @optimizer_step
    def step(self, closure: Callable[[], Any] | None = None, **options: Any) -> Any:
        """Runs the stages and updates the weights. All ranks must call it.

        `options` go to the `step` of an optimizer that `compose` has kept.
        """
        engine, kept = self.gradkit_engine, self.gradkit_engine.kept
        if options and (kept is None or kept.is_sharded):
            raise ArgumentError(
                f"step() got {', '.join(options)}. Only an optimizer of your own, given to compose() with "
                "zero_stage=0, can take more than a closure."
            )
        if not engine.is_due():
            return None
        with kept.called_with(options) if kept else nullcontext(()) as results:
            loss = with_step_hooks(self._theirs, engine.step, closure)
        return results[0] if results and loss is None else loss

    @untraced
    def zero_grad(self, set_to_none: bool = True) -> None:
        """As in torch, for this optimizer's parameters on this rank. After a step it is optional."""
        self.gradkit_engine.zero_grad(set_to_none)

    @contextmanager
    @never_traced
    def no_sync(self) -> Iterator[None]:
        """Forward and backward passes inside only accumulate. Run a step's last one outside.

        It stands for the `no_sync` of its buffers, and for that of the DDP or FSDP2 that `compose` was given.
        """
        engine = self.gradkit_engine
        with ExitStack() as stack:
            for no_sync in (
                *engine.callbacks.no_syncs,
                *(each.no_sync for each in engine.plan().buffers),
            ):
                stack.enter_context(no_sync())
            yield

    @untraced
    def train(self) -> None:
        """Calls `train()` of optimizers that have it, as schedule-free ones do. Call it on all ranks."""
        self.gradkit_engine.switch_mode("train")

    @untraced
    def eval(self) -> None:
        """Likewise `eval()`. The weights are then those to evaluate, on every rank."""
        self.gradkit_engine.switch_mode("eval")

    def state_dict(self) -> dict[str, Any]:
        """This rank's state, with a record of which shard that is.

        Under ZeRO, `torch.save` refuses it, since the other shards would be lost. From
        `consolidate_state_dict()` until the next step, it is the whole state. It communicates only when
        torch's checkpoint code asks for a full state dict.
        """
        return self._state_dict(as_shard=False)

    def shard_state_dict(self) -> dict[str, Any]:
        """This rank's state, for a file of its own. Every rank must save its one, and load that again."""
        return self._state_dict(as_shard=True)

    def consolidate_state_dict(self, to: int | None = None) -> dict[str, Any] | None:
        """Returns the whole state, on the CPU of every rank or only of rank `to`.

        All ranks must call it. The result loads on any number of ranks.
        """
        engine = self.gradkit_engine
        engine.saving.consolidate(self, engine.groups_of_state(), engine.stages, to)
        return None if engine.saving.whole is None else self.state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Loads this rank's own shard, a consolidated state, or that of the plain torch optimizer."""
        engine = self.gradkit_engine
        engine.check_own_weights("loading the optimizer")
        plan = engine.plan()
        engine.saving.load(self, plan.groups, engine.stages, state_dict)
        engine.after_load(plan)
        load_extras(plan.groups, self, with_extras(state_dict))

    def __getstate__(self) -> dict[str, Any]:
        raise StateError("A ComposedOptimizer is tied to its buffers and cannot be copied. Use state_dict().")

    def _state_dict(self, as_shard: bool) -> dict[str, Any]:
        engine = self.gradkit_engine
        engine.check_own_weights("saving the optimizer beside them")
        return engine.saving.state_dict(self, engine.groups_of_state(), engine.stages, as_shard)

    def _step_on_zeros(self) -> None:
        self.gradkit_engine.step_on_zeros(with_gradients(self)[0])

    # An attribute that only the script's own optimizer has is read and set there.

    @property
    def _theirs(self) -> list[Any]:
        engine = vars(self).get("gradkit_engine")  # a subclass may set attributes before there is one
        return [reference() for reference in engine.theirs] if engine else []

    if not TYPE_CHECKING:  # or any misspelt name would pass the check

        def __getattr__(self, name: str) -> Any:
            owners = self._owners_of(name)
            return getattr(owners[0], name) if owners else object.__getattribute__(self, name)

        def __setattr__(self, name: str, value: Any) -> None:
            is_own = name in self.__dict__ or hasattr(type(self), name)
            if is_own or not (owners := self._owners_of(name)):
                return object.__setattr__(self, name, value)
            for owner in owners:
                setattr(owner, name, value)

    def _owners_of(self, name: str) -> list[Any]:
        if name.startswith(("__", "_gradkit")):
            return []
        return [optimizer for optimizer in self._theirs if hasattr(optimizer, name)]
