"""What `.grad` costs and keeps. `test_scripts_against_ddp.py` checks its values in random scripts."""

import gc
import weakref
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from torch.nn.parallel import DistributedDataParallel
from torch.nn.utils import clip_grad_norm_, clip_grad_value_

from gradkit import kernels
from gradkit.core import GradkitError, OutOfStepError
from gradkit.grad_buffers import GradBuffers
from gradkit.grad_buffers.grad import contents, shortcuts
from gradkit.grad_buffers.reduce.reduction import Reduction
from gradkit.step import ComposedOptimizer, compose
from testing.buffers import assert_near, batch, every_path, give, mlp, weights
from testing.collectives import over_sockets, record_collectives
from testing.layouts import by_rank, device_mesh


def sgd(model):
    return ComposedOptimizer(model, torch.optim.SGD, lr=1.0)


@over_sockets()
def clips_on_the_shards():
    refusal = mock.Mock(side_effect=AssertionError("A gradient was gathered, or scaled in a pass."))
    without_scale = mock.Mock(wraps=kernels, scale_=refusal)
    for name, path in every_path().items():
        for foreach in (None, False):
            model = weights(300, 500, 100)
            GradBuffers(model, bucket_bytes=1024, **path)
            optimizer = ComposedOptimizer(model, lr=1.0, eps=1.0, weight_decay=0.0)
            give(model, [1, 1, 1])
            with (
                mock.patch.object(Reduction, "gather", refusal),
                mock.patch.object(contents, "kernels", without_scale),
                mock.patch.object(shortcuts, "kernels", without_scale),
            ):
                with record_collectives() as calls:
                    assert clip_grad_norm_(model, 3.0, foreach=foreach) == 30
                assert sum(call.dtype is torch.float64 for call in calls) == (name != "all-reduce"), calls
                optimizer.step()
            assert_near(model[1], 1 - 0.1 / 1.1)
            assert_near(model[1].grad, 0.1)

            give(model, [1, -5, 1])
            with mock.patch.object(Reduction, "gather", refusal):
                clip_grad_value_(model, 2.0, foreach=foreach)
            assert_near(model[1].grad, -2)


def test_torchs_clip_gathers_nothing_and_leaves_its_factor_to_the_update(ranks):
    ranks(4, clips_on_the_shards)


def keeps_the_fp32_sum():
    for path in every_path().values():
        model = weights(4, dtype=torch.bfloat16)
        buffers, optimizer = GradBuffers(model, **path), sgd(model)
        with buffers.no_sync():
            give(model, [256])
        give(model, [1])
        assert (model[0].grad.dtype, model[0].grad[0]) == (torch.bfloat16, 256)
        assert clip_grad_norm_(model, 257.0) == 514
        assert_near(buffers.full_grad(model[0]), 128.5)
        model[0].grad[0] = 3
        optimizer.step()
        assert_near(buffers.full_grad(model[0]), [3, 128.5, 128.5, 128.5])


def test_a_bf16_models_clip_and_a_write_to_one_element_keep_the_fp32_sum(ranks):
    ranks(2, keeps_the_fp32_sum)


def one_rank_alone():
    for name, path in every_path().items():
        model = weights(200, 200)
        _, optimizer = GradBuffers(model, **path), sgd(model)
        if name != "all-reduce":
            give(model, [1, 1])
            with pytest.raises(OutOfStepError, match="Only some ranks read"):
                by_rank(model[0].grad.clone, optimizer.step)()
            give(model, [1, 1])
            with pytest.raises(OutOfStepError, match="read different"):
                model[dist.get_rank()].grad.clone()

        give(model, [100, 100])
        if dist.get_rank():
            optimizer.zero_grad()
        give(model, [1, 1])
        with pytest.raises(OutOfStepError, match=r"buffers\.zero\(\)"):
            optimizer.step()

        give(model, [by_rank(1, 3), 1])
        if name == "all-reduce" and dist.get_rank():
            assert_near(model[0].grad, 2)
        optimizer.step()
        assert_near(torch.stack(list(model))[:, 0], [-1, 0])


def test_what_only_one_rank_does_works_as_under_ddp_or_raises_on_all(ranks):
    ranks(2, one_rank_alone, timeout=60)


def assigns_in_other_units():
    """The buffers sum over the ranks here, so `.grad` shows twice what each of them puts in."""
    for path in every_path().values():
        model = weights(200)
        buffers, optimizer = GradBuffers(model, average=False, **path), sgd(model)
        for end in (optimizer.step, optimizer.zero_grad, buffers.zero, optimizer.step):
            model[0].grad = torch.ones(200)
            assert_near(buffers.full_grad(model[0]), 2)
            model[0].grad = model[0].grad * 3
            assert_near(buffers.full_grad(model[0]), 6)
            end()
            assert model[0].grad is None or model[0].grad[0] == 6


def test_an_assigned_gradient_is_a_new_one_unless_it_replaces_one_that_was_read(ranks):
    ranks(2, assigns_in_other_units)


def parts_called_one_by_one():
    def train(**options):
        model = nn.ModuleList([mlp(seed=0), mlp(seed=1)])
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        optimizer = compose(model, optimizer, zero_stage=1, bucket_bytes=64, **options)
        for step in range(3):
            for part in model:
                part(batch(step, dist.get_rank())).sum().backward()
            optimizer.step()
        optimizer.buffers.wait_for_weights()
        assert {type(p) for p in model.parameters()} == {nn.Parameter}
        return model.state_dict()

    torch.testing.assert_close(train(overlap_gather=True), train(), rtol=0, atol=0)


