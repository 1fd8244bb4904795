"""One rank of `gradkit train`: everything around the loop."""

import os
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from gradkit import kernels
from gradkit.core import Mesh
from gradkit.step import ComposedOptimizer, load_checkpoint
from gradkit.tools.choices import OptimizerName, ReductionPath
from gradkit.tools.errors import CommandError, printable
from gradkit.tools.limits import check_memory
from gradkit.tools.train.corpus import Corpus
from gradkit.tools.train.display import Display
from gradkit.tools.train.loop import set_up, summed_loss, train_step
from gradkit.tools.train.models import model_and_tokens
from gradkit.tools.train.options import Options
from gradkit.tools.train.recipe import Recipe, agreed_recipe, as_typed, changed_flags
from gradkit.tools.train.saving import Saver
from gradkit.tools.train.stopwatch import Stopwatch

# The rate is constant after this, so that the curve does not depend on how many steps were asked for.
WARMUP_STEPS = 10

_ACTIVATION_BYTES = 10_000  # a token, at least: the byte-level GPT keeps more for its backward
_LIBRARIES = {"cpu": "Numba", "triton": "Triton", "reference": "plain torch"}


def train(options: Options, text: str, device: torch.device) -> None:
    rank, ranks = dist.get_rank(), dist.get_world_size()
    if options.batch < ranks * options.microbatches:
        raise CommandError(
            f"A batch of {options.batch} rows cannot fill {options.microbatches} microbatches on each of "
            f"{ranks} ranks. Pass a larger --batch or fewer --microbatches."
        )
    recipe = agreed_recipe(options, text)
    display = Display(options.steps, options.metrics, quiet=rank != 0)
    torch.manual_seed(options.seed)
    model, tokens = model_and_tokens(options.model, text, options.context)
    _round_weights(model)
    corpus = Corpus(tokens, options.context, options.seed)
    _check_batch_fits(options, ranks, device)
    model.to(device)
    stopwatch = Stopwatch(model, device)
    muon = options.optimizer is OptimizerName.muon
    buffers, optimizer = set_up(
        model, options.learning_rate, options.formats, muon, **reduction_settings(options, ranks)
    )
    stopwatch.attach(optimizer)
    display.say(_headline(options, model, len(tokens), device))
    progress = _resume(options, recipe, model, optimizer, display)
    done = progress["step"]
    saver = Saver(options.save, model, optimizer) if options.save else None
    display.check_metrics()  # only now: it may lie in the checkpoint's folder, which must be claimed empty
    loss_before = held_out_loss(model, corpus, device)

    with display.bar:
        display.bar.console.show_cursor()  # Ctrl-C kills a rank before it could bring the cursor back
        for step in range(done + 1, options.steps + 1):
            for group in optimizer.param_groups:
                group["lr"] = learning_rate(options, step)
            torch.manual_seed((options.seed * 1_000_003 + step) * ranks + rank)  # dropout repeats on a resume
            microbatches = microbatches_of(corpus, options, step, device)
            loss = train_step(
                model, buffers, optimizer, microbatches, options.batch * options.context / ranks
            )
            report = optimizer.report
            display.step(
                step, _sum_over_ranks(loss) / ranks, float(report["grad_norm"]), bool(report["skipped"])
            )
            progress = {"step": step, "recipe": recipe}
            if saver:
                saver.check(device)
                if step < options.steps and step % (options.save_every or options.steps) == 0:
                    saver.start(progress)
            if step == done + 1 and step < options.steps:
                stopwatch.reset()  # the first step loads or compiles the kernels
    share = stopwatch.share()
    if saver:
        saver.save(progress)

    display.say(f"Held-out loss: {loss_before:.3f} before, {held_out_loss(model, corpus, device):.3f} after.")
    if done < options.steps:
        display.say(
            f"Optimizer side (accumulate, reduce, clip, update, wait for ranks): {share:.0%} of the time."
        )


def learning_rate(options: Options, step: int) -> float:
    return options.learning_rate * min(1.0, step / WARMUP_STEPS)


def microbatches_of(corpus: Corpus, options: Options, step: int, device: torch.device) -> list[Tensor]:
    rows = corpus.batch(step, options.batch).tensor_split(dist.get_world_size())[dist.get_rank()]
    return list(rows.to(device).tensor_split(options.microbatches))


