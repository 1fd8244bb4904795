"""The plan as JSON, and as a table."""

from collections.abc import Sequence
from typing import Any

from rich import box
from rich.table import Table

from gradkit.tools.plan.advice import Choice, Limits
from gradkit.tools.plan.cost import STORED
from gradkit.tools.plan.job import Job
from gradkit.tools.plan.lines import code_for, imports_for

JSON_FORMAT = 4

_SENT = ("sent_inside_hosts", "sent_between_hosts")
_PEAKS = (*STORED, "temporary", "total", "set_up", "load_checkpoint", "load_state_dict")
_HOST = ("host", "host_load_state_dict", "pcie_each_way")
_TITLES = {
    "communicators": "NCCL",
    "set_up": "peak of\nset-up",
    "load_checkpoint": "load\ncheckpoint",
    "load_state_dict": "load\nstate dict",
    "host": "host,\npinned",
    "host_load_state_dict": "host, with\nstate dict",
    "pcie_each_way": "PCIe,\neach way",
    "sent_inside_hosts": "sent inside\nhosts",
    "sent_between_hosts": "sent between\nhosts",
}


def unit_of(job: Job) -> tuple[int, str]:
    return (2**30, "GiB") if sum(p.numel for p in job.parameters) > 2**28 else (2**20, "MiB")


def document(
    job: Job, rows: Sequence[Choice], advice: Sequence[Choice] | None, limits: Limits | None
) -> dict[str, Any]:
    def record(choice: Choice) -> dict[str, Any]:
        names = ("algorithm", "buckets", "padding", *_PEAKS, *_HOST, *_SENT)
        fits = None if limits is None else limits.device_holds(choice.cost)
        return choice.set_up._asdict() | {name: getattr(choice.cost, name) for name in names} | {"fits": fits}

    def with_code(choice: Choice) -> dict[str, Any]:
        lines = code_for(job, choice.set_up)
        return record(choice) | {"code": "\n".join([*imports_for(lines), *lines])}

    return {
        "format": JSON_FORMAT,
        "parameters": sum(p.numel for p in job.parameters),
        "trained": sum(p.numel for p in job.trained),
        "costs": list(map(record, rows)),
        "advice": None if advice is None else list(map(with_code, advice)),
    }


def table_of(job: Job, rows: Sequence[Choice], limits: Limits | None) -> Table:
    """Without the columns that are all zero."""
    is_alone, (unit, _) = job.data_parallel.ranks == 1, unit_of(job)
    rows = rows[:1] if is_alone else rows
    amounts = [name for name in (*_PEAKS, *_HOST, *_SENT) if any(getattr(cost, name) for _, cost in rows)]
    labels = () if is_alone else ("path", "wire", "algorithm")
    table = Table(*labels, box=box.SIMPLE_HEAD, pad_edge=False, padding=(0, 1, 0, 0))
    for title in ("buckets", "padding", *amounts, *["fits,\nleaving"] * bool(limits)):
        table.add_column(_TITLES.get(title, title), justify="right")
    for set_up, cost in rows:
        cells = [] if is_alone else [set_up.path, set_up.wire.value, cost.algorithm]
        cells += [str(cost.buckets), f"{cost.padding:.1%}"]
        cells += [f"{getattr(cost, name) / unit:.2f}" for name in amounts]
        if limits:
            fits = limits.device_holds(cost)
            cells.append(f"{(limits.device - cost.total) / unit:.2f}" if fits else "no")
        table.add_row(*cells)
    return table
