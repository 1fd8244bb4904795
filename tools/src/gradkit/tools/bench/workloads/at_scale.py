"""The Python time and the kernel launches of a large model, as one rank of many, with no values at all."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from gradkit import kernels
from gradkit.grad_buffers import GradBuffers
from gradkit.step import ClipNorm, ComposedOptimizer, SkipNonFinite
from gradkit.tools.bench.harness.timing import Result, measure
from gradkit.tools.bench.harness.workload import OURS, Run, Workload
from gradkit.tools.shapes import layers_of


class CountingBackend:
    """Counts launches and does no arithmetic, which torch is slow to trace on `meta` tensors."""

    name = "counting"
    uses_only_addresses = True  # so that it gets the launches that the Triton back end would

    def __init__(self) -> None:
        self.launches: Counter[str] = Counter()

    def accumulate(self, *_: Any) -> None:
        self.launches["accumulate"] += 1

    def add_cast(self, *_: Any) -> None:
        self.launches["add_cast"] += 1

    def scale(self, *_: Any) -> None:
        self.launches["scale"] += 1

    def power_sums(self, groups: Sequence[Sequence[Tensor]], p: float) -> Tensor:
        self.launches["power_sums"] += 1
        return groups[0][0].new_empty((len(groups), 2), dtype=torch.float64)

    def sum_rows(self, dst: Tensor, *_: Any) -> Tensor:
        self.launches["sum_rows"] += 1
        return dst.new_empty((), dtype=torch.float64)

    def pack_int8(self, *_: Any) -> None:
        self.launches["pack_int8"] += 1

    def sum_int8(self, dst: Tensor, *_: Any) -> Tensor:
        self.launches["sum_int8"] += 1
        return dst.new_empty((), dtype=torch.float64)

    def adamw(self, *_: Any) -> None:
        self.launches["adamw"] += 1


def measure_at_scale(model: str, repeats: int) -> tuple[list[Result], dict[str, Counter[str]]]:
    """The times and the launches of a warm backward and step. Call it in a fake world."""
    shapes = [shape for layer in layers_of(model) for shape in layer]
    parameters = [torch.nn.Parameter(torch.empty(s, dtype=torch.bfloat16, device="meta")) for s in shapes]
    backend: Any = CountingBackend()
    gradients: list[Tensor] = []

    def make_gradients() -> None:
        gradients[:] = map(torch.empty_like, parameters)

    def backward() -> None:
        torch.autograd.backward(parameters, gradients)

    def launches_in(run: Run) -> Counter[str]:
        backend.launches.clear()
        run()
        return Counter(backend.launches)

    with kernels.use_backend(backend):
        buffers = GradBuffers(parameters, shard="dp", wire=torch.bfloat16)
        optimizer = ComposedOptimizer(parameters, stages=[SkipNonFinite(), ClipNorm(1.0)])
        phases: dict[str, Run] = {"backward": backward, "step": optimizer.step}
        label = f"{model} ({len(shapes)} tensors) as one of {dist.get_world_size()} ranks"
        # The phases take turns as contenders do. There are no values to check.
        workload = Workload(label, phases, lambda _: 0.0, 0.0, prepare={"backward": make_gradients})
        results = measure(workload, torch.device("cpu"), repeats)
        make_gradients()
        launches = {phase: launches_in(run) for phase, run in phases.items()}
        buffers.close()
    # Each phase is a job of its own, so a ratio between them would say nothing.
    return [
        replace(r, workload=f"{r.contender}, {label}", contender=OURS, ratio=1.0) for r in results
    ], launches