def reduction_settings(options: Options, ranks: int) -> dict[str, Any]:
    """The arguments of `GradBuffers` that the flags stand for."""
    settings: dict[str, Any] = {"wire": options.wire.dtype, "compact_sums": options.compact_sums}
    if options.path is ReductionPath.replicate:
        return settings
    if options.path is not ReductionPath.hsdp:
        return {**settings, "shard": "dp", "zero_stage": 2 if options.path is ReductionPath.zero2 else 1}
    shards = options.shards or int(os.environ.get("LOCAL_WORLD_SIZE", ranks))
    if ranks % shards:
        raise CommandError(f"{ranks} ranks do not make groups of {shards}. Pass --shards that divides them.")
    mesh = Mesh.create({"replicate": ranks // shards, "shard": shards})
    return {**settings, "mesh": mesh, "replicate": "replicate", "shard": "shard"}


@torch.no_grad()
def held_out_loss(model: nn.Module, corpus: Corpus, device: torch.device) -> float:
    model.eval()
    total = torch.zeros((), device=device)
    for rows in corpus.held_out.split(8)[dist.get_rank() :: dist.get_world_size()]:
        total += summed_loss(model, rows.to(device))
    model.train()
    return _sum_over_ranks(total) / corpus.held_out[:, 1:].numel()


def _round_weights(model: nn.Module) -> None:
    """`model.to` would round the buffers too, and rotary frequencies in bf16 misplace the later tokens."""
    for parameter in model.parameters():
        parameter.data = parameter.data.bfloat16()


def _check_batch_fits(options: Options, ranks: int, device: torch.device) -> None:
    tokens = options.batch * options.context
    at_once = tokens // (options.microbatches * ranks) * int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    check_memory(
        8 * tokens + (_ACTIVATION_BYTES * at_once if device.type == "cpu" else 0),
        f"A batch of {options.batch:,} rows of {options.context:,} tokens",
        "Pass a smaller --batch or --context, or more --microbatches.",
    )


def _resume(
    options: Options, recipe: Recipe, model: nn.Module, optimizer: ComposedOptimizer, display: Display
) -> dict[str, Any]:
    """How many steps are already done, and by which recipe."""
    if options.resume is None:
        return {"step": 0}
    try:
        extra = load_checkpoint(options.resume, model, optimizer)
    except FileNotFoundError:
        if not options.resumes_in_place:
            raise CommandError(
                f"There is no checkpoint in {options.resume}. Pass --resume the folder of an earlier --save."
            ) from None
        display.say(f"There is no checkpoint in {printable(options.resume)} yet, so this run starts afresh.")
        return {"step": 0}
    if not isinstance(extra, dict) or not isinstance(extra.get("step"), int):
        raise CommandError(
            f"{options.resume} was not saved by `gradkit train`, so it has no step to resume from. "
            "Pass another --resume."
        )
    saved = extra.get("recipe", {})
    changed = changed_flags(saved, recipe)
    if changed and options.resumes_in_place:  # a forgotten --text would cost the checkpoint
        raise CommandError(
            f"{options.resume} was trained with {as_typed(saved, changed)}, and this run would replace it. "
            "Pass the same flags again, or another folder to --save."
        )
    display.say(f"Resuming after step {extra['step']}.")
    if changed:
        display.say(f"The checkpoint was trained with {as_typed(saved, changed)}, so the curve will differ.")
    return extra


def _sum_over_ranks(value: Tensor) -> float:
    dist.all_reduce(value)
    return float(value)


def _headline(options: Options, model: nn.Module, tokens: int, device: torch.device) -> str:
    backend, ranks = kernels.backend_for(device).name, dist.get_world_size()
    name, numel = printable(options.model or "Byte-level GPT"), sum(p.numel() for p in model.parameters())
    return (
        f"{name}: {numel:,} bf16 parameters, {tokens:,} tokens of text.\n"
        f"{ranks} rank{'s' * (ranks > 1)} on {device.type} ({dist.get_backend()}), "
        f"{options.path.value} path, {options.wire.value} wire. "
        f"Master: {options.master_dtype.value}. Moments: {options.moment_dtype.value}. "
        f"Optimizer: {options.optimizer.value}.{' Sums: compact.' * options.compact_sums}"
        f"{' State: in host memory.' * options.offload_state}\n"
        f"Kernel back end: {backend} ({_LIBRARIES.get(backend, 'custom')})."
    )
