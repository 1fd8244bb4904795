"""What each precision, wire and optimizer gives in held-out loss, on the default model of `gradkit train`.

Prints a Markdown table, and draws the curves. Two ranks see the same batches in every set-up.
"""

import argparse
import functools
import statistics
from pathlib import Path

import torch
import torch.distributed as dist
from matplotlib.figure import Figure

from gradkit.tools.choices import Device, WireName
from gradkit.tools.launch import run_on_ranks
from gradkit.tools.train.corpus import Corpus
from gradkit.tools.train.loop import set_up, summed_loss, train_step
from gradkit.tools.train.models import model_and_tokens
from gradkit.tools.train.options import Options
from gradkit.tools.train.run import held_out_loss, learning_rate, microbatches_of
from gradkit.tools.train.text import read_text

POINTS = 10
BASELINE = "torch, fp32"


def with_torch(dtype, model, options):
    ddp = torch.nn.parallel.DistributedDataParallel(model.to(dtype))
    optimizer = torch.optim.AdamW(model.parameters(), options.learning_rate, fused=True)

    def step(microbatches, tokens):
        with ddp.no_sync():
            for rows in microbatches[:-1]:
                (summed_loss(ddp, rows) / tokens).backward()
        (summed_loss(ddp, microbatches[-1]) / tokens).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()

    return optimizer, step


def with_gradkit(wire, model, options, muon=False):
    buffers, optimizer = set_up(
        model.bfloat16(), options.learning_rate, muon=muon, shard="dp", wire=wire.dtype
    )
    return optimizer, functools.partial(train_step, model, buffers, optimizer)


SET_UPS = {
    BASELINE: functools.partial(with_torch, torch.float32),
    "torch, bf16": functools.partial(with_torch, torch.bfloat16),
    **{f"gradkit, {wire.value} wire": functools.partial(with_gradkit, wire) for wire in WireName},
    "gradkit, bf16 wire, Muon": functools.partial(with_gradkit, WireName.bf16, muon=True),
}


def curve(build, options, device):
    torch.manual_seed(options.seed)
    model, tokens = model_and_tokens(None, read_text(None), options.context)
    corpus, losses = Corpus(tokens, options.context, options.seed), {}
    optimizer, step = build(model.to(device), options)
    for number in range(1, options.steps + 1):
        # Decaying to zero takes the noise of the last batches out of the comparison.
        for group in optimizer.param_groups:
            group["lr"] = learning_rate(options, number) * (1 - (number - 1) / options.steps)
        step(microbatches_of(corpus, options, number, device), options.batch * options.context / 2)
        if (options.steps - number) % max(1, options.steps // POINTS) == 0:
            losses[number] = held_out_loss(model, corpus, device)
    return losses


def compare(steps, seeds, plot, device):
    curves = {
        name: [curve(build, Options(steps=steps, seed=seed), device) for seed in range(seeds)]
        for name, build in SET_UPS.items()
    }
    if dist.get_rank() == 0:
        print_table({name: [losses[steps] for losses in runs] for name, runs in curves.items()})
        draw(curves, plot)


def print_table(finals):
    print("| Set-up | Held-out loss | Above fp32 | Above fp32, seed by seed |\n|---|---|---|---|")
    for name, losses in finals.items():
        gaps = [loss - baseline for loss, baseline in zip(losses, finals[BASELINE], strict=True)]
        each = ", ".join(f"{gap:+.3f}" for gap in gaps)
        print(f"| {name} | {statistics.mean(losses):.3f} | {statistics.mean(gaps):+.3f} | {each} |")


def draw(curves, path):
    figure = Figure(figsize=(9, 3.4), layout="constrained")
    whole, gap = figure.subplots(1, 2)
    steps = list(curves[BASELINE][0])
    means = {
        name: torch.tensor([list(run.values()) for run in runs]).mean(0) for name, runs in curves.items()
    }
    for name, mean in means.items():
        whole.plot(steps, mean, label=name)
        gap.plot(steps, mean - means[BASELINE])
    whole.set(xlabel="step", title="Held-out loss, mean of the seeds")
    gap.set(xlabel="step", title="Above torch in fp32")
    whole.legend(fontsize=8)
    figure.savefig(path, dpi=110)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=Options.steps)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--plot", type=Path, default=Path("convergence.png"))
    arguments = parser.parse_args()
    run_on_ranks(functools.partial(compare, arguments.steps, arguments.seeds, arguments.plot), 2, Device.cpu)
