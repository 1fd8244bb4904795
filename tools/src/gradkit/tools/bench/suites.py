"""The workloads of each suite. Every flag is checked here, before anything is built or printed."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import torch
import torch.distributed as dist

from gradkit.tools.bench.harness.workload import Workload
from gradkit.tools.bench.own.kernel import Kernel
from gradkit.tools.bench.own.loading import load
from gradkit.tools.bench.peers.trainer import chosen
from gradkit.tools.bench.workloads.case import Case
from gradkit.tools.bench.workloads.kernels import BENCHMARKS
from gradkit.tools.choices import MasterName, MomentName
from gradkit.tools.errors import CommandError
from gradkit.tools.limits import MOST, check_memory
from gradkit.tools.shapes import MODELS, layers_of, numel_of

T = TypeVar("T")

CPU = torch.device("cpu")
_BYTES_A_TENSOR = 1000
_BYTES_AN_ELEMENT = 12  # at least: a tensor and its fp64 answer
_UNITS = {"": 1, "K": 2**10, "M": 2**20, "G": 2**30}

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}


class Task(NamedTuple):
    """A workload that is not built yet, since that takes time and memory."""

    label: str
    build: Callable[[], Workload]
    table: str | None = None  # neighbours that name the same one have two contenders, and are a row each


Suite = Callable[[torch.device], list[Task]]


def kernel_suite(
    only: Sequence[str], sizes: Sequence[str], dtypes: Sequence[str], compile: bool, device: torch.device
) -> list[Task]:
    def build(name: str, case: Case) -> Workload:
        if compile:
            torch.compiler.reset()  # after eight variants of a function, it would run them eagerly
        return BENCHMARKS[name].build(case)

    benchmarks, kinds = _choose(BENCHMARKS, only), _choose(DTYPES, dtypes)
    tasks = []
    for size in sizes:
        shapes = shapes_of(size, device)
        for name, benchmark in benchmarks:
            if len(shapes) > 1 and not benchmark.takes_many:
                continue
            timed_dtypes = kinds if benchmark.takes_dtype else kinds[:1]
            for _, dtype in timed_dtypes:
                case = Case(size, shapes, dtype, device, compile)
                tasks.append(Task(f"{name}, {size}", partial(build, name, case)))
    if not tasks:
        raise CommandError("Those kernels take one flat tensor. Pass a --size such as 64M.")
    return tasks


def own_rule_suite(
    target: str,
    sizes: Sequence[str],
    dtypes: Sequence[str],
    options: Mapping[str, Any],
    master: MasterName,
    moment: MomentName,
    compile: bool,
    device: torch.device,
) -> list[Task]:
    from gradkit.tools.bench.own.rule_check import Formats
    from gradkit.tools.bench.own.rule_contest import RuleContest

    rule, cases = load(target, "rule"), cases_of(sizes, dtypes, device, compile)
    contests = [RuleContest(rule, case, options, Formats(master.dtype, moment.dtype)) for case in cases]
    return [Task(contest.name, contest.workload) for contest in contests]


def own_kernel_suite(
    target: str,
    sizes: Sequence[str],
    dtypes: Sequence[str],
    options: Mapping[str, Any],
    compile: bool,
    device: torch.device,
) -> list[Task]:
    from gradkit.tools.bench.own.kernel_contest import KernelContest

    kernel, name = load(target, "kernel"), target.rpartition(":")[2]
    if not isinstance(kernel, Kernel):
        raise CommandError(
            f"{name} is a {type(kernel).__name__}. Describe it as gradkit.tools.Kernel(run, reference, "
            "arguments), or use `gradkit bench rule` for a @fused_optimizer."
        )
    contests = [
        KernelContest(kernel, name, case, options) for case in cases_of(sizes, dtypes, device, compile)
    ]
    return [Task(contest.name, contest.workload) for contest in contests]


def state_suite(sizes: Sequence[str], device: torch.device) -> list[Task]:
    from gradkit.tools.bench.workloads.state import formats

    cases = [Case(size, shapes_of(size, device), torch.bfloat16, device) for size in sizes]
    return [Task(case.label, partial(formats, case)) for case in cases]


def collective_suite(only: Sequence[str], megabytes: Sequence[float], device: torch.device) -> list[Task]:
    from gradkit.tools.bench.workloads.collectives import WORKLOADS, clip_dtensors

    if dist.get_world_size() == 1:
        raise CommandError("One rank has no collectives to time. Start two or more.")
    for size in megabytes:
        _check_size(1, int(size * 2**18), device)
    tasks = []
    for name, build in _choose(WORKLOADS, only):
        sizes = megabytes[:1] if build is clip_dtensors else megabytes  # its tensors have a size of their own
        tasks += [Task(name, partial(build, size, device)) for size in sizes]
    return tasks


def step_suite(
    models: Sequence[str], microbatches: Sequence[int], peers: Sequence[str], device: torch.device
) -> list[Task]:
    from gradkit.tools.bench.workloads.step import PEERS, installed_peers, whole_step

    installed = installed_peers(device)
    chosen({peer: PEERS[peer] for peer in installed}, peers)
    for model in models:
        _check_model(model, device)
    return [
        Task(
            f"{model}, --microbatches {count}", partial(whole_step, model, count, peers or installed, device)
        )
        for model in models
        for count in microbatches
    ]


def diagnostics_suite(models: Sequence[str], device: torch.device) -> list[Task]:
    from gradkit.tools.bench.workloads.step import with_diagnostic_stages

    if dist.get_world_size() == 1:
        raise CommandError("NoiseScale and CheckReplicas compare ranks. Start two or more.")
    for model in models:
        _check_model(model, device)
    return [Task(model, partial(with_diagnostic_stages, model, device)) for model in models]


def training_suite(
    widths: Sequence[int], layers: int, batch: int, context: int, peers: Sequence[str], device: torch.device
) -> list[Task]:
    from gradkit.tools.bench.peers.training import HEADS, TrainingJob
    from gradkit.tools.bench.workloads import table
    from gradkit.tools.bench.workloads.one_line import lines_for
    from gradkit.tools.bench.workloads.training import PEERS, added_line, training_step

    chosen(PEERS, peers)
    jobs = [TrainingJob(width, layers, batch, context, device) for width in widths]
    for job in jobs:
        if job.width % HEADS:
            raise CommandError(f"The model has {HEADS} heads. Pass a --width that is a multiple of {HEADS}.")
        activations = dist.get_world_size() * batch * context * layers * 8 * job.width
        _check_size(1, job.hyperparameters.numel + activations, device)
    models = {f"fp32, width {job.width}": job for job in jobs}
    narrow = replace(jobs[0], dtype=torch.bfloat16, microbatches=4)
    models[f"bf16, width {narrow.width}, 4 microbatches"] = narrow
    scripts = {model: partial(added_line, job=job) for model, job in models.items()}
    if device.type == "cpu":
        for name in table.OPTIMIZERS:
            scripts[f"sparse table, {name}"] = partial(table.table, rows=table.ROWS, optimizer=name)
    rows = {
        f"{name}: {model}": partial(build, options=options)
        for model, build in scripts.items()
        for name, options in lines_for(dist.get_world_size()).items()
    }
    return [
        *(Task(label, partial(build, label), "A script with compose()") for label, build in rows.items()),
        *(Task(f"width {job.width}", partial(training_step, job, peers or list(PEERS))) for job in jobs),
    ]


def muon_suite(widths: Sequence[int], layers: int, device: torch.device) -> list[Task]:
    from gradkit.tools.bench.workloads.muon import transformer

    for width in widths:
        _check_size(1, 3 * layers * 12 * width**2, device)
    return [Task(f"width {width}", partial(transformer, width, layers, device)) for width in widths]


def checkpoint_suite(models: Sequence[str], folder: Path, device: torch.device) -> list[Task]:
    """All ranks save into the first one's `folder`."""
    from gradkit.tools.bench.workloads.checkpoint import check_fits, pause

    for model in models:
        check_fits(model)
    shared = [folder]
    dist.broadcast_object_list(shared)
    return [Task(model, partial(pause, model, shared[0], device)) for model in models]