def test_a_weight_may_be_unused_in_a_pass_while_it_is_still_being_gathered(ranks):
    ranks(2, parts_called_one_by_one, timeout=60)


def hook_reads_a_shard():
    model = weights(200)
    buffers = GradBuffers(model, shard="dp")
    give(model, [1])
    hook = model[0].register_post_accumulate_grad_hook(lambda p: p.grad.sum() and None)
    with hook, pytest.raises(GradkitError, match="register_hook"):
        give(model, [1])
    buffers.zero()
    give(model, [by_rank(1, 3)])
    assert_near(model[0].grad, 2)


def test_a_hook_cannot_stop_a_backward_for_other_ranks_shards(ranks):
    ranks(2, hook_reads_a_shard, timeout=60)


def test_native_code_gets_live_memory_or_an_error():
    GradBuffers(model := weights(3))
    optimizer = sgd(model)
    give(model, [2])
    with pytest.raises(RuntimeError, match="data pointer"):
        torch.Tensor.data_ptr(model[0].grad)  # as C++ asks
    torch.from_dlpack(model[0].grad)[0] = 5
    model[0].grad.numpy()[1] = 7
    assert model[0].grad.data_ptr() == model[0].grad.numpy().ctypes.data
    optimizer.step()
    assert model[0].tolist() == [-4, -6, -1]


def tensor_parallel():
    mesh = device_mesh(dp=2, tp=2)
    replica, whole = mesh["dp"].get_local_rank(), torch.arange(24.0).view(6, 4)
    for path in ({"replicate": "dp"}, {"shard": "dp"}, {"shard": "dp", "zero_stage": 2}):
        placements = Shard(0), Shard(1), Replicate()
        model = [nn.Parameter(distribute_tensor(torch.zeros(6, 4), mesh["tp"], [p])) for p in placements]
        GradBuffers(model, mesh, **path)
        optimizer = ComposedOptimizer(model, torch.optim.SGD, lr=1.0, mesh=mesh)
        for _ in range(2):
            sum((p.full_tensor() * whole).sum() * (1 + 2 * replica) for p in model).backward()
        assert [(type(p.grad), *p.grad.placements) for p in model] == [(DTensor, p) for p in placements]
        assert_near(model[1].grad.full_tensor(), 4 * whole)
        norm = 4 * 3**0.5 * whole.norm()
        assert_near(clip_grad_norm_(model, float(norm) / 4).full_tensor(), norm)
        model[0].grad.to_local()[0] = 0
        model[1].grad = model[1].grad * 2
        optimizer.step()
        expected = whole.index_fill(0, torch.tensor([0, 3]), 0), 2 * whole, whole
        for parameter, moved in zip(model, expected, strict=True):
            assert_near(parameter.full_tensor(), -moved)
            assert_near(parameter.grad.full_tensor(), moved)


def test_a_dtensors_gradient_is_a_dtensor(ranks):
    ranks(4, tensor_parallel)


def compiled_script(backend):
    def run(zero_stage):
        model = DistributedDataParallel(mlp())
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

        def train(inputs):
            model(inputs).square().sum().backward()
            norm = clip_grad_norm_(model.parameters(), 1.0)
            model.module[0].bias.grad.mul_(2)[0] = 1
            model.module[3].bias.grad = model.module[3].bias.grad.sign()
            total = sum(p.grad.abs().sum() for p in model.parameters())
            optimizer.step()
            model.zero_grad()
            return norm, total

        if zero_stage is not None:
            torch.compiler.reset()
            optimizer, train = (
                compose(model, optimizer, zero_stage=zero_stage),
                torch.compile(train, backend=backend),
            )
        return [train(batch(step, dist.get_rank())) for step in range(3)], model.state_dict()

    for zero_stage in (0, 1):
        torch.testing.assert_close(run(zero_stage), run(None))


@pytest.mark.parametrize("backend", ["eager", pytest.param("aot_eager", marks=pytest.mark.slow)])
def test_a_compiled_function_may_use_grad(ranks, backend):
    ranks(2, compiled_script, backend)


def kept_ddp():
    def traffic(model):
        with over_sockets():
            optimizer = compose(model, torch.optim.SGD(model.parameters()))
        for step in range(3):
            with record_collectives() as calls:
                model(batch(step)).sum().backward()
                optimizer.step()
        return sorted((call.name, call.sent) for call in calls)

    dropped = traffic(mlp())
    for flags in ({}, {"find_unused_parameters": True}, {"static_graph": True}):
        model = DistributedDataParallel(mlp(), **flags)
        reducer = weakref.ref(model.reducer)  # which owns DDP's copy of the gradients
        assert traffic(model) == dropped
        gc.collect()
        assert reducer() is None


def test_a_kept_ddp_has_no_buckets_and_no_collective_of_its_own(ranks):
    ranks(2, kept_ddp)


@pytest.mark.parametrize("size", [3, 4096])
def test_a_factor_on_zeros_does_not_reach_what_is_written_next(size):
    model = weights(size, size)
    buffers = GradBuffers(model)
    give(model, [1, 1])
    model.zero_grad(set_to_none=False)
    give(model, [None, 3])
    assert clip_grad_norm_(model, 1e9, "inf") == 3
    model[1].grad.zero_().mul_(0.5).fill_(4)
    assert_near(buffers.full_grad(model[1]), 4)


def test_a_clip_after_finish_shows_in_main_grad():
    model = weights(4)
    buffers = GradBuffers(model)
    give(model, [3])
    buffers.finish()
    clip_grad_norm_(model, 2.0)
    assert_near(model[0].main_grad.add_(1), 2)
    assert_near(model[0].grad, 2)
