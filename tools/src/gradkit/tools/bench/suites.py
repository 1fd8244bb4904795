"""One rank of `gradkit bench`: choosing workloads, measuring them and reporting."""

import contextlib
import functools
import math
import os
import re
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import torch
import torch.distributed as dist

from gradkit import kernels
from gradkit.tools.bench import report
from gradkit.tools.bench.kernel_workloads import Case
from gradkit.tools.bench.own_backend import beside_built_in, check_kernels, load_backend, name_of
from gradkit.tools.bench.timing import Result, measure
from gradkit.tools.bench.torch_private import fake_collectives
from gradkit.tools.bench.workload import OURS, Workload
from gradkit.tools.errors import CommandError
from gradkit.tools.kernel_table import BENCHMARKS
from gradkit.tools.limits import MOST, cannot_write, check_memory
from gradkit.tools.shapes import MODELS, layers_of

T = TypeVar("T")

Suite = Callable[[torch.device], Iterable[Workload]]

CPU = torch.device("cpu")
_BYTES_A_TENSOR = 1000
_BYTES_AN_ELEMENT = 12  # at least: a tensor and its fp64 answer

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}


@dataclass(frozen=True)
class Settings:
    repeats: int
    threads: int | None
    backend: str | None
    json: Path | None
    plot: Path | None
    compare_backends: bool = False  # a user's back end runs beside the built-in one, not in its place
    only: Sequence[str] = ()  # of the kernels' workloads


def kernel_suite(
    only: Sequence[str], sizes: Sequence[str], dtypes: Sequence[str], compile: bool, device: torch.device
) -> Iterator[Workload]:
    chosen, kinds = _choose(BENCHMARKS, only), _choose(DTYPES, dtypes)
    for size, shapes in [(size, shapes_of(size, device)) for size in sizes]:
        for build, takes_many, takes_dtype in chosen:
            for dtype in (kinds if takes_dtype else kinds[:1]) if takes_many or len(shapes) == 1 else ():
                if compile:
                    torch.compiler.reset()  # after eight variants of a function, it would run them eagerly
                yield build(Case(size, shapes, dtype, device, compile))


def state_suite(sizes: Sequence[str], device: torch.device) -> Iterator[Workload]:
    from gradkit.tools.bench.state_workload import formats

    for size, shapes in [(size, shapes_of(size, device)) for size in sizes]:
        yield formats(Case(size, shapes, torch.bfloat16, device))


def collective_suite(
    only: Sequence[str], megabytes: Sequence[float], device: torch.device
) -> Iterator[Workload]:
    from gradkit.tools.bench.collective_workloads import WORKLOADS, clip_dtensors

    if dist.get_world_size() == 1:
        raise CommandError("One rank has no collectives to time. Start two or more.")
    for build in _choose(WORKLOADS, only):
        for size in megabytes[:1] if build is clip_dtensors else megabytes:
            _check_size(1, int(size * 2**18), device)
            yield build(size, device)


def step_suite(
    models: Sequence[str], microbatches: Sequence[int], peers: Sequence[str], device: torch.device
) -> Iterator[Workload]:
    from gradkit.tools.bench.step_workloads import installed_peers, whole_step

    for model in models:
        _check_model(model, device)
        for count in microbatches:
            yield whole_step(model, count, peers or installed_peers(device), device)


def diagnostics_suite(models: Sequence[str], device: torch.device) -> Iterator[Workload]:
    from gradkit.tools.bench.step_workloads import with_diagnostic_stages

    if dist.get_world_size() == 1:
        raise CommandError("NoiseScale and CheckReplicas compare ranks. Start two or more.")
    for model in models:
        _check_model(model, device)
        yield with_diagnostic_stages(model, device)


def training_suite(
    widths: Sequence[int], layers: int, batch: int, context: int, peers: Sequence[str], device: torch.device
) -> Iterator[Workload]:
    from gradkit.tools.bench.training_contenders import HEADS, Job
    from gradkit.tools.bench.training_workloads import PEERS, training_step

    jobs = [Job(width, layers, batch, context, device) for width in widths]
    for job in jobs:
        if job.width % HEADS:
            raise CommandError(f"The model has {HEADS} heads. Pass a --width that is a multiple of {HEADS}.")
        activations = dist.get_world_size() * batch * context * layers * 8 * job.width
        _check_size(1, job.recipe.numel + activations, device)
    for job in jobs:
        yield training_step(job, peers or list(PEERS))


def muon_suite(widths: Sequence[int], layers: int, device: torch.device) -> Iterator[Workload]:
    from gradkit.tools.bench.muon_workload import transformer

    for width in widths:
        _check_size(1, 3 * layers * 12 * width**2, device)
    for width in widths:
        yield transformer(width, layers, device)


def checkpoint_suite(models: Sequence[str], folder: Path | None, device: torch.device) -> Iterator[Workload]:
    from gradkit.tools.bench.checkpoint_workloads import pause

    with contextlib.ExitStack() as stack:
        shared = [""]
        if dist.get_rank() == 0:
            shared = [stack.enter_context(tempfile.TemporaryDirectory(prefix="gradkit-bench-", dir=folder))]
        dist.broadcast_object_list(shared)
        for model in models:
            yield pause(model, Path(shared[0]), device)


