"""Results as a table, as JSON and as a plot."""

import json
import platform
from collections.abc import Callable, Sequence
from dataclasses import asdict
from itertools import groupby
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from rich import box
from rich.console import Console
from rich.table import Table

from gradkit import kernels
from gradkit.tools.bench.harness.timing import Result
from gradkit.tools.bench.harness.workload import OURS, YOURS
from gradkit.tools.errors import printable

JSON_FORMAT = 2

_MEANING = "In brackets: a bar's time over that of the top bar. Above 1, {} is faster."
_COLUMNS: dict[str, tuple[str, Callable[[Any], str]]] = {
    "wire": ("wire", str),
    "precision": ("precision", str),
    "seconds": ("ms", lambda seconds: f"{seconds * 1e3:.2f}" if seconds > 1e-3 else f"{seconds * 1e3:.4f}"),
    "spread": ("spread", "{:.0%}".format),
    "gigabytes_per_second": ("GB/s", "{:.1f}".format),
    "share_of_memory_limit": ("of limit", "{:.0%}".format),
    "bytes_per_parameter": ("peak B/param", "{:.1f}".format),
    "collectives": ("collectives", str),
    "ratio": ("gradkit is", "{:.2f}x".format),
}


def describe_machine(device: torch.device) -> dict[str, object]:
    return {
        "device": torch.cuda.get_device_name(device) if device.type == "cuda" else _processor(),
        "ranks": dist.get_world_size(),
        "collectives": str(dist.get_backend()),
        "threads": torch.get_num_threads(),
        "kernels": kernels.backend_for(device).name,
        "torch": str(torch.__version__),
    }


def print_header(machine: dict[str, object]) -> None:
    print(printable(_caption(machine)), flush=True)


def print_results(results: Sequence[Result]) -> None:
    """A table for each workload."""
    for workload, rows in groupby(results, lambda result: result.workload):
        _print(_table(workload, list(rows)))


def print_pairs(title: str, pairs: Sequence[Sequence[Result]]) -> None:
    """One table, with a row for each workload of gradkit and one peer."""
    table = Table(title, box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False)
    fields = "seconds", "bytes_per_parameter"
    for heading in (*(each for field in fields for each in (_COLUMNS[field][0], "without")), "gradkit is"):
        table.add_column(heading, justify="right", no_wrap=True)
    for ours, peer in pairs:
        cells = [_cell(result, field) for field in fields for result in (ours, peer)]
        table.add_row(printable(ours.workload), *cells, _cell(peer, "ratio"))
    _print(table)


def _print(table: Table) -> None:
    """The console flushes it."""
    console = Console(markup=False, emoji=False, highlight=False)
    console.width = console.width if console.is_terminal else 160
    console.print("", table)


def _cell(result: Result, field: str) -> str:
    value = getattr(result, field)
    return "" if value is None else _COLUMNS[field][1](value)


def _table(workload: str, results: Sequence[Result]) -> Table:
    shown = [field for field in _COLUMNS if any(getattr(result, field) is not None for result in results)]
    table = Table(workload, box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False)
    for field in shown:
        heading = f"{_first_of(results)} is" if field == "ratio" else _COLUMNS[field][0]
        table.add_column(heading, justify="right", no_wrap=field != "precision")
    for index, result in enumerate(results):
        # The first is gradkit's, to which the ratios are.
        cells = ["" if field == "ratio" and not index else _cell(result, field) for field in shown]
        table.add_row(printable(result.contender), *cells)
    return table


def _first_of(results: Sequence[Result]) -> str:
    return YOURS if results[0].contender == YOURS else OURS


def write_json(path: Path, results: Sequence[Result], machine: dict[str, object]) -> None:
    document = {"format": JSON_FORMAT, "machine": machine, "results": list(map(asdict, results))}
    path.write_text(json.dumps(document, indent=2) + "\n", encoding="utf-8")


def write_plot(path: Path, results: Sequence[Result], machine: dict[str, object]) -> None:
    from matplotlib.figure import Figure

    groups = [list(rows) for _, rows in groupby(results, lambda result: result.workload)]
    height = 0.36 if any(result.wire for result in results) else 0.22  # those labels have two lines
    figure = Figure(figsize=(8, 0.7 + height * len(results) + 0.3 * len(groups)), layout="constrained")
    figure.suptitle(_caption(machine), fontsize=8)
    figure.supxlabel(_MEANING.format(_first_of(results)), fontsize=8)
    panels = figure.subplots(len(groups), squeeze=False, height_ratios=[len(rows) for rows in groups])[:, 0]
    for panel, rows in zip(panels, groups, strict=True):
        colours = ["#1f6feb" if row.contender.startswith((OURS, YOURS)) else "#afb8c1" for row in rows]
        bars = panel.barh(list(map(_label, rows)), [row.seconds for row in rows], color=colours)
        ratios = ["", *(f" ({row.ratio:.2f}x)" for row in rows[1:])]
        labels = [f" {row.seconds * 1e3:.4g} ms{ratio}" for row, ratio in zip(rows, ratios, strict=True)]
        panel.bar_label(bars, labels, fontsize=8)
        panel.set_title(rows[0].workload, loc="left", fontsize=9, fontweight="bold", pad=2)
        panel.set(xticks=[], xlim=(0, 1.4 * max(row.seconds for row in rows)), ylim=(len(rows) - 0.5, -0.5))
        panel.tick_params(length=0, labelsize=8)
        panel.spines[:].set_visible(False)
    figure.savefig(path, dpi=110)


def _label(result: Result) -> str:
    return f"{result.contender}\n{result.wire} wire; {result.precision}" if result.wire else result.contender


def _caption(machine: dict[str, object]) -> str:
    return ", ".join(f"{key}: {value}" for key, value in machine.items())


def _processor() -> str:
    details = Path("/proc/cpuinfo")
    lines = details.read_text().splitlines() if details.exists() else []
    names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return next(names, platform.processor() or platform.machine())
