"""Switching a training loop over in one call."""

import contextlib
import inspect
from collections.abc import Iterable
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from gradkit.core import ArgumentError
from gradkit.core.internal import DATA_AXIS, MeshLike, Pipeline, as_mesh, named_parameters
from gradkit.grad_buffers import GradBuffers
from gradkit.kernels.internal import untraced
from gradkit.step.engine.sequence import Stage
from gradkit.step.engine.topology import has_one_data_axis
from gradkit.step.integrations.accelerated import Accelerated
from gradkit.step.integrations.model_buffers import ModelBuffers, unfrozen_if_all_are_frozen
from gradkit.step.integrations.taking_over import composed_like, hand_over, state_options
from gradkit.step.integrations.wrappers import Wrappers
from gradkit.step.optimizers.composed import ComposedOptimizer

_BUFFER_OPTIONS = frozenset(inspect.signature(GradBuffers).parameters) - {"model", "mesh", "zero_stage"}


@untraced
def compose(
    model: nn.Module,
    optimizer: Optimizer,
    *,
    zero_stage: int = 0,
    stages: Iterable[Stage] = (),
    mesh: MeshLike | None = None,
    pipeline: Pipeline | None = None,
    master_dtype: torch.dtype | None = torch.float32,
    moment_dtype: torch.dtype = torch.float32,
    compact_sums: bool = False,
    offload_state: bool = False,
    **buffer_options: Any,
) -> ComposedOptimizer:
    """Returns the optimizer to step from now on, with the groups, settings and state of the one given.

    A plain model gets `GradBuffers`, which average over the ranks as DDP would. Under DDP they take over its
    reduction. FSDP2 goes on reducing, and gets none. The script's own clip, `GradScaler` and schedulers
    work as before. All ranks must call it, once for each optimizer.

    Args:
        optimizer: A torch optimizer, a composed one, or one that Accelerate has prepared. torch's `AdamW`,
            `Adam`, `SGD` and `Muon` become gradkit's fused ones.
        zero_stage: 0 shards nothing, 1 the optimizer state, and 2 the gradients too.
        stages: As for `ComposedOptimizer`.
        mesh, pipeline: Likewise. The buffers reduce over the mesh's "dp", unless `replicate` or `shard` says.
        master_dtype, moment_dtype: As for `FusedAdamW`. With `master_dtype=None`, an optimizer that is not
            fused gets 16-bit weights as they are.
        compact_sums: As for `GradBuffers`: microbatches add up in about two bytes an element.
        offload_state: As for `ComposedOptimizer`: the state lives in host memory.
        buffer_options: For `GradBuffers`, such as `wire=torch.bfloat16`.

    >>> from gradkit.step import ClipNorm
    >>> model = nn.Linear(1, 1, bias=False)
    >>> optimizer = compose(model, torch.optim.AdamW(model.parameters()), stages=[ClipNorm(1.0)])
    >>> model(torch.tensor([3.0])).backward()
    >>> optimizer.step()
    >>> optimizer.report["grad_norm"]
    tensor(3.)
    """
    if not (isinstance(model, nn.Module) and isinstance(optimizer, Optimizer)):
        given = f"{type(model).__name__} and {type(optimizer).__name__}"
        raise ArgumentError(f"compose takes a module and then its torch.optim.Optimizer, not {given}.")
    check_zero_stage(zero_stage)
    if unknown := sorted(buffer_options.keys() - _BUFFER_OPTIONS):
        raise ArgumentError(
            f"compose has no option {unknown[0]!r}. Settings such as lr stay with the optimizer, and "
            f"those of the buffers are {', '.join(sorted(_BUFFER_OPTIONS))}."
        )
    if compact_sums:
        buffer_options["compact_sums"] = compact_sums
    wrappers, accelerated = Wrappers(model), Accelerated.if_it_is(optimizer, bool(zero_stage))
    optimizer = accelerated.inner if accelerated else optimizer
    names = {id(parameter): name for name, parameter in named_parameters(model).items()}
    wrappers.check(optimizer, names.keys(), [*(["zero_stage"] if zero_stage else []), *buffer_options])

    composed = composed_like(optimizer, model, state_options(master_dtype, moment_dtype, offload_state))
    engine, buffers = composed.gradkit_engine, None
    with contextlib.ExitStack() as undo:
        undo.callback(engine.set_stages, composed.stages, engine.mesh, engine.pipeline)
        engine.models.add(model)
        engine.set_stages(
            [*composed.stages, *(s for s in stages if not any(s is own for own in composed.stages))],
            engine.mesh if mesh is None else mesh,
            engine.pipeline if pipeline is None else pipeline,
        )
        engine.binding.names = names
        if not wrappers.fsdp:
            mesh = wrappers.process_group if engine.mesh is None else engine.mesh
            options = {**_path(mesh, zero_stage, buffer_options), **buffer_options}
            with unfrozen_if_all_are_frozen(composed):
                buffers = ModelBuffers.of(model, composed, mesh, options, undo)
            engine.binding.forget_plan()  # which would not notice buffers that only average its tables
        engine.plan()  # finds the buffers, and refuses a pairing that cannot work
        composed = hand_over(optimizer, composed)
        undo.pop_all()
    engine.callbacks.no_syncs = wrappers.no_syncs()
    if buffers is not None:
        buffers.serve(model, composed)
    if accelerated:
        accelerated.attach(composed)
    return composed


def check_zero_stage(zero_stage: int) -> None:
    if zero_stage not in (0, 1, 2):
        raise ArgumentError(f"zero_stage must be 0 (no sharding), 1 or 2, not {zero_stage!r}.")


def _path(mesh: MeshLike | None, zero_stage: int, options: dict[str, Any]) -> dict[str, Any]:
    """The arguments of `GradBuffers` that say over which axes to reduce, and how."""
    if options.get("shard") and not zero_stage:
        raise ArgumentError("shard= needs zero_stage=1 or 2. For no sharding, name the axes as replicate=.")
    path: dict[str, Any] = {"zero_stage": zero_stage} if zero_stage else {}
    if options.get("shard" if zero_stage else "replicate") is not None:
        return path
    known = as_mesh(mesh)
    if len(known.axis_names) == 1 and not zero_stage:
        return path
    if DATA_AXIS in known.axis_names and (has_one_data_axis(known) or "replicate" in options):
        return path | {"shard" if zero_stage else "replicate": DATA_AXIS}
    if len(known.axis_names) == 1 and known.axis_names[0] not in ("pp", "tp"):
        return path | {"shard": known.axis_names[0]}
    raise ArgumentError(f"Which axes of {known} see different data? Name them with shard= and replicate=.")
