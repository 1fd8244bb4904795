"""One rank of `gradkit bench`: measuring a suite's workloads, and reporting each as soon as it is done."""

import contextlib
import os
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path

import torch
import torch.distributed as dist

from gradkit import kernels
from gradkit.tools.bench.harness import report
from gradkit.tools.bench.harness.progress import showing_progress
from gradkit.tools.bench.harness.timing import Result, measure
from gradkit.tools.bench.harness.workload import OURS
from gradkit.tools.bench.own_backend import beside_built_in, check_kernels, load_backend, name_of
from gradkit.tools.bench.suites import Suite, Task
from gradkit.tools.bench.torch_private import check_can_compare, fake_collectives
from gradkit.tools.limits import cannot_write
from gradkit.tools.shapes import layers_of


@dataclass(frozen=True)
class Settings:
    repeats: int
    threads: int | None
    backend: str | None
    json: Path | None
    plot: Path | None
    compare_backends: bool = False  # a user's back end runs beside the built-in one, not in its place
    only: Sequence[str] = ()  # of the kernels' workloads


def run_suite(suite: Suite, settings: Settings, device: torch.device) -> None:
    check_can_compare()
    if settings.threads:
        torch.set_num_threads(settings.threads)
    backend, tasks = load_backend(settings.backend) if settings.backend else None, suite(device)
    with _using(backend):
        if kernels.backend_for(device).name == "triton" and os.environ.get("TRITON_INTERPRET", "0") != "0":
            _check_only(tasks)
            return
    named: dict[str, object] = {}
    if backend is not None and not isinstance(backend, str):
        check_kernels(backend, settings.only, device)
        if settings.compare_backends:
            tasks, backend = [_beside_built_in(backend, task) for task in tasks], None
        else:
            named = {"kernels": name_of(backend)}
    with _using(backend):
        _measure_all(tasks, report.describe_machine(device) | named, settings, device)


def run_at_scale(model: str, ranks: int, settings: Settings) -> None:
    from gradkit.tools.bench.workloads.at_scale import CountingBackend, measure_at_scale

    layers_of(model)  # an unknown one is refused before anything is printed
    if settings.threads:
        torch.set_num_threads(settings.threads)
    dist.init_process_group(fake_collectives(), store=dist.HashStore(), world_size=ranks, rank=0)
    try:
        machine = report.describe_machine(torch.device("meta")) | {"kernels": CountingBackend.name}
        report.print_header(machine)
        with showing_progress(model, 0, 1, quiet=False):
            results, launches = measure_at_scale(model, settings.repeats)
    finally:
        dist.destroy_process_group()
    report.print_results(results)
    _write_files(results, machine, settings)
    print()
    for phase, counts in launches.items():
        listed = ", ".join(f"{kernel} {count}" for kernel, count in sorted(counts.items()))
        print(f"Launches in the {phase}: {counts.total()} ({listed or 'none'})")


def _measure_all(
    tasks: Sequence[Task], machine: dict[str, object], settings: Settings, device: torch.device
) -> None:
    is_first = dist.get_rank() == 0
    if is_first:
        report.print_header(machine)
    results: list[Result] = []
    for table, numbered in groupby(enumerate(tasks), lambda pair: pair[1].table):
        rows = []
        for done, task in numbered:
            with showing_progress(task.label, done, len(tasks), quiet=not is_first):
                # No name holds the workload, so its memory is freed before the next is built.
                rows.append(measure(task.build(), device, settings.repeats))
            if is_first and table is None:
                report.print_results(rows[-1])
            results += rows[-1]
        if is_first and table is not None:
            report.print_pairs(table, rows)
    if is_first:
        _write_files(results, machine, settings)


def _check_only(tasks: Sequence[Task]) -> None:
    is_first = dist.get_rank() == 0
    for done, task in enumerate(tasks):
        with showing_progress(task.label, done, len(tasks), quiet=not is_first):
            workload = task.build()
            for contender in filter(lambda name: name.startswith(OURS), workload.contenders):
                workload.check(contender)
        if is_first:
            verdict = "correct. Not timed: Triton's interpreter says nothing about speed."
            print(f"{workload.name}: {verdict}", flush=True)


def _beside_built_in(backend: kernels.Backend, task: Task) -> Task:
    return Task(task.label, lambda: beside_built_in(backend, task.build()))


def _using(backend: str | kernels.Backend | None) -> contextlib.AbstractContextManager[object]:
    return contextlib.nullcontext() if backend is None else kernels.use_backend(backend)


def _write_files(results: list[Result], machine: dict[str, object], settings: Settings) -> None:
    outputs = (("--json", settings.json, report.write_json), ("--plot", settings.plot, report.write_plot))
    for flag, path, write in outputs:
        if path:
            try:
                write(path, results, machine)
            except OSError as error:
                raise cannot_write(path, flag, error) from None
