"""The flags of `gradkit bench`."""

import ast
import functools
import importlib.util
import os
import tempfile
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option, Typer

from gradkit.tools.choices import Device, MasterName, MomentName
from gradkit.tools.errors import CommandError
from gradkit.tools.limits import MOST_RANKS, MOST_THREADS, beginning_of, check_writable

app = Typer(
    no_args_is_help=True, help="Check gradkit and its peers on this hardware, then time them in turn."
)

Only = Annotated[list[str] | None, Option(help="Only this workload. May be repeated.")]
Ranks = Annotated[int | None, Option(min=1, help="Ranks to start: 2 by default. Not under torchrun.")]
Where = Annotated[Device, Option(help="auto takes GPUs if there are any.")]
Repeats = Annotated[int, Option(min=2, max=10**6, help="Timed rounds.")]
Threads = Annotated[int | None, Option(min=1, max=MOST_THREADS, help="CPU threads a rank.")]
Backend = Annotated[str | None, Option(help="triton, cpu, reference, or your own as module:Class.")]
Json = Annotated[Path | None, Option(help="Also write the results to this file.")]
Plot = Annotated[Path | None, Option(help="Also draw them into this PNG, SVG or PDF.")]
Sizes = Annotated[list[str], Option(help="Elements (64M), tensors (2000x1K) or a model. May be repeated.")]
Target = Annotated[str, Argument(help="module:Name or path/to/file.py:Name.", show_default=False)]
Options = Annotated[list[str] | None, Option(help="A keyword argument, such as lr=3e-4. May be repeated.")]
Compile = Annotated[bool, Option(help="Whether to time torch.compile, which is slow to start.")]


@app.command()
def kernels(
    only: Only = None,
    size: Sizes = ["64M", "2000x1K", "distilgpt2"],
    dtype: Annotated[
        list[str], Option(help="bf16, fp16 or fp32, for gradients and weights. May be repeated.")
    ] = ["bf16"],
    compile: Annotated[
        bool, Option("--compile", help="Also time torch.compile, which is slow to start.")
    ] = False,
    device: Where = Device.auto,
    repeats: Repeats = 11,
    threads: Threads = None,
    backend: Backend = None,
    json: Json = None,
    plot: Plot = None,
) -> None:
    """The kernels and clipping, beside eager and chunked torch, _foreach and fused AdamW."""
    arguments = only or [], size, dtype, compile
    _run("kernel_suite", arguments, _one_rank(), device, repeats, threads, backend, json, plot)


@app.command()
def rule(
    target: Target,
    size: Sizes = ["32M"],
    dtype: Annotated[
        list[str], Option(help="bf16, fp16 or fp32, for gradients and weights. May be repeated.")
    ] = ["bf16"],
    option: Options = None,
    master_dtype: Annotated[
        MasterName, Option(help="What each 16-bit weight keeps beside it.")
    ] = MasterName.fp32,
    moment_dtype: Annotated[MomentName, Option(help="The format of the rule's state.")] = MomentName.fp32,
    compile: Compile = True,
    device: Where = Device.auto,
    repeats: Repeats = 11,
    threads: Threads = None,
    json: Json = None,
    plot: Plot = None,
) -> None:
    """Your own @fused_optimizer, beside its function in eager torch and under torch.compile."""
    arguments = target, size, dtype, _keywords(option or []), master_dtype, moment_dtype, compile
    _run("own_rule_suite", arguments, _one_rank(), device, repeats, threads, None, json, plot)


@app.command()
def kernel(
    target: Target,
    size: Sizes = ["32M"],
    dtype: Annotated[
        list[str], Option(help="bf16, fp16 or fp32, which its `arguments` is given. May be repeated.")
    ] = ["bf16"],
    option: Options = None,
    compile: Compile = True,
    device: Where = Device.auto,
    repeats: Repeats = 11,
    threads: Threads = None,
    json: Json = None,
    plot: Plot = None,
) -> None:
    """Your own gradkit.tools.Kernel, beside its reference in eager torch and under torch.compile."""
    arguments = target, size, dtype, _keywords(option or []), compile
    _run("own_kernel_suite", arguments, _one_rank(), device, repeats, threads, None, json, plot)


