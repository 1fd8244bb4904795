"""Ranks that die, dawdle or produce NaN. GRADKIT_LONG=1 runs the long forms."""

import contextlib
import math
import mmap
import os
import random
import signal
import time
from datetime import timedelta
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from gradkit import kernels
from gradkit.core import Mesh
from gradkit.core.transport.memory import BUCKETS_IN_FLIGHT
from gradkit.grad_buffers import GradBuffers
from gradkit.step import ClipNorm, ComposedOptimizer, SkipNonFinite
from gradkit.step.engine import plan
from testing.marks import slow_except
from testing.memory import live_bytes, open_segments
from testing.ranks import RankFailure

LONG = os.environ.get("GRADKIT_LONG") == "1"
GROUP_TIMEOUT = 4
BUCKET_BYTES = 10_000
WIRES = (None, torch.bfloat16, torch.float16, torch.int8)


def build(mesh=None, **settings):
    torch.manual_seed(0)
    model = torch.nn.Sequential(*(torch.nn.Linear(48, 48) for _ in range(4))).bfloat16()
    buffers = GradBuffers(model, mesh, bucket_bytes=BUCKET_BYTES, **settings)
    return model, buffers, ComposedOptimizer(model.parameters(), stages=[SkipNonFinite(), ClipNorm(0.5)])


def backward(model, step):
    generator = torch.Generator().manual_seed(step * 100 + dist.get_rank())
    model(torch.randn(4, 48, generator=generator).bfloat16()).float().square().mean().backward()


def weights(model):
    return torch.cat([parameter.detach().flatten() for parameter in model.parameters()])


def die(*_):
    os.kill(os.getpid(), signal.SIGKILL)


class DiesInItsSecondUpdate(kernels.ReferenceBackend):
    updates = 0

    def adamw(self, *arguments):
        self.updates += 1
        return super().adamw(*arguments) if self.updates < 2 else die()


def lose_a_rank(moment, folder):
    backward((built := build(shard="dp"))[0], 0)
    built[2].step()  # kernels compile here, outside the short timeout
    group = dist.new_group(timeout=timedelta(seconds=GROUP_TIMEOUT))
    with mock.patch.object(plan, "CPU_BATCH_ELEMENTS", 1):  # so that a gather comes between two updates
        model, _, optimizer = build(group, shard="dp", wire=torch.bfloat16)
    before, doomed, began = weights(model), dist.get_rank() == 1, time.monotonic()
    if doomed and moment == "reduction":
        model[1].weight.register_hook(die)  # after its first buckets have left
    backend = DiesInItsSecondUpdate() if doomed and moment == "gather" else "reference"
    with kernels.use_backend(backend), pytest.raises(RuntimeError):  # noqa: PT012
        backward(model, 1)
        optimizer.step()
    seconds = time.monotonic() - began
    if moment == "reduction":
        assert torch.equal(weights(model), before)
    with pytest.raises(RuntimeError):  # noqa: PT012  (it must not carry on from half a step)
        backward(model, 2)
        optimizer.step()
    Path(folder, str(dist.get_rank())).write_text(str(seconds))


@pytest.mark.parametrize("moment", ["reduction", "gather"])
def test_the_others_raise_when_a_rank_is_killed(ranks, tmp_path, moment):
    with pytest.raises(RankFailure, match="rank 1 died") as failure:
        ranks(3, lose_a_rank, moment, tmp_path, grace=5 * GROUP_TIMEOUT)
    assert str(failure.value).count("returned") == 2, failure.value
    assert all(float((tmp_path / rank).read_text()) < 2 * GROUP_TIMEOUT for rank in "02")


def train_with_delays(longest, steps):
    delays, results = random.Random(dist.get_rank()), []
    hsdp = {"mesh": Mesh.create({"r": 2, "s": 2}), "replicate": "r", "shard": "s", "zero_stage": 2}
    for settings in ({"wire": torch.int8}, {"shard": "dp", "wire": torch.bfloat16, "hosts": 2}, hsdp):
        model, _, optimizer = build(**settings)
        for parameter in model.parameters():
            parameter.register_hook(lambda _: time.sleep(delays.random() ** 4 * longest))
        for step in range(steps):
            backward(model, 2 * step)
            backward(model, 2 * step + 1)
            time.sleep(delays.random() * longest)
            optimizer.step()
        results.append(weights(model))
    return torch.stack(results)


@pytest.mark.slow
def test_slow_ranks_change_no_bit(ranks):
    steps = 50 if LONG else 3
    prompt, slow = (ranks(4, train_with_delays, longest, steps, timeout=600) for longest in (0.0, 0.02))
    assert all(torch.equal(result, prompt[0]) for result in prompt + slow)


def train_through_poison(wire, settings, steps):
    model, buffers, optimizer = build(wire=wire, **settings)
    parameters, draws, memory = list(model.parameters()), random.Random(0), []
    for step in range(steps):
        poisoned = draws.random() < 0.3
        rank, microbatch, parameter = draws.randrange(3), draws.randrange(2), draws.choice(parameters)
        poison = torch.zeros_like(parameter)
        poison.view(-1)[draws.randrange(poison.numel())] = draws.choice([math.nan, math.inf, -math.inf])
        before = weights(model)
        for index in range(2):
            here = poisoned and (rank, microbatch) == (dist.get_rank(), index)
            sync = buffers.no_sync() if index == 0 else contextlib.nullcontext()
            with parameter.register_hook(poison.add if here else lambda _: None), sync:
                backward(model, 2 * step + index)
        optimizer.step()
        assert bool(optimizer.report["skipped"]) == poisoned == torch.equal(weights(model), before), step
        del poison
        if step in (steps // 4, steps - 1):
            memory.append((live_bytes(), {each.st_ino: each.st_blocks * 512 for each in open_segments()}))
    (early, shared_early), (late, shared_late) = memory
    assert late <= early, memory
    # How many payloads a rank keeps in shared memory depends on how far its peers lag behind.
    spare = BUCKETS_IN_FLIGHT * (BUCKET_BYTES + mmap.PAGESIZE)
    assert all(size <= shared_early[segment] + spare for segment, size in shared_late.items()), memory
    return weights(model)


@pytest.mark.parametrize("wire", slow_except(WIRES, torch.float16), ids=str)
def test_every_poisoned_step_is_skipped_everywhere(ranks, wire):
    paths = [{}, {"shard": "dp"}, {"shard": "dp", "zero_stage": 2}]
    settings = paths[WIRES.index(wire) % len(paths)]
    first, *others = ranks(3, train_through_poison, wire, settings, 2000 if LONG else 32, timeout=1200)
    assert first.isfinite().all()
    assert all(torch.equal(first, other) for other in others)
