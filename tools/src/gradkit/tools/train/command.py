"""The flags of `gradkit train`."""

import functools
import math
from pathlib import Path
from typing import Annotated

from typer import Option

from gradkit.tools.choices import Device, MasterName, MomentName, OptimizerName, ReductionPath, WireName
from gradkit.tools.errors import CommandError
from gradkit.tools.train.existing_files import check_keeps_checkpoint, check_keeps_metrics_file, reserved
from gradkit.tools.train.options import Options
from gradkit.tools.train.text import read_text


def train(
    steps: Annotated[int, Option(min=1, max=2**63, help="The step to stop after.")] = Options.steps,
    ranks: Annotated[
        int | None, Option(min=1, help="Ranks to start: 2 by default. Not under torchrun.")
    ] = None,
    device: Annotated[Device, Option(help="auto takes GPUs, with NCCL, if there are any.")] = Device.auto,
    text: Annotated[Path | None, Option(help="A text file. By default Python's language reference.")] = None,
    encoding: Annotated[
        str | None, Option(help="The file's, if it is not UTF-8 and has no byte order mark.")
    ] = None,
    model: Annotated[
        str | None, Option(help="A Hugging Face causal model instead of the byte-level GPT.")
    ] = None,
    batch: Annotated[int, Option(min=1, help="Rows a step, over all ranks.")] = Options.batch,
    microbatches: Annotated[int, Option(min=1, help="Backward passes a step.")] = Options.microbatches,
    context: Annotated[int, Option(min=1, help="Tokens a row.")] = Options.context,
    lr: Annotated[float | None, Option(min=0, help="Learning rate: 3e-3, or 1e-4 with --model.")] = None,
    seed: Annotated[int, Option(min=0, max=2**31, help="For the weights and the batches.")] = Options.seed,
    path: Annotated[ReductionPath, Option(help="How gradients are reduced.")] = Options.path,
    shards: Annotated[
        int | None, Option(min=1, help="Ranks to shard over with hsdp: by default a node's.")
    ] = None,
    wire: Annotated[WireName, Option(help="What gradients travel as.")] = Options.wire,
    save: Annotated[
        Path | None, Option(help="A folder for the checkpoint. If it holds one, --resume must name it too.")
    ] = None,
    save_every: Annotated[
        int | None, Option(min=1, help="Also save every so many steps, while training goes on.")
    ] = None,
    resume: Annotated[
        Path | None, Option(help="A checkpoint. If it is --save's too, it may not exist yet.")
    ] = None,
    metrics: Annotated[Path | None, Option(help="A file to which each step appends a line of JSON.")] = None,
    master_dtype: Annotated[
        MasterName, Option(help="What each bf16 weight keeps beside it.")
    ] = Options.master_dtype,
    moment_dtype: Annotated[MomentName, Option(help="The format of AdamW's moments.")] = Options.moment_dtype,
    optimizer: Annotated[
        OptimizerName, Option(help="muon leaves all but the hidden matrices to AdamW.")
    ] = Options.optimizer,
    compact_sums: Annotated[
        bool, Option("--compact-sums", help="Add up microbatches in two bytes an element.")
    ] = Options.compact_sums,
    offload_state: Annotated[
        bool, Option("--offload-state", help="Keep the optimizer's state in host memory. For GPUs.")
    ] = Options.offload_state,
) -> None:
    """Train a language model with bf16 weights, fp32 gradients, ZeRO-1, a bf16 wire and clipping."""
    if save_every and not save:
        raise CommandError("--save-every needs a folder. Pass --save too.")
    if encoding and not text:
        raise CommandError("--encoding is that of a file. Pass --text too.")
    if shards and path is not ReductionPath.hsdp:
        raise CommandError("--shards is for --path hsdp. Pass that too.")
    if lr is not None and not math.isfinite(lr):
        raise CommandError(f"A learning rate of {lr} trains nothing. Pass a finite --lr.")
    options = Options(
        steps,
        model,
        batch,
        microbatches,
        context,
        lr,
        seed,
        path,
        shards,
        wire,
        save,
        save_every,
        resume,
        metrics,
        master_dtype,
        moment_dtype,
        optimizer,
        compact_sums,
        offload_state,
    )
    check_keeps_metrics_file(metrics)
    content = read_text(text, encoding)
    with reserved(save):
        check_keeps_checkpoint(options)

        from gradkit.tools.launch import run_on_ranks
        from gradkit.tools.train import run

        run_on_ranks(functools.partial(run.train, options, content), ranks, device)
