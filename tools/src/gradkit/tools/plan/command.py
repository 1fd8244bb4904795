"""The flags and the table of `gradkit plan`."""

import json as json_module
from dataclasses import asdict
from enum import Enum
from typing import Annotated

from rich import box
from rich.console import Console
from rich.table import Table
from typer import Option

from gradkit.tools.choices import ReductionPath, WireName
from gradkit.tools.errors import CommandError
from gradkit.tools.plan.setting import data_parallel_per_node, local_numels, parse_mesh

JSON_FORMAT = 2

_BYTE_COLUMNS = (
    "weights",
    "gradients",
    "optimizer",
    "staging",
    "communicators",
    "sent_inside_hosts",
    "sent_between_hosts",
)


class Backend(str, Enum):
    nccl = "nccl"
    gloo = "gloo"


def plan(
    model: Annotated[
        str, Option(help="Built-in shapes such as llama3-70b, or a Hugging Face model.")
    ] = "llama3-8b",
    mesh: Annotated[
        str, Option(help="Sizes of dp, tp and pp, in rank order, as in pp=2,dp=64,tp=8.")
    ] = "dp=64",
    ranks_per_host: Annotated[int, Option(min=1, help="Consecutive ranks share a node.")] = 8,
    shards: Annotated[
        int | None, Option(min=1, help="Ranks that hsdp shards over: by default a node's.")
    ] = None,
    microbatches: Annotated[int, Option(min=1, max=2**16, help="Backward passes a step.")] = 4,
    backend: Annotated[Backend, Option(help="It decides the algorithm and the bucket size.")] = Backend.nccl,
    bucket_bytes: Annotated[int | None, Option(min=1, help="As for GradBuffers.")] = None,
    json: Annotated[bool, Option("--json", help="Print JSON, with exact bytes, instead of a table.")] = False,
) -> None:
    """Each rank's memory and traffic on every path and wire, for bf16 weights and AdamW."""
    sizes = parse_mesh(mesh)
    per_node = data_parallel_per_node(sizes, ranks_per_host)
    shards = shards or per_node
    if sizes["dp"] % shards or max(shards, per_node) % min(shards, per_node):
        raise CommandError(
            f"Groups of {shards} do not fit {sizes['dp']} ranks with {per_node} a node. Change --shards."
        )
    numels = local_numels(model, sizes)

    from gradkit.tools.plan.costs import Setting, Spread, cost_of

    setting = Setting(
        numels, Spread(sizes["dp"], per_node), shards, microbatches, backend.value, bucket_bytes
    )
    costs = [asdict(cost_of(setting, path, wire)) for path in ReductionPath for wire in WireName]
    if json:
        print(json_module.dumps({"format": JSON_FORMAT, "parameters": sum(numels), "costs": costs}, indent=2))
        return
    unit, name = (2**30, "GiB") if sum(numels) > 2**28 else (2**20, "MiB")
    table = Table("path", "wire", "algorithm", box=box.SIMPLE_HEAD, pad_edge=False, padding=(0, 1, 0, 0))
    for title in ("buckets", "padding", *_BYTE_COLUMNS):
        table.add_column(title.replace("_", "\n", 1).replace("_", " "), justify="right")
    for cost in costs:
        amounts = (f"{cost[column] / unit:.2f}" for column in _BYTE_COLUMNS)
        table.add_row(
            cost["path"],
            cost["wire"],
            cost["algorithm"],
            str(cost["buckets"]),
            f"{cost['padding']:.1%}",
            *amounts,
        )
    console = Console(markup=False, highlight=False)
    console.width = max(console.width, 130)
    console.print(
        f"{model}: {sum(numels):,} parameters in {len(numels)} tensors on each of {sizes['dp']} "
        f"data-parallel ranks, {per_node} a node.\nhsdp shards over {shards}. {name} that a rank stores, and "
        f"sends in a step of {microbatches} microbatches. Activations are not counted.",
        table,
    )
