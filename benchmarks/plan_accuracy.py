"""`gradkit plan` beside the peaks of real runs of a small Llama, as a table. It needs transformers.

From the repository's root, by torch's CUDA allocator on the stand-ins, or by the resident set on a CPU:

    python -m testing.cuda 2.16.0 -m benchmarks.plan_accuracy
    python -m benchmarks.plan_accuracy
"""

import contextlib
import ctypes
import functools
import itertools
import json
import os
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple, TypeVar
from unittest import mock

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

from gradkit.core import Mesh
from gradkit.step import ClipNorm, SkipNonFinite, WeightEMA, compose, load_checkpoint, save_checkpoint
from gradkit.step.shards import ring
from gradkit.tools.bench.harness.peak_memory import PeakMemory
from gradkit.tools.choices import MasterName, MomentName, WireName
from testing.command import gradkit
from testing.memory import freeze_heap
from testing.nccl import START_METHOD, join_nccl, serve
from testing.ranks import RankPools

T = TypeVar("T")

COMPACT, OFFLOAD, EMA = "--compact-sums", "--offload-state", "--ema"
ON_CUDA = torch.cuda.is_available()
WIDTH = 256 if ON_CUDA else 1024  # the resident set is the coarser measure
PATHS = {
    1: ["replicate"],
    2: ["replicate", "zero1", "zero2", "fsdp2"],
    4: ["replicate", "zero1", "zero2", "hsdp", "fsdp2"] if ON_CUDA else ["zero1", "hsdp"],
}
STEPS = 3  # the payloads have their final sizes by then
_M_MMAP_THRESHOLD = -3

# Or the staging for offloaded state would be as large as all of this model's.
small_slots = mock.patch.object(ring, "LARGEST_SLOT_BYTES", 1 << 20)


class Case(NamedTuple):
    ranks: int
    path: str
    wire: str = "full"
    microbatches: int = 4
    embedding: str = "tied"  # or "untied", or "tiny"
    master: str = "fp32"
    moment: str = "fp32"
    switches: tuple[str, ...] = ()  # flags that take no value
    per_node: int = 4
    width: int = WIDTH

    @property
    def bucket_bytes(self) -> int:
        """One square matrix, as the default is for llama3-8b."""
        return 4 * self.width**2

    def config(self) -> Any:
        """Four blocks with the proportions of llama3-8b. A large embedding is as large as 1.2 of them."""
        from transformers import LlamaConfig

        return LlamaConfig(
            vocab_size=64 if self.embedding == "tiny" else 16 * self.width,
            hidden_size=self.width,
            intermediate_size=self.width * 7 // 2,
            num_hidden_layers=4,
            num_attention_heads=4,
            num_key_value_heads=1,
            tie_word_embeddings=self.embedding == "tied",
            use_cache=False,
        )


@small_slots
def planned(case: Case) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as folder:
        case.config().save_pretrained(folder)
        status, output, errors = gradkit(
            *("plan", "--json", f"--model={folder}", f"--mesh=dp={case.ranks}", *case.switches),
            f"--backend={'nccl' if ON_CUDA else 'gloo'}",
            f"--ranks-per-host={case.per_node}",
            f"--shards={min(2, case.ranks)}",
            f"--microbatches={case.microbatches}",
            f"--bucket-bytes={case.bucket_bytes}",
            f"--master-dtype={case.master}",
            f"--moment-dtype={case.moment}",
        )
    assert status == 0, errors
    return next(row for row in json.loads(output)["costs"] if (row["path"], row["wire"]) == case[1:3])


def sharded(case: Case, model: Any) -> None:
    policy = MixedPrecisionPolicy(reduce_dtype=WireName(case.wire).dtype or torch.float32)
    ends = [] if case.embedding == "tied" else [model.model.embed_tokens, model.lm_head]
    mesh = init_device_mesh(model.device.type, (case.ranks,))
    for unit in (*model.model.layers, *ends, model):
        fully_shard(unit, mesh=mesh, mp_policy=policy)


