"""The peak memory of a load, as a multiple of that of training. It reads the resident set, so it needs Linux.

From the repository's root: python -m benchmarks.load_memory
"""

import tempfile
from typing import Any

import torch
from torch import nn
from torch.distributed.checkpoint import load, save
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

from gradkit.step import compose, load_checkpoint, save_checkpoint
from gradkit.tools.bench.harness.peak_memory import PeakMemory
from testing.ranks import RankPools

ROWS: dict[str, tuple[torch.dtype, dict[str, Any]]] = {
    "fp32": (torch.float32, {}),
    "fp32, ZeRO-1": (torch.float32, {"zero_stage": 1}),
    "bf16, ZeRO-2": (torch.bfloat16, {"zero_stage": 2}),
    "bf16, int8 state": (torch.bfloat16, {"moment_dtype": torch.int8, "master_dtype": torch.int8}),
}


def ratios(folder: str, row: str, width: int) -> list[float]:
    """For a resume, a load in the middle of a run, and the same through torch's route."""
    dtype, options = ROWS[row]

    def built() -> Any:
        layers = [nn.Embedding(8 * width, width), *(nn.Linear(width, width) for _ in range(24))]
        model = nn.Sequential(*layers).to(dtype)
        return model, compose(model, torch.optim.AdamW(model.parameters()), **options)

    def train(model: Any, optimizer: Any) -> None:
        for _ in range(2):
            model(torch.arange(4)).sum().backward()
            optimizer.step()

    def through_torch(path: str, model: Any, optimizer: Any) -> None:
        weights, state = get_state_dict(model, optimizer)
        load({"model": weights, "optimizer": state}, checkpoint_id=f"{path}-dcp")
        set_state_dict(model, optimizer, model_state_dict=weights, optim_state_dict=state)

    def peak_of(action: Any, *arguments: Any) -> int:
        memory.restart_peak()
        action(*arguments)
        return memory.peak_bytes() or 0

    path, memory = f"{folder}/{width}", PeakMemory(torch.device("cpu"))
    run = built()
    training = peak_of(train, *run)
    save_checkpoint(path, *run)
    save(dict(zip(("model", "optimizer"), get_state_dict(*run), strict=True)), checkpoint_id=f"{path}-dcp")
    later = [peak_of(action, path, *run) for action in (load_checkpoint, through_torch)]
    del run
    return [peak / training for peak in (peak_of(load_checkpoint, path, *built()), *later)]


def main() -> None:
    print("| Set-up | Resuming | In the middle of a run | Through torch's route |\n|---|---:|---:|---:|")
    for row in ROWS:
        ranks = RankPools()
        with tempfile.TemporaryDirectory() as folder:
            ranks(2, ratios, folder, row, 64, timeout=600)  # imports and compiles
            found = ranks(2, ratios, folder, row, 1536, timeout=600)
        ranks.close()
        print(f"| {row} | {' | '.join(f'{max(each):.2f}x' for each in zip(*found, strict=True))} |")


if __name__ == "__main__":
    main()
