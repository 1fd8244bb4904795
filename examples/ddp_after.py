"""A small language model under DDP, with accumulation, clipping and a schedule."""

import os

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from gradkit.step import compose

VOCABULARY, WIDTH, STEPS, MICROBATCHES = 64, 32, 20, 2


def batches(step: int, rank: int) -> Tensor:
    """Microbatches of rows that count in threes."""
    seeded = torch.Generator().manual_seed(1000 * step + rank)
    starts = torch.randint(VOCABULARY, (MICROBATCHES, 4, 1), generator=seeded)
    return (starts + 3 * torch.arange(9)) % VOCABULARY


def backward(model: nn.Module, tokens: Tensor) -> Tensor:
    loss = nn.functional.cross_entropy(model(tokens[:, :-1]).mT, tokens[:, 1:])
    (loss / MICROBATCHES).backward()
    return loss.detach()


def main() -> None:
    device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if torch.cuda.is_available() else "cpu")
    if device.type == "cuda":
        torch.cuda.set_device(device)
    dist.init_process_group(dist.get_default_backend_for_device(device))

    torch.manual_seed(0)
    layers = nn.Embedding(VOCABULARY, WIDTH), nn.Linear(WIDTH, WIDTH), nn.GELU(), nn.Linear(WIDTH, VOCABULARY)
    model = DistributedDataParallel(nn.Sequential(*layers).to(device))
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.03)
    optimizer = compose(model, optimizer, zero_stage=1)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, STEPS)

    for step in range(STEPS):
        *first, last = batches(step, dist.get_rank()).to(device)
        with model.no_sync():
            for tokens in first:
                backward(model, tokens)
        loss = backward(model, last)
        norm = nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()
        if dist.get_rank() == 0:
            print(f"step {step} loss {loss:.5f} norm {norm:.5f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
