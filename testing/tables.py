"""A model with a sparse table, and its training beside plain torch in fp64."""

import contextlib

import torch
import torch.distributed as dist
from torch import nn

from gradkit.step import ClipNorm, compose

ROWS, WIDTH, MAX_NORM = 30, 3, 0.5


class Recommender(nn.Module):
    def __init__(self, rows=ROWS, sparse=True):
        super().__init__()
        torch.manual_seed(0)
        self.table, self.head = nn.Embedding(rows, WIDTH, sparse=sparse), nn.Linear(WIDTH, 2)

    def forward(self, indices):
        return self.head(self.table(indices).sum(1))


def lookups(step, rank):
    """Some rows come twice, and the ranks have unequally many."""
    return torch.randint(ROWS, (2 + rank, 5), generator=torch.Generator().manual_seed(10 * step + rank))


def backward(model, step, rank, weight=1.0):
    indices = lookups(step, rank).to(next(model.parameters()).device)
    (model(indices).square().mean() * weight).backward()


def reference_step(exact, optimizer, step, ranks, microbatches):
    for microbatch in range(microbatches):
        for rank in range(ranks):
            backward(exact, microbatches * step + microbatch, rank, 1 / ranks)
    norm = nn.utils.clip_grad_norm_(exact.parameters(), MAX_NORM)
    optimizer.step()
    optimizer.zero_grad()
    return norm


def follows_one_process(make_optimizer, clip, device="cpu", **options):
    """Without a `clip` of the script's, a stage clips."""
    rank, ranks = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
    model, exact = Recommender().to(device), Recommender(sparse=False).double()
    stages, reference = [] if clip else [ClipNorm(MAX_NORM)], make_optimizer(exact.parameters())
    optimizer = compose(model, make_optimizer(model.parameters()), stages=stages, **options)
    for step in range(3):
        for microbatch in range(2):
            with optimizer.no_sync() if step and not microbatch else contextlib.nullcontext():
                backward(model, 2 * step + microbatch, rank)
        assert model.table.weight.grad.is_sparse
        norm = clip(model) if clip else None
        optimizer.step()
        optimizer.zero_grad()
        expected = reference_step(exact, reference, step, ranks, microbatches=2)
        assert expected > MAX_NORM
        torch.testing.assert_close((norm if clip else optimizer.report["grad_norm"]).cpu(), expected.float())
    optimizer.buffers.close()
    torch.testing.assert_close(model.cpu().state_dict(), exact.float().state_dict())