@app.command()
def state(
    size: Sizes = ["blocks"],
    device: Where = Device.auto,
    repeats: Repeats = 11,
    threads: Threads = None,
    json: Json = None,
    plot: Plot = None,
) -> None:
    """AdamW's time and memory with each format of its state, beside bitsandbytes and torchao if installed."""
    _run("state_suite", (size,), _one_rank(), device, repeats, threads, None, json, plot)


@app.command()
def collectives(
    only: Only = None,
    megabytes: Annotated[
        list[float], Option(min=0, max=2**20, help="Of fp32 on each rank. May be repeated.")
    ] = [64.0],
    ranks: Ranks = None,
    device: Where = Device.auto,
    repeats: Repeats = 21,
    threads: Threads = None,
    backend: Backend = None,
    json: Json = None,
    plot: Plot = None,
) -> None:
    """The transport, the DDP hooks and the clip of DTensors, beside torch's."""
    _run("collective_suite", (only or [], megabytes), ranks, device, repeats, threads, backend, json, plot)


@app.command()
def step(
    model: Annotated[list[str], Option(help="The shapes of the parameters. May be repeated.")] = ["blocks"],
    microbatches: Annotated[list[int], Option(min=1, max=2**16, help="May be repeated.")] = [1, 4],
    peer: Annotated[
        list[str] | None,
        Option(
            help="default-wire, zero2, lean, tuned, flat, fsdp2, fsdp2-bf16, deepspeed, deepspeed-shm or "
            "ddp. By default all."
        ),
    ] = None,
    ranks: Ranks = None,
    device: Where = Device.auto,
    repeats: Repeats = 11,
    threads: Threads = None,
    backend: Backend = None,
    json: Json = None,
    plot: Plot = None,
) -> None:
    """Accumulate, reduce, clip and AdamW for a bf16 model: time and peak memory."""
    _run(
        "step_suite", (model, microbatches, peer or []), ranks, device, repeats, threads, backend, json, plot
    )


@app.command()
def diagnostics(
    model: Annotated[list[str], Option(help="The shapes of the parameters. May be repeated.")] = ["blocks"],
    ranks: Ranks = None,
    device: Where = Device.auto,
    repeats: Repeats = 101,
    threads: Threads = None,
    json: Json = None,
    plot: Plot = None,
) -> None:
    """What the stages that watch a run add to the time of `bench step`."""
    _run("diagnostics_suite", (model,), ranks, device, repeats, threads, None, json, plot)


@app.command()
def training(
    width: Annotated[list[int], Option(min=4, max=2**16, help="A multiple of 4. May be repeated.")] = [
        96,
        384,
    ],
    layers: Annotated[int, Option(min=1, max=2**10, help="TransformerEncoderLayers.")] = 6,
    batch: Annotated[int, Option(min=1, max=2**16, help="Rows a rank.")] = 2,
    context: Annotated[int, Option(min=1, max=2**16, help="Tokens a row.")] = 32,
    peer: Annotated[
        list[str] | None,
        Option(help="static, replicate, ddp, ddp-tuned, ddp-layers or fsdp2. By default all."),
    ] = None,
    ranks: Ranks = None,
    device: Where = Device.auto,
    repeats: Repeats = 31,
    threads: Threads = None,
    backend: Backend = None,
    json: Json = None,
    plot: Plot = None,
) -> None:
    """Whole training steps: a script with and without compose(), then set-ups beside DDP and FSDP2."""
    arguments = width, layers, batch, context, peer or []
    _run("training_suite", arguments, ranks, device, repeats, threads, backend, json, plot)


@app.command()
def muon(
    width: Annotated[list[int], Option(min=4, max=2**16, help="May be repeated.")] = [1024],
    layers: Annotated[int, Option(min=1, max=2**10, help="Each has six matrices.")] = 2,
    ranks: Ranks = None,
    device: Where = Device.auto,
    repeats: Repeats = 7,
    threads: Threads = None,
    json: Json = None,
    plot: Plot = None,
) -> None:
    """Muon on a transformer's sharded matrices, beside torch's, and torchtitan's if it is installed."""
    _run("muon_suite", (width, layers), ranks, device, repeats, threads, None, json, plot)