def overhead_suite(
    only: Sequence[str], tensors: int, elements: int, device: torch.device
) -> Iterator[Workload]:
    from gradkit.tools.bench.overhead_workloads import WORKLOADS

    _check_size(tensors, elements, device)
    for build in _choose(WORKLOADS, only):
        yield build(Case(f"{tensors}x{elements} fp32", [(elements,)] * tensors, torch.float32, device))


def run_at_scale(model: str, ranks: int, settings: Settings) -> None:
    from gradkit.tools.bench.at_scale import CountingBackend, measure_at_scale

    if settings.threads:
        torch.set_num_threads(settings.threads)
    dist.init_process_group(fake_collectives(), store=dist.HashStore(), world_size=ranks, rank=0)
    try:
        results, launches = measure_at_scale(model, settings.repeats)
        _report(
            results,
            {**report.describe_machine(torch.device("meta")), "kernels": CountingBackend.name},
            settings,
        )
    finally:
        dist.destroy_process_group()
    for phase, counts in launches.items():
        listed = ", ".join(f"{kernel} {count}" for kernel, count in sorted(counts.items()))
        print(f"Launches in the {phase}: {counts.total()} ({listed or 'none'})")


def shapes_of(size: str, device: torch.device = CPU) -> list[tuple[int, ...]]:
    """A model's name, or a size such as 64M, or a count of equal tensors such as 2000x1K."""
    if size in MODELS:
        _check_model(size, device)
        return [shape for layer in layers_of(size) for shape in layer]
    match = re.fullmatch(r"(?:([1-9]\d{0,17})x)?([1-9]\d{0,17})([KMG]?)", size)
    if match is None:
        raise CommandError(
            f"Cannot read the size {size!r}. Pass one like 64M or 2000x1K, or one of {', '.join(MODELS)}."
        )
    count, length, unit = match.groups()
    elements = int(length) * 1024 ** " KMG".index(unit or " ")
    _check_size(int(count or 1), elements, device)
    return [(elements,)] * int(count or 1)


def _check_model(model: str, device: torch.device) -> None:
    _check_size(1, sum(math.prod(shape) for layer in layers_of(model) for shape in layer), device)


def _check_size(tensors: int, elements: int, device: torch.device) -> None:
    """A GPU says for itself when it is full."""
    on_host = _BYTES_AN_ELEMENT * elements if device.type == "cpu" or elements > MOST else 0
    what = f"{elements:,} elements" if tensors == 1 else f"{tensors:,} tensors of {elements:,} elements"
    check_memory(tensors * (_BYTES_A_TENSOR + on_host), what, "Ask for smaller sizes.")


def run_suite(suite: Suite, settings: Settings, device: torch.device) -> None:
    if settings.threads:
        torch.set_num_threads(settings.threads)
    backend, workloads = load_backend(settings.backend) if settings.backend else None, suite(device)
    with _using(backend):
        if kernels.backend_for(device).name == "triton" and os.environ.get("TRITON_INTERPRET", "0") != "0":
            _check_only(workloads)
            return
    named: dict[str, object] = {}
    if backend is not None and not isinstance(backend, str):
        check_kernels(backend, settings.only, device)
        if settings.compare_backends:
            workloads, backend = map(functools.partial(beside_built_in, backend), workloads), None
        else:
            named = {"kernels": name_of(backend)}
    with _using(backend):
        # Through map, each workload's memory is freed before the next is built.
        measured = map(functools.partial(measure, device=device, repeats=settings.repeats), workloads)
        results = [result for results in measured for result in results]
        if not results:
            raise CommandError("Those kernels take one flat tensor. Pass a --size such as 64M.")
        if dist.get_rank() == 0:
            _report(results, report.describe_machine(device) | named, settings)


def _using(backend: str | kernels.Backend | None) -> contextlib.AbstractContextManager[object]:
    return contextlib.nullcontext() if backend is None else kernels.use_backend(backend)


def _report(results: list[Result], machine: dict[str, object], settings: Settings) -> None:
    report.print_table(results, machine)
    outputs = (("--json", settings.json, report.write_json), ("--plot", settings.plot, report.write_plot))
    for flag, path, write in outputs:
        if path:
            try:
                write(path, results, machine)
            except OSError as error:
                raise cannot_write(path, flag, error) from None


def _check_only(workloads: Iterable[Workload]) -> None:
    for workload in workloads:
        for contender in filter(lambda name: name.startswith(OURS), workload.contenders):
            workload.check(contender)
        if dist.get_rank() == 0:
            print(f"{workload.name}: correct. Not timed: Triton's interpreter says nothing about speed.")


def _choose(known: Mapping[str, T], names: Sequence[str]) -> list[T]:
    if unknown := [name for name in names if name not in known]:
        raise CommandError(f"Unknown name {unknown[0]!r}. Choose from {', '.join(known)}.")
    return [known[name] for name in names or known]
