"""What each format of AdamW's state costs in held-out loss, beside fp32 state and bitsandbytes.

Prints a Markdown table. Each run is one process with one thread, and all set-ups see the same batches.
"""

import argparse
import functools
import importlib.util
import multiprocessing
import statistics
from concurrent.futures import ProcessPoolExecutor

import torch

from gradkit.clip import clip_grad_norm_
from gradkit.step import FusedAdamW
from gradkit.tools.train.corpus import Corpus
from gradkit.tools.train.loop import summed_loss
from gradkit.tools.train.models import model_and_tokens
from gradkit.tools.train.run import WARMUP_STEPS
from gradkit.tools.train.text import read_text

CONTEXT = 64
BASELINE, BITSANDBYTES = "fp32 master, fp32 moments", "bitsandbytes AdamW8bit"
FORMATS = {
    BASELINE: (torch.float32, torch.float32),
    "int16 master, bf16 moments": (torch.int16, torch.bfloat16),
    "int8 master, int8 moments": (torch.int8, torch.int8),
    "no master, int8 moments": (None, torch.int8),
}


def optimizer_of(name, parameters, lr):
    if name == BITSANDBYTES:
        return importlib.import_module("bitsandbytes.optim").AdamW8bit(parameters, lr)
    return FusedAdamW(parameters, lr, master_dtype=FORMATS[name][0], moment_dtype=FORMATS[name][1])


def final_loss(arguments, run):
    name, seed = run
    torch.set_num_threads(1)
    torch.manual_seed(seed)
    model, tokens = model_and_tokens(arguments.model, read_text(None), CONTEXT)
    corpus = Corpus(tokens, CONTEXT, seed)
    optimizer = optimizer_of(name, model.bfloat16().eval().parameters(), arguments.lr)
    for step in range(1, arguments.steps + 1):
        # Decaying to zero takes the noise of the last batches out, and makes late updates very small.
        share = min(1, step / WARMUP_STEPS) * (1 - (step - 1) / arguments.steps)
        optimizer.param_groups[0]["lr"] = arguments.lr * share
        (summed_loss(model, corpus.batch(step, arguments.batch)) / (arguments.batch * CONTEXT)).backward()
        clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
    with torch.no_grad():
        return (
            sum(summed_loss(model, rows) for rows in corpus.held_out.split(8)).item()
            / corpus.held_out[:, 1:].numel()
        )


def compare(arguments):
    names = [*FORMATS, *[BITSANDBYTES] * bool(importlib.util.find_spec("bitsandbytes"))]
    runs = [(name, seed) for name in names for seed in range(arguments.seeds)]
    print("| Set-up | Held-out loss | Seed by seed | Above fp32 state, seed by seed |\n|---|---:|---|---|")
    with ProcessPoolExecutor(arguments.jobs, multiprocessing.get_context("spawn")) as pool:
        results, baseline = pool.map(functools.partial(final_loss, arguments), runs), None
        for name in names:
            losses = [next(results) for _ in range(arguments.seeds)]
            baseline = baseline or losses
            each = ", ".join(f"{loss:.3f}" for loss in losses)
            gaps = ", ".join(f"{loss - base:+.3f}" for loss, base in zip(losses, baseline, strict=True))
            print(f"| {name} | {statistics.mean(losses):.3f} | {each} | {gaps} |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", help="A Hugging Face causal model to fine-tune, not the byte-level GPT.")
    parser.add_argument("--steps", type=int, default=2000)
    parser.add_argument("--batch", type=int, default=12)
    parser.add_argument("--lr", type=float, default=3e-3)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--jobs", type=int, default=2)
    compare(parser.parse_args())
