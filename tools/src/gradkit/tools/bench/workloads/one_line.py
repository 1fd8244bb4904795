"""One script with `compose` and without, which is the first table of `bench training`."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from gradkit.tools.bench.harness.peak_memory import PeakMemory
from gradkit.tools.bench.harness.workload import ACTIVITY, OURS, Run, Workload
from gradkit.tools.bench.peers.trainer import Trainer

Options = dict[str, Any]  # of `compose`
Build = Callable[[bool, Options | None], Trainer]  # whether under DDP, and with which `compose` if any

WITHOUT = "the script alone"


class Script(NamedTuple):
    build: Build
    build_small: Build  # which loads libraries and compiled code, since those are not its memory
    check_for: Callable[[int], Callable[[Trainer], float]]  # the error against fp64 on that many ranks' data
    tolerance: float
    numel: int
    device: torch.device


def lines_for(ranks: int) -> dict[str, Options | None]:
    """By the name of a row. None is a script for one process."""
    distributed = {f"{ranks} ranks, defaults": {}, f"{ranks} ranks, ZeRO-1": {"zero_stage": 1}}
    return {"one process": None, **(distributed if ranks > 1 else {})}


def with_and_without(label: str, options: Options | None, script: Script) -> Workload:
    """Beside a script for one process, the other ranks idle."""
    is_distributed, names = options is not None, (OURS, WITHOUT)
    errors = dict.fromkeys(names, 0.0)
    idle: dict[str, Run] = dict.fromkeys(names, lambda: None)
    workload = Workload(label, idle, errors.__getitem__, script.tolerance, script.tolerance)
    if options is None:
        options = {"mesh": dist.new_group([0])}
        if dist.get_rank():
            return workload
    error_of = script.check_for(dist.get_world_size() if is_distributed else 1)
    for name, line in zip(names, (options, None), strict=True):
        ACTIVITY.info("setting up %s", name)
        script.build_small(is_distributed, line).step()
        memory = PeakMemory(script.device)
        trainer = script.build(is_distributed, line)
        errors[name] = error_of(trainer)
        workload.contenders[name] = trainer.step
        if (peak := memory.peak_of_warm(trainer.step)) is not None:
            workload.bytes_per_parameter[name] = peak / script.numel
    return workload
