"""FSDP2 with tensor parallelism over pairs of ranks. Muon updates the hidden matrices, and AdamW the rest."""

import os

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from gradkit.step import ClipNorm, ComposedOptimizer, SkipNonFinite, muon_groups

VOCABULARY, WIDTH, STEPS = 64, 32, 20


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.up, self.down = nn.Linear(WIDTH, 4 * WIDTH, bias=False), nn.Linear(4 * WIDTH, WIDTH, bias=False)

    def forward(self, hidden: Tensor) -> Tensor:
        result: Tensor = hidden + self.down(nn.functional.gelu(self.up(hidden)))
        return result


def build() -> nn.Sequential:
    torch.manual_seed(0)
    return nn.Sequential(nn.Embedding(VOCABULARY, WIDTH), Block(), Block(), nn.Linear(WIDTH, VOCABULARY))


def batch(step: int, replica: int) -> Tensor:
    """Rows that count in threes."""
    starts = torch.randint(VOCABULARY, (8, 1), generator=torch.Generator().manual_seed(1000 * step + replica))
    return (starts + 3 * torch.arange(9)) % VOCABULARY


def main() -> None:
    device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if torch.cuda.is_available() else "cpu")
    if device.type == "cuda":
        torch.cuda.set_device(device)
    dist.init_process_group(dist.get_default_backend_for_device(device))
    if dist.get_world_size() % 2:
        raise SystemExit("Tensor parallelism takes pairs of ranks here. Start 2, 4 or another even number.")
    mesh = init_device_mesh(device.type, (dist.get_world_size() // 2, 2), mesh_dim_names=("dp", "tp"))

    model = build().to(device)
    for block in (model[1], model[2]):
        parallelize_module(block, mesh["tp"], {"up": ColwiseParallel(), "down": RowwiseParallel()})
        fully_shard(block, mesh=mesh["dp"])
    fully_shard(model, mesh=mesh["dp"])

    # After sharding, which replaces the parameters. The layouts are read from their DTensors.
    groups = muon_groups(model, muon={"lr": 0.02}, adamw={"lr": 0.01})
    optimizer = ComposedOptimizer(groups, stages=[SkipNonFinite(), ClipNorm(0.5)], mesh=mesh)

    for step in range(STEPS):
        tokens = batch(step, mesh["dp"].get_local_rank()).to(device)  # a pair shares its batch
        loss = nn.functional.cross_entropy(model(tokens[:, :-1]).mT, tokens[:, 1:])
        loss.backward()
        optimizer.step()
        if dist.get_rank() == 0:
            print(f"step {step} loss {loss:.5f} norm {optimizer.report['grad_norm']:.5f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
