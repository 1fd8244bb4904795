"""The ways to spread a model over the ranks, and how exact each can be."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, OffloadPolicy, fully_shard
from torch.distributed.tensor import DTensor

from gpu_checks import cuda
from gpu_checks.model import BUCKET_BYTES, LARGE_WIDTHS, WIDTHS, Batch, batch_of, model_of
from gpu_checks.oracle import Clip, Oracle, by_norm
from gpu_checks.trial import Trial
from gradkit.comm_hooks import compress_fsdp
from gradkit.core import Mesh
from gradkit.grad_buffers import GradBuffers

WIRES = {"full": None, "bf16": torch.bfloat16, "fp16": torch.float16, "int8": torch.int8}
# Of a gradient's 2-norm: a few times what the roundings of the longest route come to. int8's also bring
# what the step before still owed.
ERRORS = {None: 5e-7, torch.float32: 5e-7, torch.float16: 1.2e-3, torch.bfloat16: 1e-2, torch.int8: 8e-2}
MICROBATCHES = 2

PATHS: dict[str, dict[str, Any]] = {
    "all-reduce": {"replicate": "dp"},
    "ZeRO-1": {"shard": "dp"},
    "ZeRO-2": {"shard": "dp", "zero_stage": 2},
    "HSDP-1": {"shard": "dp", "replicate": "replicas"},
    "HSDP-2": {"shard": "dp", "replicate": "replicas", "zero_stage": 2},
}
FSDP, FSDP_REPLICAS, FSDP_OFFLOAD = "FSDP2", "FSDP2 with replicas", "FSDP2 with CPUOffloadPolicy"
NO_BUFFERS = "no buffers"
STATIC, COMPACT = {"static_graph": True}, {"compact_sums": True}


def paths_for(ranks: int) -> list[str]:
    return [path for path in PATHS if ranks == 4 or not path.startswith("HSDP")]


@dataclass(frozen=True)
class SetUp:
    path: str
    wire: str = "full"
    dtype: torch.dtype = torch.float32  # of the weights
    large: bool = False
    options: dict[str, Any] = field(default_factory=dict)  # more arguments of `GradBuffers`

    def __str__(self) -> str:
        words = [self.path]
        if self.wire != "full":
            words.append(f"{self.wire} wire")
        if self.large:
            words.append("large")
        if self.dtype == torch.bfloat16:
            words.append("bf16 weights")
        return ", ".join([*words, *(f"{key}={value}" for key, value in self.options.items())])

    @property
    def error(self) -> float:
        """That allowed in a gradient."""
        sums = torch.float16 if self.options.get("compact_sums") else None
        return max(ERRORS[WIRES[self.wire]], ERRORS[self.dtype], ERRORS[sums])


class Spread:
    """One rank's share of a model, beside the oracle that starts from the same weights."""

    def __init__(self, trial: Trial, set_up: SetUp, *, clip: Clip = by_norm, seed: int = 0) -> None:
        self.trial, self.set_up = trial, set_up
        large = set_up.large and not trial.short
        self.model: nn.Module = model_of(set_up.dtype, widths=LARGE_WIDTHS if large else WIDTHS, seed=seed)
        self.oracle = Oracle(self.model, clip)
        self.model.to(trial.device)
        self.buffers: GradBuffers | None = None
        if set_up.path in PATHS:
            self.buffers = GradBuffers(
                self.model,
                _mesh(trial.ranks, with_replicas=set_up.path.startswith("HSDP")),
                wire=WIRES[set_up.wire],
                bucket_bytes=None if large else BUCKET_BYTES,
                **PATHS[set_up.path],
                **set_up.options,
            )
        elif set_up.path != NO_BUFFERS:
            self._fully_shard()

    def _fully_shard(self) -> None:
        kind, path = self.trial.device.type, self.set_up.path
        mesh = _device_mesh(kind, self.trial.ranks, with_replicas=path == FSDP_REPLICAS)
        policy = CPUOffloadPolicy(pin_memory=kind == "cuda") if path == FSDP_OFFLOAD else OffloadPolicy()
        for module in (*self.model.children(), self.model):
            fully_shard(module, mesh=mesh, offload_policy=policy)
        if self.set_up.wire != "full":
            compress_fsdp(self.model, WIRES[self.set_up.wire])

    def rows(self, step: int, *, padded: bool = False) -> Batch:
        """This rank's, on its device."""
        return batch_of(step, padded=padded).part(self.trial.rank, self.trial.ranks).to(self.trial.device)

    def backward(self, rows: Batch, loss_of: Callable[[Batch], Tensor] | None = None) -> None:
        """In microbatches. By default, of the mean loss."""
        for index in range(MICROBATCHES):
            microbatch = rows.part(index, MICROBATCHES)
            with self._no_sync() if index < MICROBATCHES - 1 else contextlib.nullcontext():
                loss = loss_of(microbatch) if loss_of else microbatch.mean_loss(self.model) / MICROBATCHES
                cuda.lag(self.trial.device)
                loss.backward()

    @contextlib.contextmanager
    def _no_sync(self) -> Iterator[None]:
        owner = self.model if isinstance(self.model, nn.parallel.DistributedDataParallel) else self.buffers
        with owner.no_sync() if owner else contextlib.nullcontext():
            yield

    def parameters(self) -> dict[str, nn.Parameter]:
        return dict(zip(self.oracle.masters, self.model.parameters(), strict=True))

    def compare_gradients(self, step: int) -> None:
        exact, buffers = self.oracle.gradients(batch_of(step)), self.buffers
        found = {
            name: buffers.full_grad(weight) if buffers else torch.as_tensor(weight.grad)
            for name, weight in self.parameters().items()
        }
        self._compare(f"step {step}'s gradient", found, exact, self.set_up.error)

    def compare_weights(self, oracle: Oracle | None = None) -> None:
        """Errors are shares of how far a weight has moved."""
        oracle = oracle or self.oracle
        if self.buffers:
            self.buffers.wait_for_weights()
        # A weight has a rounding of its own, which is large beside its movement.
        allowed = max(self.set_up.error, 1e-5 if self.set_up.dtype == torch.float32 else 2.5e-2)
        self._compare("the movement", dict(self.parameters()), oracle.weights(), allowed, oracle.start)

    def _compare(
        self,
        what: str,
        found: dict[str, Tensor],
        exact: dict[str, Tensor],
        allowed: float,
        origin: dict[str, Tensor] | None = None,
    ) -> None:
        for name, ours in found.items():
            wanted, start = exact[name], origin[name] if origin else torch.zeros_like(exact[name])
            if isinstance(ours, DTensor):  # shard by shard, since NCCL cannot gather an offloaded one
                shards, index = ours.device_mesh.size(-1), ours.device_mesh.get_local_rank("dp")
                ours, wanted, start = ours.to_local(), wanted.chunk(shards)[index], start.chunk(shards)[index]
            self.trial.near(
                f"{what} of {name}", ours.detach().cpu().double() - start, wanted - start, allowed
            )
        if self.trial.ranks > 1 and not any(isinstance(ours, DTensor) for ours in found.values()):
            self.trial.same_on_all_ranks(what, found)

    def close(self) -> None:
        """Hands the communicators on to the next check, since NCCL's take long to make."""
        cuda.finish(self.trial.device)
        if self.buffers:
            self.buffers.close()


@functools.cache
def _mesh(ranks: int, *, with_replicas: bool) -> Mesh:
    return Mesh.create({"replicas": 2, "dp": ranks // 2} if with_replicas else {"dp": ranks})


@functools.cache
def _device_mesh(kind: str, ranks: int, *, with_replicas: bool) -> DeviceMesh:
    if with_replicas:
        return init_device_mesh(kind, (2, ranks // 2), mesh_dim_names=("replicas", "dp"))
    return init_device_mesh(kind, (ranks,), mesh_dim_names=("dp",))
