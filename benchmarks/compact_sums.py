"""What compact sums cost in precision: the error of a sum, and held-out loss. Nothing is timed.

From the repository's root: python -m benchmarks.compact_sums error|loss
"""

import argparse
import statistics

import torch

from gradkit.grad_buffers import GradBuffers
from gradkit.tools.train.corpus import Corpus
from gradkit.tools.train.loop import set_up, summed_loss, train_step
from gradkit.tools.train.models import model_and_tokens
from gradkit.tools.train.run import WARMUP_STEPS
from gradkit.tools.train.text import read_text

COUNTS = [4, 16, 64, 128, 256, 512, 1024]


def errors_of(found, exact):
    """`|found - exact| / |exact|` in the 2-norm: of all gradients, and of the worst tensor."""
    gaps = torch.stack([(ours.double() - right).norm() for ours, right in zip(found, exact, strict=True)])
    norms = torch.stack([right.norm() for right in exact])
    return (gaps.norm() / norms.norm()).item(), (gaps / norms).max().item()


def error(arguments):
    """The gradients are computed in fp32 and rounded, since few CPUs are quick in bf16."""
    torch.manual_seed(0)
    model, tokens = model_and_tokens(arguments.model, read_text(None), arguments.context)
    corpus, weights = Corpus(tokens, arguments.context, 0), list(model.float().eval().parameters())
    twins = [torch.empty_like(weight, dtype=torch.bfloat16).requires_grad_() for weight in weights]
    buffers = GradBuffers(twins, compact_sums=True)
    exact, plain = (
        [torch.zeros_like(w, dtype=dtype) for w in weights] for dtype in (torch.float64, torch.bfloat16)
    )
    print("| Microbatches | Compact sums | Their worst tensor | Sums in bf16 | One rounding to bf16 |")
    print("|" + "---:|" * 5)
    for count in range(1, arguments.microbatches + 1):
        loss = summed_loss(model, corpus.batch(count, 1)) / arguments.context
        gradients = [each.bfloat16() for each in torch.autograd.grad(loss, weights)]
        buffers.add(twins, gradients)
        for totals in (exact, plain):
            for total, gradient in zip(totals, gradients, strict=True):
                total += gradient
        if count in COUNTS:
            found = errors_of(map(buffers.full_grad, twins), exact)
            peers = (errors_of(each, exact)[0] for each in (plain, map(torch.Tensor.bfloat16, exact)))
            print(f"| {count:,} |", *(f"{each:.3%} |" for each in (*found, *peers)), flush=True)


def final_loss(arguments, seed, compact_sums):
    torch.manual_seed(seed)
    model, tokens = model_and_tokens(None, read_text(None), arguments.context)
    corpus = Corpus(tokens, arguments.context, seed)
    buffers, optimizer = set_up(model.bfloat16(), arguments.lr, compact_sums=compact_sums)
    for step in range(1, arguments.steps + 1):
        share = min(1, step / WARMUP_STEPS) * (1 - (step - 1) / arguments.steps)
        optimizer.param_groups[0]["lr"] = arguments.lr * share
        microbatches = corpus.batch(step, arguments.batch).chunk(arguments.microbatches)
        train_step(model, buffers, optimizer, microbatches, arguments.batch * arguments.context)
    with torch.no_grad():
        total = sum(summed_loss(model, rows) for rows in corpus.held_out.split(8))
    return total.item() / corpus.held_out[:, 1:].numel()


def loss(arguments):
    print("| Sums | Held-out loss | Seed by seed |\n|---|---:|---|")
    for name, compact_sums in (("fp32", False), ("compact", True)):
        losses = [final_loss(arguments, seed, compact_sums) for seed in range(arguments.seeds)]
        each = ", ".join(f"{found:.4f}" for found in losses)
        print(f"| {name} | {statistics.mean(losses):.4f} | {each} |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(required=True)
    for run, defaults in [
        (error, {"model": "distilbert/distilgpt2", "context": 32, "microbatches": COUNTS[-1]}),
        (loss, {"steps": 400, "batch": 32, "microbatches": 16, "context": 64, "lr": 3e-3, "seeds": 3}),
    ]:
        command = commands.add_parser(run.__name__)
        command.set_defaults(run=run)
        for name, default in defaults.items():
            command.add_argument(f"--{name}", type=type(default), default=default)
    arguments = parser.parse_args()
    arguments.run(arguments)
