"""How long a checkpoint keeps training waiting: from the call until the weights may change again."""

import functools
import shutil
from collections.abc import Callable
from concurrent.futures import Future
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.checkpoint.api import CheckpointException
from torch.distributed.checkpoint.staging import (
    AsyncStager,
    BlockingAsyncStager,
    DefaultStager,
    StagingOptions,
)
from torch.distributed.checkpoint.state_dict_loader import load as load_with_dcp
from torch.distributed.checkpoint.state_dict_saver import async_save

from gradkit.grad_buffers import GradBuffers
from gradkit.step import ComposedOptimizer, async_save_checkpoint, load_checkpoint, save_checkpoint
from gradkit.tools.bench.harness.workload import OURS, Workload
from gradkit.tools.bench.peers.step import StepJob
from gradkit.tools.errors import CommandError, cause_of
from gradkit.tools.limits import check_memory
from gradkit.tools.shapes import layers_of, numel_of

BLOCKING = "save_checkpoint"
_STATE_BYTES = 14  # a parameter: its bf16 weight, the master and two moments
_COPIES = 4  # at least: the contenders' snapshots, and the copy that checks them


def check_fits(model: str) -> None:
    check_memory(numel_of(model) * _STATE_BYTES * _COPIES, model, "Pass a smaller --model.")


def pause(model: str, folder: Path, device: torch.device) -> Workload:
    job = StepJob(layers_of(model), 1, device)
    bench = _Bench(job, folder)
    ours: dict[str, Callable[..., Any]] = {
        f"{OURS}, async_save_checkpoint": async_save_checkpoint,
        BLOCKING: save_checkpoint,
    }
    theirs = _stagers(bench.state(), device.type == "cuda")
    contenders = {name: functools.partial(bench.save_with_gradkit, save) for name, save in ours.items()}
    contenders |= {name: functools.partial(bench.save_with_torch, stager) for name, stager in theirs.items()}

    def error_of(name: str) -> float:
        return bench.error_of(
            contenders[name], bench.load_with_gradkit if name in ours else bench.load_with_torch
        )

    label = f"pause, {model}: {numel_of(model) / 1e6:.1f}M parameters"
    return Workload(label, dict(contenders), error_of, tolerance=0, peer_tolerance=0, after=bench.clear)


def _stagers(state: dict[str, Any], on_gpu: bool) -> dict[str, AsyncStager | None]:
    """torch's two ways to keep the memory between saves, and its default."""
    cached = BlockingAsyncStager(cache_staged_state_dict=True)
    if not on_gpu:  # it would pin its cache, which needs one
        cached.state_dict_cache = BlockingAsyncStager().stage(state)
    stagers: dict[str, AsyncStager | None] = {"dcp.async_save, with cached staging": cached}
    if torch.__version__ >= "2.13":  # that of 2.11 cannot be used twice
        # Staging on another thread returns sooner, but the next step must wait for it all the same.
        options = StagingOptions(on_gpu, False, use_async_staging=False, use_non_blocking_copy=on_gpu)
        stagers["dcp.async_save, with a kept stager"] = DefaultStager(options)
    return {**stagers, "dcp.async_save": None}


class _Bench:
    """A bf16 model under ZeRO-1 with AdamW, after one step."""

    def __init__(self, job: StepJob, folder: Path) -> None:
        self._path, self._model, self._device = folder / "checkpoint", job.model(), job.device
        buffers = GradBuffers(self._model, shard="dp", wire=torch.bfloat16, broadcast=False)
        self._optimizer = ComposedOptimizer(self._model)
        job.backward(self._model, buffers.no_sync)
        self._optimizer.step()
        # Equal tensors would be written once, which no real model allows.
        for owner, tensors in self.state().items():
            generator = torch.Generator(job.device).manual_seed(
                0 if owner == "model" else 1 + dist.get_rank()
            )
            for tensor in filter(Tensor.dim, tensors.values()):
                tensor.uniform_(generator=generator)
        self._group = dist.new_group(backend="gloo")
        self._pending: Future[Any] | None = None

    def save_with_gradkit(self, save: Callable[..., Any]) -> None:
        self._pending = save(self._path, self._model, self._optimizer)

    def save_with_torch(self, stager: AsyncStager | None) -> None:
        pending: Any = async_save(
            self.state(), checkpoint_id=self._path, process_group=self._group, async_stager=stager
        )
        self._pending = pending

    def load_with_gradkit(self) -> None:
        load_checkpoint(self._path, self._model, self._optimizer)

    def load_with_torch(self) -> None:
        load_with_dcp(self.state(), checkpoint_id=self._path, process_group=self._group)

    def error_of(self, save: Callable[[], None], load: Callable[[], None]) -> float:
        """The share of tensors that do not come back, though they were overwritten as soon as it returned."""
        expected = {name: tensor.clone() for name, tensor in self._tensors().items()}
        save()
        for tensor in self._tensors().values():
            tensor.fill_(-1)
        self._wait()
        load()
        found = self._tensors()
        wrong = [name not in found or not torch.equal(found[name], expected[name]) for name in expected]
        error = torch.tensor(sum(wrong) / len(wrong), device=self._device)
        dist.all_reduce(error, dist.ReduceOp.MAX)
        self.clear()
        return float(error)

    def clear(self) -> None:
        self._wait()
        dist.barrier()
        if dist.get_rank() == 0:
            shutil.rmtree(self._path)
        dist.barrier()

    def _wait(self) -> None:
        if self._pending is not None:
            try:
                self._pending.result()
            except CheckpointException as error:
                cause = cause_of(next(iter(error.failures.values()))[0])
                raise CommandError(
                    f"dcp.async_save failed: {cause}. Pass a --folder with room, which all ranks share."
                ) from error

    def state(self) -> dict[str, dict[str, Tensor]]:
        """The least work for torch: the same tensors, plain, with each rank's shards under its name."""
        state = {
            f"{number}.{name}": value
            for number, parameter in enumerate(self._model.parameters())
            for name, value in self._optimizer.state.get(parameter, {}).items()
        }
        return {"model": dict(self._model.state_dict()), f"rank {dist.get_rank()}": state}

    def _tensors(self) -> dict[str, Tensor]:
        return {name: tensor for tensors in self.state().values() for name, tensor in tensors.items()}
