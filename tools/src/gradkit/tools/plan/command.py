"""The flags of `gradkit plan`, and what it prints for them."""

import json as json_module
import math
from enum import Enum
from typing import Annotated

from rich.console import Console
from typer import Context, Option

from gradkit.tools.choices import MasterName, MomentName
from gradkit.tools.errors import CommandError, printable
from gradkit.tools.plan.job import Job, RankGroup, SetUp
from gradkit.tools.plan.mesh import data_parallel_per_node, nest, parse_mesh
from gradkit.tools.plan.model import local_layers, model_layers, with_frozen

_OPTIONS = ("master_dtype", "moment_dtype", "compact_sums", "offload_state")
_OF_THE_MESH = ("mesh", "ranks_per_host", "shards", "expert_ranks")


class Backend(str, Enum):
    nccl = "nccl"
    gloo = "gloo"


def plan(
    context: Context,
    model: Annotated[
        str, Option(help="Built-in shapes such as llama3-70b, or a Hugging Face model.")
    ] = "llama3-8b",
    mesh: Annotated[
        str, Option(help="Sizes of dp, tp and pp, in rank order, as in pp=2,dp=64,tp=8. One GPU is dp=1.")
    ] = "dp=64",
    ranks_per_host: Annotated[int, Option(min=1, help="Consecutive ranks share a node.")] = 8,
    shards: Annotated[
        int | None, Option(min=1, help="Ranks that hsdp shards over: by default a node's.")
    ] = None,
    microbatches: Annotated[int, Option(min=1, max=2**16, help="Backward passes a step.")] = 4,
    backend: Annotated[Backend, Option(help="It decides the algorithm and the bucket size.")] = Backend.nccl,
    bucket_bytes: Annotated[int | None, Option(min=1, help="As for GradBuffers.")] = None,
    json: Annotated[bool, Option("--json", help="Print JSON, with exact bytes.")] = False,
    master_dtype: Annotated[
        MasterName, Option(help="What each bf16 weight keeps beside it.")
    ] = MasterName.fp32,
    moment_dtype: Annotated[MomentName, Option(help="The format of AdamW's moments.")] = MomentName.fp32,
    compact_sums: Annotated[bool, Option(help="Add up microbatches in two bytes an element.")] = False,
    offload_state: Annotated[bool, Option(help="Keep the optimizer's state in host memory.")] = False,
    ema: Annotated[bool, Option("--ema", help="Count a WeightEMA too.")] = False,
    expert_ranks: Annotated[int, Option(min=1, help="Consecutive dp ranks that share out the experts.")] = 1,
    frozen: Annotated[
        str | None, Option(help="A regular expression for the names of frozen weights.")
    ] = None,
    lora: Annotated[int | None, Option(min=1, max=2**16, help="Train only adapters of this rank.")] = None,
    device_memory: Annotated[
        float | None,
        Option(
            min=0, help="GiB of one device. Prints set-ups that fit, choosing the options that you do not."
        ),
    ] = None,
    activations: Annotated[
        float | None, Option(min=0, help="GiB of the device to leave free: by default a tenth of it.")
    ] = None,
    host_memory: Annotated[float | None, Option(min=0, help="GiB that a node can spare for state.")] = None,
    table: Annotated[bool, Option("--table", help="Print every path and wire instead of advice.")] = False,
) -> None:
    """Each rank's memory and traffic for bf16 weights and AdamW, and the set-ups that fit a device."""
    given = {name for name in context.params if _is_given(context, name)}
    sizes = parse_mesh(mesh)
    per_node = data_parallel_per_node(sizes, ranks_per_host)
    shards = shards or per_node
    if sizes["dp"] % shards or not nest(shards, per_node):
        raise CommandError(
            f"Groups of {shards} do not fit {sizes['dp']} ranks with {per_node} a node. Change --shards."
        )
    device, room = _in_bytes(device_memory, "--device-memory"), _in_bytes(activations, "--activations")
    host = _in_bytes(host_memory, "--host-memory")
    if device is None and (room, host) != (None, None):
        raise CommandError("--activations and --host-memory say what fits. Pass --device-memory too.")
    whole = with_frozen(model_layers(model), frozen, lora)
    layers = local_layers(whole, sizes, expert_ranks)
    if not (nest(shards, expert_ranks) and nest(per_node, expert_ranks)):
        raise CommandError(
            f"Groups of {expert_ranks} lie unevenly on nodes or shards. Change --expert-ranks."
        )
    job = Job(
        layers=layers,
        mesh=sizes,
        data_parallel=RankGroup(sizes["dp"], per_node),
        ranks_per_host=min(ranks_per_host, math.prod(sizes.values())),
        shards=shards,
        expert_ranks=expert_ranks,
        microbatches=microbatches,
        backend=backend.value,
        bucket_bytes=bucket_bytes,
        has_average=ema,
    )
    set_up = SetUp(
        master_dtype=master_dtype,
        moment_dtype=moment_dtype,
        compact_sums=compact_sums,
        offload_state=offload_state,
    )
    fixed = {name: getattr(set_up, name) for name in _OPTIONS if name in given}

    from gradkit.tools.plan.advice import Choice, Limits
    from gradkit.tools.plan.answer import Answer, wrapped
    from gradkit.tools.plan.report import document, table_of, unit_of
    from gradkit.tools.plan.state import state_bytes
    from gradkit.tools.plan.totals import cost_of, on_every_path

    limits = None if device is None else Limits(device, device // 10 if room is None else room, host)
    if limits and not (json or table):
        if given.isdisjoint(_OF_THE_MESH):  # whoever names no mesh may well have one GPU
            print(wrapped(_heading(model, job.alone())), Answer(job.alone(), fixed, limits), sep="\n\n")
            print("\n\nNo --mesh was given. That was for dp=1, and this is for the default, dp=64.\n")
        print(wrapped(_heading(model, job)), Answer(job, fixed, limits), sep="\n\n")
        return
    rows = [Choice(each, cost_of(job, each)) for each in on_every_path(set_up)]
    as_stated = limits and limits._replace(activations=room or 0)
    if json:
        advice = Answer(job, fixed, limits).shown if limits else None
        print(json_module.dumps(document(job, rows, advice, as_stated), indent=2))
        return
    console = Console(markup=False, emoji=False, highlight=False)
    console.width = max(console.width, 240)
    hsdp = f" hsdp shards over {shards}." * (sizes["dp"] > 1)
    console.print(
        f"{_heading(model, job)}\nEach has {state_bytes(job, set_up):g} bytes of state.{hsdp} "
        f"{unit_of(job)[1]} of one rank, without activations. The total is the peak of a step.",
        table_of(job, rows, as_stated),
    )


def _is_given(context: Context, name: str) -> bool:
    source = context.get_parameter_source(name)
    return source is not None and source.name != "DEFAULT"  # Typer does not export the enum


def _in_bytes(gibibytes: float | None, flag: str) -> int | None:
    if gibibytes is not None and not math.isfinite(gibibytes * 2**30):
        raise CommandError(f"No machine has {gibibytes} GiB. Pass a finite {flag}.")
    return None if gibibytes is None else int(gibibytes * 2**30)


def _heading(model: str, job: Job) -> str:
    held, trained = (sum(p.numel for p in each) for each in (job.parameters, job.trained))
    ranks, per_node = job.data_parallel
    where = f"each of {ranks} data-parallel ranks, {per_node} a node"
    if ranks == 1:
        where = "one device" if math.prod(job.mesh.values()) == 1 else "each device"
    return (
        f"{printable(model)}: {held:,} bf16 parameters in {len(job.parameters)} tensors on {where}. "
        f"AdamW trains {'all' if trained == held else f'{trained:,}'}, in steps of {job.microbatches} "
        f"microbatch{'es' * (job.microbatches > 1)}."
    )
