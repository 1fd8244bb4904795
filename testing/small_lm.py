"""A small language model, its batches, and the run of plain torch in one process that others must follow."""

import copy
import functools
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.functional import cross_entropy, gelu

VOCABULARY, WIDTH, ROWS, LENGTH = 23, 10, 12, 6
IGNORED = -100
MAX_NORM = 0.5
# With a usual eps, Adam hardly notices a gradient of the wrong scale.
ADAMW = {"lr": 1e-2, "eps": 1e-2, "weight_decay": 0.1}


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 14), nn.Linear(14, WIDTH)

    def forward(self, x):
        return x + self.down(gelu(self.up(self.norm(x))))


class SmallLM(nn.Module):
    def __init__(self, tied=False, block=Block):
        super().__init__()
        torch.manual_seed(0)
        self.embed = nn.Embedding(VOCABULARY, WIDTH)
        self.blocks = nn.Sequential(Block(), block())
        self.head = nn.Linear(WIDTH, VOCABULARY, bias=False)
        if tied:
            self.embed.weight = self.head.weight

    def forward(self, tokens):
        return self.head(self.blocks(self.embed(tokens)))


class Run(NamedTuple):
    weights: dict
    norms: list


def batch(step, ragged=False):
    """Tokens and targets. Ragged rows have from none to all of their targets."""
    generator = torch.Generator().manual_seed(step)
    tokens = torch.randint(VOCABULARY, (ROWS, LENGTH), generator=generator)
    targets = (tokens * 3 + 1) % VOCABULARY
    if ragged:
        lengths = torch.randint(LENGTH + 1, (ROWS, 1), generator=generator)
        targets = targets.masked_fill(torch.arange(LENGTH) >= lengths, IGNORED)
    return tokens, targets


def microbatches(step, count, rank=0, ranks=1, ragged=False):
    """One rank's share of the batch, in `count` pieces."""
    return list(zip(*(each.chunk(ranks)[rank].chunk(count) for each in batch(step, ragged)), strict=True))


def loss_of(logits, targets, reduction="mean"):
    return cross_entropy(logits.float().flatten(0, 1), targets.flatten(), reduction=reduction)


def adamw(named):
    return [torch.optim.AdamW(named.values(), **ADAMW)]


def one_process(model, steps, *, optimizers=adamw, pieces=1, ragged=False, max_norm=MAX_NORM, loss_scale=1):
    """Trains a copy with fp32 masters, torch's clip and torch's optimizers, on the batches of `steps`."""
    model = copy.deepcopy(model)
    masters = {name: p.detach().float().clone() for name, p in model.named_parameters()}
    updaters, norms = optimizers(masters), []
    for step in steps:
        for tokens, targets in microbatches(step, pieces, ragged=ragged):
            (loss_of(model(tokens), targets) * loss_scale).backward()
            for name, parameter in model.named_parameters():
                if parameter.grad is not None:
                    grad, so_far = parameter.grad.float() / (pieces * loss_scale), masters[name].grad
                    masters[name].grad, parameter.grad = grad if so_far is None else so_far + grad, None
        norms.append(nn.utils.clip_grad_norm_(masters.values(), max_norm).item())
        for optimizer in updaters:
            optimizer.step()
            optimizer.zero_grad()
        for name, parameter in model.named_parameters():
            parameter.data.copy_(masters[name])
    return Run(weights_of(model), norms)


def train(model, optimizer, steps, *, no_sync, rank=None, ranks=None, pieces=2):
    """The loop of the README."""
    rank, ranks = (dist.get_rank(), dist.get_world_size()) if rank is None else (rank, ranks)
    norms = []
    for step in steps:
        *first, last = microbatches(step, pieces, rank, ranks)
        with no_sync():
            for tokens, targets in first:
                (loss_of(model(tokens), targets) / pieces).backward()
        (loss_of(model(last[0]), last[1]) / pieces).backward()
        optimizer.step()
        norms.append(optimizer.report["grad_norm"].item())
    return norms


def weights_of(model):
    whole = {k: p.full_tensor() if hasattr(p, "full_tensor") else p for k, p in model.named_parameters()}
    return {name: weight.detach().clone() for name, weight in whole.items()}


def error_of(weights, expected, start):
    """The distance from the expected weights, as a share of how far those have moved."""

    def distance(one, other):
        squares = [(one[name].double() - other[name].double()).square().sum() for name in weights]
        return functools.reduce(torch.add, squares).sqrt().item()

    return distance(weights, expected) / distance(expected, start)


def assert_follows(runs, expected, start, tolerance):
    """Ranks agree bit for bit on whatever they share, and stay near `expected`, in which clipping fired."""
    assert sum(norm > 1.05 * MAX_NORM for norm in expected.norms) >= len(expected.norms) // 3
    weights = {}
    for run in runs:
        assert run.norms == runs[0].norms
        for name, weight in run.weights.items():
            assert torch.equal(weights.setdefault(name, weight), weight), name
    assert weights.keys() == expected.weights.keys()
    torch.testing.assert_close(runs[0].norms, expected.norms, rtol=tolerance, atol=0)
    assert error_of(weights, expected.weights, weights_of(start)) < tolerance
