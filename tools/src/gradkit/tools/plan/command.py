"""The flags and the table of `gradkit plan`."""

import json as json_module
import math
from enum import Enum
from typing import Annotated, Any

from rich import box
from rich.console import Console
from rich.table import Table
from typer import Option

from gradkit.tools.choices import MasterName, MomentName
from gradkit.tools.errors import CommandError, printable
from gradkit.tools.plan.mesh import data_parallel_per_node, nest, parse_mesh
from gradkit.tools.plan.model import local_layers, model_layers, with_frozen

JSON_FORMAT = 3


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
    master_dtype: Annotated[
        MasterName, Option(help="What each bf16 weight keeps beside it.")
    ] = MasterName.fp32,
    moment_dtype: Annotated[MomentName, Option(help="The format of AdamW's moments.")] = MomentName.fp32,
    ema: Annotated[bool, Option("--ema", help="Count a WeightEMA too.")] = False,
    expert_ranks: Annotated[int, Option(min=1, help="Consecutive dp ranks that share out the experts.")] = 1,
    frozen: Annotated[
        str | None, Option(help="A regular expression for the names of frozen weights.")
    ] = None,
    lora: Annotated[int | None, Option(min=1, max=2**16, help="Train only adapters of this rank.")] = None,
    device_memory: Annotated[
        float | None, Option(min=0, help="GiB of one device, to say which rows fit.")
    ] = None,
) -> None:
    """Each rank's memory and traffic on every path and wire, for bf16 weights and AdamW."""
    sizes = parse_mesh(mesh)
    per_node = data_parallel_per_node(sizes, ranks_per_host)
    shards = shards or per_node
    if sizes["dp"] % shards or not nest(shards, per_node):
        raise CommandError(
            f"Groups of {shards} do not fit {sizes['dp']} ranks with {per_node} a node. Change --shards."
        )
    if device_memory is not None and not math.isfinite(device_memory * 2**30):
        raise CommandError(f"No device has {device_memory} GiB. Pass a finite --device-memory.")
    layers = local_layers(with_frozen(model_layers(model), frozen, lora), sizes, expert_ranks)
    if not (nest(shards, expert_ranks) and nest(per_node, expert_ranks)):
        raise CommandError(
            f"Groups of {expert_ranks} lie unevenly on nodes or shards. Change --expert-ranks."
        )

    from gradkit.tools.plan.costs import RankGroup, Setting, state_bytes
    from gradkit.tools.plan.totals import rows

    state = state_bytes(master_dtype, moment_dtype, ema)
    setting = Setting(
        RankGroup(sizes["dp"], per_node), shards, microbatches, backend.value, bucket_bytes, state
    )
    device_bytes = None if device_memory is None else int(device_memory * 2**30)
    costs = list(rows(setting, layers, expert_ranks, device_bytes))
    held = [p for layer in layers for p in layer]
    counts = {"parameters": sum(p.numel for p in held), "trained": sum(p.numel for p in held if p.is_trained)}
    if json:
        print(json_module.dumps({"format": JSON_FORMAT, **counts, "costs": costs}, indent=2))
        return
    unit, name = (2**30, "GiB") if counts["parameters"] > 2**28 else (2**20, "MiB")
    console = Console(markup=False, emoji=False, highlight=False)
    console.width = max(console.width, 160)
    console.print(
        f"{printable(model)}: {counts['parameters']:,} parameters in {len(held)} tensors on each of "
        f"{sizes['dp']} data-parallel ranks, {per_node} a node. {counts['trained']:,} are trained, with "
        f"{state:g} bytes of state each.\nhsdp shards over {shards}. {name} that a rank stores, and sends in "
        f"a step of {microbatches} microbatches. Activations are not counted.",
        _table(costs, unit, device_bytes),
    )


def _table(costs: list[dict[str, Any]], unit: int, device_bytes: int | None) -> Table:
    from gradkit.tools.plan.totals import SENT, STORED

    amounts = (*STORED, "total", *SENT)
    table = Table("path", "wire", "algorithm", box=box.SIMPLE_HEAD, pad_edge=False, padding=(0, 1, 0, 0))
    for title in ("buckets", "padding", *amounts):
        table.add_column(title.replace("_", "\n", 1).replace("_", " "), justify="right")
    if device_bytes is not None:
        table.add_column("fits,\nleaving", justify="right")
    for cost in costs:
        cells = [
            cost["path"],
            cost["wire"],
            cost["algorithm"],
            str(cost["buckets"]),
            f"{cost['padding']:.1%}",
        ]
        cells += [f"{cost[column] / unit:.2f}" for column in amounts]
        if device_bytes is not None:
            cells.append(f"{(device_bytes - cost['total']) / unit:.2f}" if cost["fits"] else "no")
        table.add_row(*cells)
    return table
