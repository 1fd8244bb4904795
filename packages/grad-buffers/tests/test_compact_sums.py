"""`compact_sums=True` on every path and wire, against one process in fp64."""

import itertools
import math
from contextlib import nullcontext
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from gradkit import kernels
from gradkit.clip import clip_grad_norm_
from gradkit.core import GradkitError
from gradkit.grad_buffers import GradBuffers
from gradkit.kernels import compact_tensor
from gradkit.step import ClipNorm, ClipValue, SkipNonFinite, compose
from gradkit.step.rules.foreign import rule
from testing.buffers import assert_gradients, assert_near, every_path, give, weights, world_size
from testing.marks import slow_except
from testing.memory import freeze_heap, live_bytes
from testing.user_wire import Fp24Wire

ROUNDING = 2**-11
# What a wire adds to that, for each of up to three hops.
WIRES = {"full": (None, 0), "bf16": (torch.bfloat16, 2**-8), "fp16": (torch.float16, ROUNDING)}
WIRES |= {"int8": (torch.int8, 1 / 127), "user's": (Fp24Wire(), 2**-16)}
SHAPES = [(70,), (33, 41), (), (0, 3), (4, 300), (1,)]


def rank():
    return dist.get_rank() if dist.is_initialized() else 0


def gradients(key, sizes):
    generator = torch.Generator().manual_seed(hash(key) % 2**32)
    return [
        (size * (2 + torch.randn(shape, generator=generator).clamp(-1, 1))).bfloat16()
        for shape, size in zip(SHAPES, sizes, strict=True)
    ]


def paths_follow_fp64(name):
    wire, lost = WIRES[name]
    sizes = [1.0] * 6 if name == "fp16" else [1e-30, 1e30, 1.0, 1.0, 1e-8, 7e4]
    for (path, options), syncs in itertools.product(every_path().items(), ([1], [0, 0, 1], [1, 0, 1])):
        model = weights(*SHAPES, dtype=torch.bfloat16)
        split = "tensors" if len(syncs) == 1 else "elements"
        buffers = GradBuffers(model, compact_sums=True, wire=wire, bucket_bytes=6000, split=split, **options)
        for step in range(2):
            for index, sends in enumerate(syncs):
                with nullcontext() if sends else buffers.no_sync():
                    give(model, gradients((step, index, rank()), sizes))
            keys = itertools.product([step], range(len(syncs)), range(world_size()))
            terms = zip(*(gradients(key, sizes) for key in keys), strict=True)
            expected = [sum(each.double() for each in alike) / world_size() for alike in terms]
            tolerance = (len(syncs) + 2) * ROUNDING + 3 * lost
            assert_gradients(buffers, model, expected, tolerance, (path, syncs))
            buffers.zero()


@pytest.mark.parametrize(
    ("size", "wire"),
    slow_except([(1, "full"), *itertools.product([2, 4], WIRES)], (1, "full"), (2, "bf16"), (2, "int8")),
)
def test_sums_of_any_size_follow_fp64(ranks, size, wire):
    ranks(size, paths_follow_fp64, wire)


def test_64_microbatches_lose_less_than_one_rounding_to_bf16():
    (weight,) = model = weights((64, 256), dtype=torch.bfloat16)
    buffers, generator = GradBuffers(model, compact_sums=True), torch.Generator().manual_seed(0)
    sizes, exact = torch.randn(64, 256, generator=generator).mul(3).exp() * 1e-9, 0
    for _ in range(64):
        term = (sizes * (0.3 + torch.randn(64, 256, generator=generator))).bfloat16()
        give(model, [term])
        exact += term.double()
    assert 0 < (buffers.full_grad(weight) - exact).norm() < (exact.bfloat16() - exact).norm()


def non_finite_values_stay_where_they_are():
    for path, bad in itertools.product(every_path().values(), (math.nan, math.inf)):
        (weight,) = model = weights((200,), dtype=torch.bfloat16)
        optimizer = compose_like(path, model, torch.optim.AdamW(model), stages=[SkipNonFinite()])
        first = torch.full((200,), 2.0**-30)
        first[70] = bad if rank() == 0 else 0
        with optimizer.no_sync():
            give(model, [first])
        give(model, [torch.full((200,), 2.0**-30)])
        expected = torch.full((200,), 2.0**-29).index_fill_(0, torch.tensor(70), bad)
        torch.testing.assert_close(weight.grad.float(), expected, rtol=0, atol=0, equal_nan=True)
        with pytest.warns(match="NaN or inf"):
            optimizer.step()
        assert optimizer.report["skipped"]
        assert (weight == 1).all()


def compose_like(path, model, optimizer, **options):
    stage = {"zero_stage": 1} if "shard" in path else {}
    return compose(model, optimizer, **stage | path, compact_sums=True, **options)


def test_nan_and_inf_reach_grad_and_skip_the_step(ranks):
    ranks(2, non_finite_values_stay_where_they_are)


class NewFp32(TorchDispatchMode):
    """The most that lived at once, of the fp32 tensors that operations have made."""

    def __init__(self):
        super().__init__()
        self.peak, self._storages = 0, {}

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if set(types) - {torch.Tensor, nn.Parameter}:
            return NotImplemented
        given = {each.untyped_storage()._cdata for each in tree_leaves(args) if torch.is_tensor(each)}
        result = func(*args, **(kwargs or {}))
        for each in tree_leaves(result):
            if type(each) is torch.Tensor and each.dtype is torch.float32 and each.is_cpu:
                storage = each.untyped_storage()
                if storage._cdata not in given:
                    self._storages[storage._weak_ref()] = storage.nbytes()
        alive = (size for key, size in self._storages.items() if not torch.UntypedStorage._expired(key))
        self.peak = max(self.peak, sum(alive))
        return result


