"""Training a large embedding table with sparse gradients, as a recommender does."""

import itertools
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from gradkit.step import compose
from gradkit.tools.bench.harness.workload import Workload, worst
from gradkit.tools.bench.peers.trainer import CHECKED_STEPS, Trainer
from gradkit.tools.bench.workloads.one_line import Options, Script, with_and_without

ROWS, WIDTH, HIDDEN = 500_000, 64, 256
BATCHES, BATCH, LOOKUPS = 8, 256, 8  # each of a batch's samples looks up that many rows
TOLERANCE = 0.01
OPTIMIZERS: dict[str, Callable[..., torch.optim.Optimizer]] = {
    "SGD": partial(torch.optim.SGD, lr=0.1),
    "Adagrad": partial(torch.optim.Adagrad, lr=0.001, eps=1e-3),
}
CPU = torch.device("cpu")  # DDP has no sparse all-reduce on NCCL


def table(label: str, rows: int, optimizer: str, options: Options | None) -> Workload:
    build, small = partial(_script, rows, optimizer), partial(_script, BATCH, optimizer)
    check_for = partial(_check_for, rows, optimizer)
    return with_and_without(label, options, Script(build, small, check_for, TOLERANCE, rows * WIDTH, CPU))


def _model(rows: int) -> nn.Sequential:
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        layers = nn.Linear(LOOKUPS * WIDTH, HIDDEN), nn.Tanh(), nn.Linear(HIDDEN, 1)
        model = nn.Sequential(nn.Embedding(rows, WIDTH, sparse=True), nn.Flatten(), *layers)
    next(model.parameters()).detach().mul_(0.01)  # so that fp32 shows a small update
    return model


def _batches(rows: int, rank: int) -> Tensor:
    return torch.randint(rows, (BATCHES, BATCH, LOOKUPS), generator=torch.Generator().manual_seed(1 + rank))


def _step(model: nn.Module, optimizer: torch.optim.Optimizer, batch: Tensor) -> None:
    loss: Any = (model(batch) - 1).square().mean()
    loss.backward()
    with torch.sparse.check_sparse_tensor_invariants(False):  # or Adagrad warns that nobody has chosen
        optimizer.step()
    optimizer.zero_grad()


def _script(rows: int, name: str, is_distributed: bool, line: Options | None) -> Trainer:
    model: nn.Module = _model(rows)
    if is_distributed:
        model = nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
    optimizer, batches = (
        OPTIMIZERS[name](model.parameters()),
        itertools.cycle(_batches(rows, dist.get_rank())),
    )
    if line is not None:
        optimizer = compose(model, optimizer, **line)
    return Trainer(model, lambda: _step(model, optimizer, next(batches)))


def _check_for(rows: int, name: str, ranks: int) -> Callable[[Trainer], float]:
    model = _model(rows).double()
    before, optimizer = [p.detach().clone() for p in model.parameters()], OPTIMIZERS[name](model.parameters())
    for batch in torch.cat([_batches(rows, rank)[:CHECKED_STEPS] for rank in range(ranks)], dim=1):
        _step(model, optimizer, batch)
    after = [weight.detach() for weight in model.parameters()]
    moves = list(map(torch.dist, before, after))

    def error_of(trainer: Trainer) -> float:
        """The worst of any tensor, as a share of how far it should have moved."""
        for _ in range(CHECKED_STEPS):
            trainer.step()
        found = zip(trainer.model.parameters(), after, moves, strict=True)
        return worst(
            *(float(torch.dist(ours.detach().double(), exact) / move) for ours, exact, move in found)
        )

    return error_of
