"""A run with offloaded state beside the same run with resident state, on the simulated device or a GPU."""

import contextlib
from unittest import mock

import torch
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, distribute_tensor, init_device_mesh

from gradkit.core.internal import streams_of
from gradkit.grad_buffers import GradBuffers
from gradkit.step import ClipNorm, ComposedOptimizer, Muon, SkipNonFinite
from gradkit.step.shards import ring
from testing import resumable
from testing.buffers import world_size
from testing.checkpoints import whole
from testing.device.streams import SimulatedStreams, Timeline
from testing.narrow import BF16, INT8

# In small slots, the first two are cut in every format, and end inside a block. The next is channels_last.
SHAPES = [(67, 75), (5, 31, 5, 7), (6, 5, 3, 3), (3, 2), (0, 3), (9, 40), (130,), (1,)]
PATHS = {**resumable.PATHS, "compact sums": {"compact_sums": True}}
PATHS["compact zero-2"] = PATHS["zero-2"] | PATHS["compact sums"]
SLOT_BYTES = 6 << 10
LEAN = {"master_dtype": INT8, "moment_dtype": INT8}


def small_slots(nbytes=SLOT_BYTES):
    return mock.patch.multiple(ring, SMALLEST_SLOT_BYTES=nbytes, LARGEST_SLOT_BYTES=nbytes)


@contextlib.contextmanager
def streaming_on_the_cpu():
    """State streams as on a GPU. Outside the simulated device that is quick, and nothing is judged."""
    streams = streams_of(torch.device("cpu")) or SimulatedStreams(Timeline(None, keeps_up=True), None)

    def own_streams(device):
        return streams

    with small_slots(), contextlib.ExitStack() as stack:
        for module in ("host_tensor", "ring", "shard"):
            stack.enter_context(mock.patch(f"gradkit.step.shards.{module}.streams_of", own_streams))
        yield


class Weights(nn.ParameterList):
    __call__ = nn.Module.__call__

    def forward(self, grads):
        pairs = zip(self, grads, strict=True)
        return sum((weight * grad).sum() for weight, grad in pairs if grad is not None)


class Training:
    """Every rank has the same gradients. With `muon`, the matrices have that rule."""

    def __init__(
        self,
        offloads,
        path="no buffers",
        *,
        device="cpu",
        dtype=BF16,
        shapes=SHAPES,
        stages=(),
        muon=False,
        **options,
    ):
        torch.manual_seed(0)
        self.model, self.device, self.buffers = (
            Weights(map(torch.randn, shapes)).to(device, dtype),
            device,
            None,
        )
        if path == "fsdp":
            fully_shard(self.model, mesh=init_device_mesh(device, (world_size(),)))
        else:
            self.model.to(memory_format=torch.channels_last)
        if PATHS[path] is not None:
            self.buffers = GradBuffers(self.model, **PATHS[path])
        matrices = [p for p in self.model if muon and p.dim() > 1 and p.numel()]
        groups = [{"params": [p for p in self.model if not any(p is each for each in matrices)]}]
        groups += [{"params": matrices, "optimizer_class": Muon, "ns_steps": 2}] * muon
        stages = [SkipNonFinite(), *stages, ClipNorm(1.0)]
        self.optimizer = ComposedOptimizer(groups, stages=stages, offload_state=offloads, lr=2**-6, **options)

    def gradients(self, step, unused=(), is_poisoned=False):
        grads = [
            resumable.gradient(step, at, p.shape).to(self.device, p.dtype) for at, p in enumerate(self.model)
        ]
        if is_poisoned:
            grads[0].fill_(torch.nan)
        return [None if at in unused else grad for at, grad in enumerate(grads)]

    def backward(self, grads):
        if isinstance(self.model[0], DTensor):
            for weight, grad in zip(self.model, grads, strict=True):
                if grad is not None:
                    weight.grad = distribute_tensor(
                        grad, weight.device_mesh, weight.placements, src_data_rank=None
                    )
        else:
            self.model(grads).backward()

    def step(self, grads):
        self.backward(grads)
        self.optimizer.step()

    def train(self, steps, within=contextlib.nullcontext, **faults):
        batches = [self.gradients(step, **faults) for step in steps]
        with within():
            for grads in batches:
                self.step(grads)
        return self

    def train_unsteadily(self):
        """One weight starts late. Then one step is skipped, and in the next a cut weight has no gradient."""
        self.train([0], unused=[5]).train([1])
        return self.train([2], is_poisoned=True).train([3], unused=[0]).train([4])

    def outcome(self):
        """Weights and state, whole and on the CPU."""
        state = self.optimizer.consolidate_state_dict()["state"]
        return {"weights": [whole(weight).cpu() for weight in self.model], "state": state}

    def close(self):
        if self.buffers:
            self.buffers.close()


class CautiousDecay:
    """It uses all that `after_update` is shown."""

    needs_old_weights = True
    element_state = {"seen": torch.float32, "first": None}  # noqa: RUF012
    starts_as_weight = ("first",)

    def __init__(self, elementwise):
        self.elementwise = elementwise

    def after_update(self, shards):
        for shard in shards:
            old, mean = (
                shard.old_weight,
                shard.rule_state.get("exp_avg", shard.rule_state.get("momentum_buffer")),
            )
            shard.state["seen"].add_(mean).add_(shard.grad).add_(shard.state["first"])
            shard.weight -= 2**-5 * ((old - shard.weight) * old >= 0) * old
            if not self.elementwise and shard.weight.numel():
                shard.weight /= shard.weight.abs().max()


class Grokfast:
    """It uses all that a stage is shown before the update."""

    element_state = {"average": torch.float32}  # noqa: RUF012

    def __call__(self, grads):
        for shard in grads.shards():
            average = shard.state["average"].lerp_(shard.grad.float(), 0.25)
            shard.grad.add_(average + shard.weight + shard.rule_state.get("exp_avg", 0.0))