def overhead_suite(only: Sequence[str], tensors: int, elements: int, device: torch.device) -> list[Task]:
    from gradkit.tools.bench.workloads.overhead import WORKLOADS

    _check_size(tensors, elements, device)
    case = Case(f"{tensors}x{elements} fp32", [(elements,)] * tensors, torch.float32, device)
    return [Task(name, partial(build, case)) for name, build in _choose(WORKLOADS, only)]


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
    elements = int(length) * _UNITS[unit]
    _check_size(int(count or 1), elements, device)
    return [(elements,)] * int(count or 1)


def cases_of(sizes: Sequence[str], dtypes: Sequence[str], device: torch.device, compile: bool) -> list[Case]:
    kinds = [dtype for _, dtype in _choose(DTYPES, dtypes)]
    return [Case(size, shapes_of(size, device), dtype, device, compile) for size in sizes for dtype in kinds]


def _check_model(model: str, device: torch.device) -> None:
    _check_size(1, numel_of(model), device)


def _check_size(tensors: int, elements: int, device: torch.device) -> None:
    """A GPU says for itself when it is full."""
    on_host = _BYTES_AN_ELEMENT * elements if device.type == "cpu" or elements > MOST else 0
    what = f"{elements:,} elements" if tensors == 1 else f"{tensors:,} tensors of {elements:,} elements"
    check_memory(tensors * (_BYTES_A_TENSOR + on_host), what, "Ask for smaller sizes.")


def _choose(known: Mapping[str, T], names: Sequence[str]) -> list[tuple[str, T]]:
    if unknown := [name for name in names if name not in known]:
        raise CommandError(f"Unknown name {unknown[0]!r}. Choose from {', '.join(known)}.")
    return [(name, known[name]) for name in names or known]