CLIPS = {
    "a stage": ([ClipNorm(1.0)], None),
    "a stage by value": ([ClipNorm(1.0), ClipValue(1e-3)], None),
    "a user's stage": ([lambda grads: [shard.grad.mul_(0.5) for shard in grads.shards()]], None),
    "gradkit's function": ([], lambda model: clip_grad_norm_(model, 1.0)),
    "torch's": ([], lambda model: nn.utils.clip_grad_norm_(model, 1.0)),
    "torch's two": (
        [],
        lambda model: (nn.utils.clip_grad_norm_(model, 1.0), nn.utils.clip_grad_value_(model, 1)),
    ),
}
WIDTH, TENSORS = 1 << 14, 12


@mock.patch.object(rule, "COPIED_ELEMENTS", WIDTH)
def no_fp32_of_the_whole(kind):
    for (path, options), (name, (stages, clip)) in itertools.product(every_path().items(), CLIPS.items()):
        model = weights(*[(WIDTH,)] * TENSORS, dtype=torch.bfloat16)
        optimizer = compose_like(options, model, kind(model, 30.0), stages=stages, bucket_bytes=4 * WIDTH)
        for _ in range(2):
            with NewFp32() as made:
                with optimizer.no_sync():
                    give(model, list(map(torch.ones_like, model)))
                give(model, list(map(torch.ones_like, model)))
                if clip:
                    clip(model)
                optimizer.step()
        assert made.peak < 4 * 4 * WIDTH, (path, name)
        assert (model[0] != 1).all()


@pytest.mark.parametrize(
    ("size", "kind"),
    slow_except(itertools.product([1, 2], [torch.optim.AdamW, torch.optim.SGD]), (1, torch.optim.AdamW)),
)
def test_no_step_makes_an_fp32_copy_of_more_than_a_few_tensors(ranks, size, kind):
    ranks(size, no_fp32_of_the_whole, kind)


def held_bytes():
    shares = {"all-reduce": 1, "zero-1": 1 + 1 / 2, "zero-2": 1 / 2}
    for name, path in every_path().items():
        model = weights(*[(WIDTH,)] * TENSORS, dtype=torch.bfloat16)
        freeze_heap()
        buffers = GradBuffers(model, compact_sums=True, bucket_bytes=4 * WIDTH, wire=torch.bfloat16, **path)
        with buffers.no_sync():
            give(model, list(map(torch.ones_like, model)))
        give(model, list(map(torch.ones_like, model)))
        buffers.finish()
        sums = shares[name] * (2 + 1 / 64) * WIDTH * TENSORS
        assert sums <= live_bytes(without=torch.uint8) <= 1.001 * sums, name  # payloads are bytes
        buffers.close()


def test_accumulators_and_results_take_two_bytes_an_element(ranks):
    ranks(2, held_bytes)


def test_a_large_gradient_is_clamped_a_part_at_a_time():
    (weight,) = model = weights((8, WIDTH), dtype=torch.bfloat16)
    buffers = GradBuffers(model, compact_sums=True)
    give(model, [torch.arange(8.0)[:, None].expand(8, WIDTH)])
    with mock.patch.object(compact_tensor, "PART_ELEMENTS", WIDTH), NewFp32() as made:
        nn.utils.clip_grad_value_(model, 3.0)
    assert made.peak <= 4 * WIDTH + 64
    assert_near(buffers.full_grad(weight)[:, -1], [0, 1, 2, 3, 3, 3, 3, 3], 0)


def test_main_grad_reads_and_writes_as_fp32():
    (weight,) = model = weights((3, 50), dtype=torch.bfloat16)
    optimizer = compose(model, torch.optim.SGD(model, lr=1.0), compact_sums=True)
    for _ in range(257):
        give(model, [torch.ones(3, 50)])
    optimizer.buffers.finish()
    assert weight.main_grad.dtype is torch.float32
    assert (weight.main_grad == 257).all()
    weight.main_grad[1] = -1
    weight.grad = weight.main_grad.bfloat16() * 0 + weight.grad
    kernels.scale_(optimizer.buffers.local_grad(weight), 1 / 256)
    optimizer.step()
    assert_near(weight[:, 0], [0, 1 + 2**-8, 0], 2**-8)


def test_what_cannot_be_compact_is_refused():
    with pytest.raises(GradkitError, match=r"dtype=torch\.float64.*Leave out dtype"):
        GradBuffers(weights((3,)), compact_sums=True, dtype=torch.float64)
    with FakeTensorMode(), pytest.raises(GradkitError, match="these are fake"):
        GradBuffers(weights((3,)), compact_sums=True)


def test_the_meta_device_takes_them():
    model = weights((3, 50), dtype=torch.bfloat16).to("meta")
    optimizer = compose(model, torch.optim.AdamW(model), stages=[ClipNorm(1.0)], compact_sums=True)
    for _ in range(2):
        model[0].sum().backward()
    optimizer.step()
    assert optimizer.state[model[0]]["exp_avg"].shape == (3, 50)


def differs():
    with pytest.raises(GradkitError, match="compact_sums"):
        GradBuffers(weights((3,)), compact_sums=rank() == 0)


def test_ranks_that_differ_in_it_all_raise(ranks):
    ranks(2, differs)
