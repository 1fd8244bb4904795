"""Muon on every layout: one process's answer, each matrix once, few collectives, and checkpoints."""

import contextlib
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn

from gradkit.core import GradkitError, set_layout
from gradkit.grad_buffers import GradBuffers
from gradkit.step import ClipNorm, ComposedOptimizer, FusedAdamW, Muon, load_checkpoint, save_checkpoint
from gradkit.step.rules.muon import rule, schedule
from testing import muon
from testing.buffers import give, mesh_of, world_size
from testing.checkpoints import assert_identical, rank
from testing.collectives import over_sockets, record_collectives
from testing.device import simulated_device
from testing.marks import slow_except
from testing.narrow import BF16, INT8
from testing.resumable import gradient

MATRICES = 6 + 5 + 4 + 3 + 9 + 2


def paths():
    return [*muon.BUFFERS, "fsdp", *["plain tp"] * (world_size() == 2), *muon.ON_FOUR * (world_size() == 4)]


def small_batches():
    return mock.patch.object(schedule, "CPU_OWNED_ELEMENTS", 40)


def follows_fp64():
    expected = muon.exact(range(3), unused=[1, 6])
    for number, path in enumerate(paths()):
        with small_batches() if number % 2 == world_size() % 2 else contextlib.nullcontext():
            run = muon.Run(path).train([0, 1, 9], unused=[1, 6], poisoned=[9])
        with mock.patch.object(rule, "orthogonalise_", wraps=rule.orthogonalise_) as spy:
            run.train([2]).assert_follows(expected, 3e-5)
        dist.all_reduce(count := torch.tensor(sum(len(call.args[0]) for call in spy.call_args_list)))
        assert count == MATRICES, path


@pytest.mark.parametrize("size", slow_except([2, 3, 4], 2))
def test_every_layout_follows_fp64_and_orthogonalises_each_matrix_once(ranks, size):
    ranks(size, follows_fp64)


@over_sockets()
def collectives(path):
    run = muon.Run(path).train([0])
    with record_collectives() as calls:
        run.train([1])
    return [name for name in calls.names if name in ("all_to_all", "all_gather")]


def test_it_adds_two_collectives_a_batch_one_for_copies_and_none_for_whole_tensors(ranks):
    found = {path: ranks(2, collectives, path)[0] for path in ("tensors", "all-reduce", "zero-1")}
    norm = ["all_gather"]  # of shards
    assert found == {"tensors": norm, "all-reduce": ["all_gather"] * 3, "zero-1": norm + ["all_to_all"] * 6}


def on_the_simulated_device(chosen):
    expected = muon.exact(range(3))
    for number, path in enumerate(chosen):
        with small_batches(), simulated_device(keeps_up=number % 3 == 2) as device:
            run = muon.Run(path).train([0])
            with device.never_waiting():
                run.train([1, 2])
            run.assert_follows(expected, 3e-5)
            del run


@pytest.mark.slow
@pytest.mark.parametrize(
    ("size", "chosen"), [(2, [*muon.BUFFERS, "fsdp", "plain tp"]), (4, muon.ON_FOUR)], ids=["2", "4"]
)
def test_the_simulated_device_finds_no_race_and_no_wait(ranks, size, chosen):
    ranks(size, on_the_simulated_device, chosen, timeout=300)


def saves(path, folder):
    run = muon.Run(path, BF16, master_dtype=INT8, moment_dtype=INT8).train(range(2))
    save_checkpoint(folder, run.model, run.optimizer)
    loads(path, folder, expected := run.train([2]).moves())
    return expected


def loads(path, folder, expected=None):
    run = muon.Run(path, BF16, master_dtype=INT8, moment_dtype=INT8)
    load_checkpoint(folder, run.model, run.optimizer)
    run.train([2]).assert_follows(muon.exact(range(3)), 0.03)
    if expected is not None:
        assert_identical(run.moves(), expected)


@pytest.mark.slow
def test_narrow_momentum_resumes_bit_for_bit_and_reshards(ranks, tmp_path):
    ranks(2, saves, "zero-1", tmp_path)
    for path in ("fsdp", "tensors"):
        ranks(3, loads, path, tmp_path)


def pipeline_with_experts():
    """Each stage has its own matrices and a tied one, and each rank an expert. All share one clip."""
    mesh, stage = mesh_of(pp=2, ep=2), rank() // 2
    shapes = {0: (6, 9), 1: (9, 5), 2: (7, 7), 3: (12, 4), **dict.fromkeys(range(4, 8), (5, 8))}
    own = [0, *([1], [2, 3])[stage], 4 + rank()]
    weights = [nn.Parameter(torch.zeros(shapes[at])) for at in own]
    set_layout(weights[0], mesh, tied="pp")
    set_layout(weights[-1], mesh, sharded="ep")
    buffers = GradBuffers(weights[:-1], mesh, shard="ep")
    optimizer = ComposedOptimizer(
        weights, Muon, stages=[ClipNorm(1.0)], mesh=mesh, lr=1.0, matmul_dtype=torch.float32
    )
    give(weights, [gradient(0, at, shapes[at]) / (1 if at else 2) for at in own])
    optimizer.step()
    buffers.close()
    norm = torch.cat([gradient(0, at, shape).flatten() for at, shape in shapes.items()]).norm()
    torch.testing.assert_close(optimizer.report["grad_norm"], norm)
    for at, weight in zip(own, weights, strict=True):
        torch.testing.assert_close(
            -weight.double(), muon.update_of(gradient(0, at, shapes[at])), rtol=0, atol=3e-5
        )
    return weights[0].detach()


def test_pipeline_stages_with_a_tied_matrix_and_experts(ranks):
    first, *others = ranks(4, pipeline_with_experts)
    assert_identical(others, [first] * 3)


def refuses():
    weight = nn.Parameter(torch.ones(4, 4))
    set_layout(weight, mesh_of(tp=2), sharded="tp")
    with pytest.raises(GradkitError, match="names no dimension"):
        Muon([weight])
    set_layout(weight, mesh_of(tp=2), sharded={"tp": 0})
    for options, message in [
        ({"parts": 1 + rank()}, "different options"),
        ({"parts": 3}, "does not divide the 8"),
    ]:
        weight.grad = torch.ones(4, 4)
        with pytest.raises(GradkitError, match=message):
            Muon([weight], **options).step()
    assert (weight == 1).all()


def test_all_ranks_refuse_what_cannot_be_joined(ranks):
    ranks(2, refuses)


def alone_on_sharded_buffers():
    for kind in (Muon, FusedAdamW):
        sharded, plain = ([nn.Parameter(torch.ones(20, 9))] for _ in range(2))
        GradBuffers(sharded, shard="dp")
        give(sharded, [gradient(0, 0, (20, 9)) * 2 * rank()])
        give(plain, [gradient(0, 0, (20, 9))])
        kind(sharded).step()
        kind(plain).step()
        assert_identical(sharded, plain)


def test_an_optimizer_that_is_not_composed_reads_the_whole_gradient(ranks):
    ranks(2, alone_on_sharded_buffers)
