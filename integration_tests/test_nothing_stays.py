"""After `destroy_process_group()`, no descriptor, thread or group of gradkit's stays."""

import gc
import os
import sys
import time
import weakref

import pytest
import torch
import torch.distributed as dist
from torch import nn

from gradkit.clip import clip_grad_norm_
from gradkit.comm_hooks import bf16_hook
from gradkit.core import GradkitError, Mesh, Transport, set_layout
from gradkit.grad_buffers import GradBuffers
from gradkit.step import ClipNorm, ComposedOptimizer

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="counts entries of /proc")


def stepped(**options):
    model = nn.Linear(4, 4)
    buffers = GradBuffers(model, **options)
    optimizer = ComposedOptimizer(model, stages=[ClipNorm(1.0)])
    model(torch.ones(4)).sum().backward()
    optimizer.step()
    return model, buffers, optimizer


# Each returns what the user still holds afterwards.


def closed():
    held = stepped(shard="dp", overlap_gather=True)
    held[1].close()
    return held


def closed_on_a_group_of_the_users():
    held = stepped(mesh=dist.new_group(), wire=torch.int8)
    held[1].close()
    return held


def dropped():
    stepped(shard="dp", overlap_gather=True)


def dropped_in_the_middle_of_a_step():
    stepped()[0](torch.ones(4)).sum().backward()
    time.sleep(0.1)  # a bucket that is cut off would only make the peer's job fail


def with_layouts():
    weight, mesh = nn.Parameter(torch.ones(2)), Mesh.create({"tp": 2})
    set_layout(weight, mesh, partial="tp")
    weight.sum().backward()
    clip_grad_norm_(weight, 1.0)
    return weight, mesh


def with_a_closed_transport():
    transport = Transport(None, "cpu")
    pending = transport.all_reduce(values := torch.ones(3))
    transport.close()
    pending.wait()
    assert values.tolist() == [2] * 3
    return transport, pending


def with_a_hook():
    model = nn.parallel.DistributedDataParallel(nn.Linear(4, 4))
    model.register_comm_hook(None, bf16_hook)
    model(torch.ones(4)).sum().backward()


def resources():
    return [len(os.listdir(f"/proc/self/{kind}")) for kind in ("fd", "task")]


def leaves_nothing(folder):
    rank = dist.get_rank()

    def in_a_world(script, name):
        dist.init_process_group("gloo", f"file://{folder}/{name}", rank=rank, world_size=2)
        held = script()
        groups = [(group.group_desc, weakref.ref(group)) for group in dist.distributed_c10d._world.pg_map]
        dist.barrier()
        dist.destroy_process_group()
        gc.collect()
        return held, [description for description, group in groups if group() is not None]

    dist.destroy_process_group()
    in_a_world(closed, "warm-up")  # loads libraries
    scripts = [closed, closed_on_a_group_of_the_users, dropped, dropped_in_the_middle_of_a_step]
    for script in [*scripts, with_a_closed_transport, with_a_hook, with_layouts]:
        before, deadline = resources(), time.monotonic() + 20
        held, groups = in_a_world(script, script.__name__)
        assert not groups, script.__name__
        while any(map(int.__gt__, resources(), before)):  # threads end by themselves
            assert time.monotonic() < deadline, (script.__name__, before, resources())
            time.sleep(0.01)
    with pytest.raises(GradkitError, match="was destroyed"):
        held[1].group("tp")

    # torch's own caches can keep the default group. Ours end all the same.
    assert in_a_world(lambda: (dist.group.WORLD, closed()), "kept")[1] == ["default_pg"]


def test_however_a_model_is_dropped(ranks, tmp_path):
    try:
        ranks(2, leaves_nothing, tmp_path)
    finally:
        ranks.discard(2)
