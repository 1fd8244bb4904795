"""CUDA graphs, which replay the device's work and none of the host's."""

import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from gradkit.core.internal import assert_on_device, check_whole_step_captured, leaves_of, local_tensor
from gradkit.kernels.internal import is_capturing, never_traced, refuse_capture
from gradkit.step.rules.rule import Group, Options, options_of

_STALE = "The optimizer was loaded, or got a group, after this CUDA graph was captured. Capture it again."

_read_by_graphs: list[Tensor] = []  # nothing tells us when a graph is gone


class GraphGuard:
    """Refuses to capture a step that a replay would get wrong, and stops a graph that has gone stale."""

    def __init__(self) -> None:
        self._last_settings: list[dict[str, Any]] = []  # of the last eager step
        self._is_current: Tensor | None = None  # made in an eager step, or each replay would set it
        self._was_captured = False

    def before_step(
        self, groups: Sequence[Group], param_groups: Sequence[Options], stages: Sequence[object] = ()
    ) -> None:
        if not torch.cuda.is_initialized():
            return
        settings = [*map(dict, param_groups), *map(_public_attributes, stages)]
        if not is_capturing():
            self._last_settings = settings
            if self._is_current is None:
                devices = (shard.parameter.device for group in groups for shard in group.shards)
                self._is_current = _true_on(next(devices, torch.device("cpu")))
            return
        for reason in (*_reasons_in(groups, param_groups), *_changes(self._last_settings, settings)):
            refuse_capture(reason)
        if self._is_current is None:
            return refuse_capture("Each replay would reset what a first step sets up. Run one step first.")
        self._was_captured = True
        _read_by_graphs.append(self._is_current)
        assert_on_device(self._is_current, _STALE)

    def retire_graphs(self) -> None:
        """The tensors that they use are being replaced, and perhaps the options."""
        self._last_settings = []
        if self._was_captured and self._is_current is not None:
            self._is_current.fill_(False)
            self._is_current, self._was_captured = _true_on(self._is_current.device), False


@torch.inference_mode(False)
def _true_on(device: torch.device) -> Tensor:
    return torch.ones((), dtype=torch.bool, device=device)


def _public_attributes(stage: object) -> dict[str, Any]:
    attributes = getattr(stage, "__dict__", {})
    return {name: value for name, value in attributes.items() if _is_number(value) and name[0] != "_"}


def _is_number(value: object) -> bool:
    return isinstance(value, int | float)


def _reasons_in(groups: Sequence[Group], param_groups: Sequence[Options]) -> Iterator[str]:
    for (rule, shards, _), options in zip(groups, param_groups, strict=True):
        for shard in shards:
            if local_tensor(shard.parameter).is_cpu and shard.parameter.requires_grad:
                yield f"A replay would not update {shard.name}, which is on the CPU. Move it to the GPU."
        if any(shard.is_offloaded for shard in shards):
            yield "The host could not tell when a replay has written offloaded state. Drop offload_state."
        if not rule.can_be_replayed(options):
            yield (
                f"A replay would not run {rule.name}'s Python. Use FusedAdamW, or give its groups "
                "capturable=True if it keeps all its state on the GPU."
            )
        for name, value in options_of(options).items():
            is_read = not name.endswith("_lr")  # those are a scheduler's notes
            if is_read and any(isinstance(each, Tensor) and each.is_cpu for each in leaves_of(value)):
                yield f"A replay would keep the value that {name} has now. Make it a tensor on the GPU."
        if "initial_lr" in options and not isinstance(options["lr"], Tensor):
            yield "A replay would not follow the scheduler. Make lr a tensor on the GPU."
        if "max_momentum" in options:
            yield "A replay would not follow the scheduler's momentum. Give it cycle_momentum=False."


def _changes(earlier: Sequence[dict[str, Any]], later: Sequence[dict[str, Any]]) -> Iterator[str]:
    """A number that has just changed is likely to change again."""
    for before, now in zip(earlier, later, strict=False):
        for name in before.keys() & now.keys() - {"params"}:
            old, new = (list(filter(_is_number, leaves_of(each[name]))) for each in (before, now))
            if old and new and old != new:
                yield (
                    f"{name} has changed since the last step, and a replay would keep it at {now[name]}. "
                    "Make a changing lr a tensor on the GPU. If the value is to stay, run one step with it."
                )


class BackwardWatch:
    """Whether the backward of parameters without buffers went into a graph. The step consumes `.grad`, so a
    replay of either alone would write to, or read from, a tensor that the other no longer has.

    A hook costs Python in every backward, so only the first and the last parameter have one.
    """

    def __init__(self, parameters: Sequence[Tensor]) -> None:
        trained = [parameter for parameter in parameters if parameter.requires_grad]
        self._captured: list[bool] = []  # of the last backward, if one has run
        for parameter in trained[:1] + trained[1:][-1:]:
            if local_tensor(parameter).is_cuda:
                handle = parameter.register_post_accumulate_grad_hook(_noting_in(self._captured))
                weakref.finalize(self, handle.remove)

    def check(self) -> None:
        if self._captured:
            check_whole_step_captured(self._captured.pop())


def _noting_in(captured: list[bool]) -> Callable[[Tensor], None]:
    def note(_: Tensor) -> None:
        captured[:] = [is_capturing()]

    return never_traced(note)
