"""Two pipeline stages, each with ZeRO-1 over its replicas. With --checkpoint, it saves and resumes."""

import argparse
import contextlib
import os

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.pipelining import PipelineStage, Schedule1F1B

from gradkit.grad_buffers import attach_schedule
from gradkit.step import ClipNorm, SkipNonFinite, compose, load_checkpoint, save_checkpoint

VOCABULARY, WIDTH, MICROBATCHES = 64, 32, 4


def build() -> nn.Sequential:
    torch.manual_seed(0)
    first = nn.Embedding(VOCABULARY, WIDTH), nn.Linear(WIDTH, WIDTH), nn.GELU()
    return nn.Sequential(*first, nn.Linear(WIDTH, WIDTH), nn.GELU(), nn.Linear(WIDTH, VOCABULARY))


def batch(step: int, replica: int) -> Tensor:
    """Rows that count in threes."""
    starts = torch.randint(VOCABULARY, (8, 1), generator=torch.Generator().manual_seed(1000 * step + replica))
    return (starts + 3 * torch.arange(9)) % VOCABULARY


def loss_of(logits: Tensor, targets: Tensor) -> Tensor:
    return nn.functional.cross_entropy(logits.mT, targets)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--checkpoint", help="a folder that all ranks share")
    options = parser.parse_args()

    device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if torch.cuda.is_available() else "cpu")
    if device.type == "cuda":
        torch.cuda.set_device(device)
    dist.init_process_group(dist.get_default_backend_for_device(device))
    if dist.get_world_size() % 2:
        raise SystemExit("There are two pipeline stages. Start 2, 4 or another even number of ranks.")
    mesh = init_device_mesh(device.type, (2, dist.get_world_size() // 2), mesh_dim_names=("pp", "dp"))
    place, replica = mesh["pp"].get_local_rank(), mesh["dp"].get_local_rank()

    # A slice keeps the names of the whole model, by which a checkpoint tells the layers apart.
    model = (build()[3:] if place else build()[:3]).to(device)
    adamw = torch.optim.AdamW(model.parameters(), lr=0.03)
    optimizer = compose(model, adamw, zero_stage=1, stages=[SkipNonFinite(), ClipNorm(0.2)], mesh=mesh)
    stage = PipelineStage(model, place, 2, device, group=mesh["pp"].get_group())
    schedule = Schedule1F1B(stage, MICROBATCHES, loss_fn=loss_of)
    attach_schedule(schedule)

    done = 0
    if options.checkpoint:
        with contextlib.suppress(FileNotFoundError):  # raised only if nothing was ever saved there
            done = load_checkpoint(options.checkpoint, model, optimizer)["steps"]
    for step in range(done, options.steps):
        tokens, losses = batch(step, replica).to(device), list[Tensor]()
        if place == 0:
            schedule.step(tokens[:, :-1].contiguous())  # or torch 2.11 refuses its strides
        else:
            schedule.step(target=tokens[:, 1:], losses=losses)
        optimizer.step()
        if losses and replica == 0:
            print(
                f"step {step} loss {sum(losses) / len(losses):.5f} norm {optimizer.report['grad_norm']:.5f}"
            )
    if options.checkpoint:
        save_checkpoint(options.checkpoint, model, optimizer, extra={"steps": max(done, options.steps)})
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