def composed(case: Case, model: Any) -> Any:
    options: dict[str, Any] = {
        "stages": [SkipNonFinite(), ClipNorm(1.0), *[WeightEMA(0.9)] * (EMA in case.switches)],
        "master_dtype": MasterName(case.master).dtype,
        "moment_dtype": MomentName(case.moment).dtype,
        "offload_state": OFFLOAD in case.switches,
    }
    if case.path != "fsdp2":
        options |= {
            "wire": WireName(case.wire).dtype,
            "bucket_bytes": case.bucket_bytes,
            "hosts": case.per_node,
        }
        options["zero_stage"] = {"replicate": 0, "zero2": 2}.get(case.path, 1)
        options["compact_sums"] = COMPACT in case.switches
    if case.path == "hsdp":
        options |= {"mesh": Mesh.create({"nodes": case.ranks // 2, "dp": 2}), "replicate": "nodes"}
    return compose(model, torch.optim.AdamW(model.parameters()), **options)


@small_slots
def measured(case: Case, folder: str | None) -> dict[str, int]:
    """On one rank: bytes under the plan's names, since before the model. With a folder, of loads too."""
    from transformers import AutoModelForCausalLM

    device = torch.device("cuda", torch.cuda.current_device()) if ON_CUDA else torch.device("cpu")
    # cuBLAS's workspace is the model's, and its 32 MiB would be half of the smaller peaks.
    os.environ.update(CUBLAS_WORKSPACE_CONFIG=":0:0", CUBLASLT_WORKSPACE_SIZE="0")
    _set_mmap_threshold(1 << (25 if ON_CUDA else 16))
    freeze_heap()  # or each collection would go through transformers
    memory, peaks, pinned = PeakMemory(device), {}, _pinned_bytes()

    def note_peak(name: str, action: Callable[[], T]) -> T:
        memory.restart_peak()
        result = action()
        peaks[name] = memory.peak_bytes() or 0
        return result

    def note_load(name: str, action: Callable[[], object]) -> None:
        """On the stand-ins, the resident set also grows by what the device's allocator reserves."""
        if ON_CUDA:
            torch.cuda.synchronize()
        _set_mmap_threshold(1 << 16)
        host, reserved = PeakMemory(torch.device("cpu")), torch.cuda.memory_reserved()
        note_peak(name, action)
        if ON_CUDA:
            grown = (host.peak_bytes() or 0) - (torch.cuda.memory_reserved() - reserved)
            peaks[f"host_{name}"] = peaks["host"] + grown

    def train(steps: int) -> None:
        for _, later in itertools.product(range(steps), reversed(range(case.microbatches))):
            with optimizer.no_sync() if later and case.path != "fsdp2" else contextlib.nullcontext():
                model(torch.ones(1, 2, dtype=torch.long, device=device)).logits.sum().backward()
            if not later:
                optimizer.step()
                optimizer.zero_grad()

    with device:
        model = AutoModelForCausalLM.from_config(case.config(), dtype=torch.bfloat16)
    if case.path == "fsdp2":
        sharded(case, model)
    optimizer = note_peak("set_up", lambda: composed(case, model))
    note_peak("total", lambda: train(STEPS))
    peaks["host"] = _pinned_bytes() - pinned
    if folder:
        save_checkpoint(folder, model, optimizer)
        torch.save(optimizer.shard_state_dict(), file := f"{folder}-{dist.get_rank()}.pt")
        note_load("load_state_dict", lambda: optimizer.load_state_dict(torch.load(file, map_location="cpu")))
        train(1)
        note_load("load_checkpoint", lambda: load_checkpoint(folder, model, optimizer))
    if case.path != "fsdp2":
        optimizer.buffers.close()
    return peaks


def _set_mmap_threshold(nbytes: int) -> None:
    """malloc gives larger blocks back when they are freed, as it does anyway with a large model's tensors."""
    ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, nbytes)


def _pinned_bytes() -> int:
    if "CUDA_STAND_INS" not in os.environ:
        return 0
    from testing.cuda.kernels import runtime

    return int(runtime.stand_in_pinned_bytes())


def compared(pools: RankPools, case: Case, with_loads: bool = False) -> dict[str, tuple[int, int]]:
    """The plan's bytes, and the most that any rank took."""
    with tempfile.TemporaryDirectory() as folder:
        runs = pools(case.ranks, measured, case, f"{folder}/saved" if with_loads else None, timeout=900)
    plan = planned(case)
    if not ON_CUDA:  # the device is the host
        plan["load_state_dict"] += plan["host_load_state_dict"]
    plan["host_load_checkpoint"] = plan["host"]  # it leaves out the reader's few megabytes
    return {
        # torch's allocator does not see NCCL's memory.
        name: (plan[name] - plan["communicators"] * ("host" not in name), max(run[name] for run in runs))
        for name in runs[0]
        if plan[name]
    }


def cases_of(ranks: int, path: str) -> Iterator[tuple[Case, bool]]:
    """Each with whether to load too. Four ranks are two nodes, so that narrow wires go in two levels."""
    case = Case(ranks, path, per_node=2)
    int8, bf16 = case._replace(master="int8", moment="int8"), case._replace(master="int16", moment="bf16")
    compact = () if path == "fsdp2" else (COMPACT,)
    wires = ["full"] * 3 if ranks == 1 else ["bf16"] * 3 if path == "fsdp2" else ["bf16", "fp16", "int8"]
    yield case._replace(embedding="untied"), ranks < 4
    yield int8._replace(wire=wires[0], microbatches=1), False
    yield int8._replace(microbatches=1, embedding="tiny", switches=(*compact, OFFLOAD)), ranks < 4
    if ON_CUDA and (ranks < 4 or path == "hsdp"):
        yield bf16._replace(wire=wires[1], embedding="tiny", switches=compact), False
        yield (
            case._replace(wire=wires[2], microbatches=1, embedding="untied", switches=(*compact, EMA)),
            False,
        )
    if ON_CUDA and ranks == 1:
        yield int8._replace(embedding="untied", switches=(COMPACT, OFFLOAD)), True
        yield case._replace(switches=(OFFLOAD, EMA)), False


def main() -> None:
    store = serve()
    pools = RankPools(functools.partial(join_nccl, store.port), START_METHOD) if ON_CUDA else RankPools()
    columns = {
        "Step": ["total"],
        "Set-up": ["set_up"],
        "Loads": ["load_checkpoint", "load_state_dict"],
        **({"Pinned": ["host"], "Host, with a dict": ["host_load_state_dict"]} if ON_CUDA else {}),
    }
    print(f"| Ranks | Path | Runs | First run: plan, measured | {' | '.join(columns)} |")
    print("|---:|---|" + "---:|" * (2 + len(columns)))
    for ranks, paths in PATHS.items():
        for path in paths:
            found = []
            for case, with_loads in cases_of(ranks, path):
                if not ON_CUDA or with_loads:  # imports and compiles, which the resident set would count
                    compared(pools, case._replace(width=64), with_loads)
                found.append(compared(pools, case, with_loads))
                print(case, found[-1], file=sys.stderr)
            first = ", ".join(f"{nbytes / 2**20:.1f}" for nbytes in found[0]["total"])
            errors = [
                _worst(run[n] for run in found for n in names if n in run) for names in columns.values()
            ]
            print(f"| {ranks} | `{path}` | {len(found)} | {first} MiB | {' | '.join(errors)} |", flush=True)
        pools.close()


def _worst(pairs: Iterable[tuple[int, int]]) -> str:
    errors = [plan / real - 1 for plan, real in pairs]
    return f"{max(errors, key=abs):+.1%}".replace("-0.0%", "0.0%") if errors else ""


if __name__ == "__main__":
    main()