@app.command()
def checkpoint(
    model: Annotated[list[str], Option(help="The shapes of the parameters. May be repeated.")] = [
        "blocks-100m"
    ],
    folder: Annotated[
        Path | None, Option(help="Where to save, shared by all ranks: by default the temporary folder.")
    ] = None,
    ranks: Ranks = None,
    device: Where = Device.auto,
    repeats: Repeats = 7,
    threads: Threads = None,
    json: Json = None,
    plot: Plot = None,
) -> None:
    """How long a save keeps training waiting, beside a blocking one and dcp.async_save."""
    if folder:
        check_writable(folder / "gradkit-bench", "--folder")
    # It is made here, since a rank that is killed, as by Ctrl-C, would leave its gigabytes behind.
    with tempfile.TemporaryDirectory(prefix="gradkit-bench-", dir=folder) as own:
        _run("checkpoint_suite", (model, Path(own)), ranks, device, repeats, threads, None, json, plot)


@app.command()
def overhead(
    only: Only = None,
    tensors: Annotated[int, Option(min=1, help="How many fp32 parameters.")] = 600,
    elements: Annotated[int, Option(min=1, help="In each of them.")] = 64,
    model: Annotated[
        str | None, Option(help="Instead, time this model's Python and count its launches, with no values.")
    ] = None,
    as_rank_of: Annotated[
        int, Option(min=1, max=MOST_RANKS, help="The ranks of which --model plays one.")
    ] = 8,
    device: Where = Device.auto,
    repeats: Annotated[
        int | None, Option(min=2, max=10**6, help="Timed rounds: 201, or 21 with --model.")
    ] = None,
    threads: Threads = 1,
    backend: Backend = None,
    json: Json = None,
    plot: Plot = None,
) -> None:
    """The Python that each tensor costs in AdamW, clipping and the composed step, beside torch's."""
    if model is None:
        _run(
            "overhead_suite",
            (only or [], tensors, elements),
            1,
            device,
            repeats or 201,
            threads,
            backend,
            json,
            plot,
        )
        return
    if only or backend:
        raise CommandError(
            "--model has a workload and a back end of its own. Leave --only and --backend out."
        )
    _check_outputs(json, plot)

    from gradkit.core import GradkitError
    from gradkit.tools.bench import run

    try:
        run.run_at_scale(model, as_rank_of, run.Settings(repeats or 21, threads, None, json, plot))
    except GradkitError as error:
        raise CommandError(str(error)) from error


def _one_rank() -> int | None:
    """Or as many as torchrun started."""
    from gradkit.tools.launch import under_launcher

    return None if under_launcher() else 1


def _keywords(options: list[str]) -> dict[str, Any]:
    keywords = {}
    for option in options:
        name, _, value = option.partition("=")
        try:
            keywords[name.strip()] = ast.literal_eval(value.strip())
        except (SyntaxError, TypeError, ValueError):
            raise CommandError(
                f"Cannot read --option {option!r}. Pass a name and a Python literal, "
                "such as lr=3e-4 or 'betas=(0.9, 0.99)'."
            ) from None
    return keywords


def _run(
    suite: str,
    arguments: tuple[Any, ...],
    ranks: int | None,
    device: Device,
    repeats: int,
    threads: int | None,
    backend: str | None,
    json: Path | None,
    plot: Path | None,
) -> None:
    _check_outputs(json, plot)

    from gradkit.tools.bench import run, suites
    from gradkit.tools.launch import run_on_ranks

    workloads = functools.partial(getattr(suites, suite), *arguments)
    is_of_kernels = suite == "kernel_suite"
    only = arguments[0] if is_of_kernels else ()
    settings = run.Settings(repeats, threads, backend, json, plot, is_of_kernels, only)
    run_on_ranks(functools.partial(run.run_suite, workloads, settings), ranks, device)


def _check_outputs(json: Path | None, plot: Path | None) -> None:
    for flag, path in (("--json", json), ("--plot", plot)):
        if path:
            check_writable(path, flag)  # found out now, not after minutes of measuring
    if json and (beginning := beginning_of(json)) and b'"machine"' not in beginning:
        raise CommandError(f"{json} holds something other than results. Pass another file to --json.")
    if json and plot and os.path.realpath(json) == os.path.realpath(plot):
        raise CommandError(f"The plot would replace the JSON in {json}. Pass --plot a file of its own.")
    if plot and plot.suffix not in (".png", ".svg", ".pdf"):
        raise CommandError(f"Cannot draw into {plot}. End its name with .png, .svg or .pdf.")
    if plot and importlib.util.find_spec("matplotlib") is None:
        raise CommandError("--plot needs the `plot` extra. Run `pip install matplotlib`.")
