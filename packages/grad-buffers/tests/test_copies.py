"""Gradients that are used where autograd made them, or reduced where they are to stay."""

import gc
import sys
import weakref
from unittest import mock

import pytest
import torch
from torch.nn.utils import clip_grad_norm_, clip_grad_value_

from gradkit import kernels
from gradkit.core import StateError, Transport
from gradkit.core.transport.memory import Outbox
from gradkit.grad_buffers import GradBuffers
from gradkit.grad_buffers.internal import store_behind
from gradkit.grad_buffers.torch_private import CUDA_GRAPH_TREES
from gradkit.step import ClipNorm, ClipValue, ComposedOptimizer
from testing.buffers import assert_gradients, assert_near, give, weights
from testing.layouts import by_rank

SIZE = 4096
ADAMW = {"lr": 1.0, "eps": 1.0, "weight_decay": 0.0}


@pytest.fixture(autouse=True)
def _without_cuda_graphs(monkeypatch):
    monkeypatch.delitem(sys.modules, CUDA_GRAPH_TREES, raising=False)


def flat_bytes(buffers):
    return sum(bucket.result.untyped_storage().nbytes() for bucket in store_behind(buffers).buckets)


def spying():
    real = kernels.backend_for("cpu")
    return kernels.use_backend(mock.Mock(wraps=real, spec=type(real)))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("stages", [[], [ClipNorm(1.0)]], ids=["torch's clip", "a stage"])
def test_one_process_updates_from_autograds_tensors_with_one_norm(dtype, stages):
    model, made = weights(SIZE, (64, 64), SIZE, dtype=dtype), []
    buffers, optimizer = GradBuffers(model), ComposedOptimizer(model, stages=stages, **ADAMW)
    for parameter in model[:2]:
        parameter.register_hook(lambda grad: made.append(grad.data_ptr()))
    for _ in range(2):
        made.clear()
        with spying() as spy:
            give(model, [3, 4, None])
            if not stages:
                assert clip_grad_norm_(model, 1.0) == 320
            optimizer.step()
        assert [name for name, *_ in spy.method_calls if name != "serves"] == [
            "power_sums",
            "adamw",
            "accumulate",
        ]
        assert {grad.data_ptr() for grad in spy.adamw.call_args.args[0].grads} == set(made)
        assert_near(model[1].grad, 4 / 320, 2**-8)
        kept = weakref.ref(spy.adamw.call_args.args[0].grads[0])
        del spy
        optimizer.zero_grad()
    assert_near(model[1], 1 - 2 / 81, 2**-8)
    assert flat_bytes(buffers) == 0
    gc.collect()  # the spy's records
    assert kept() is None


@pytest.mark.parametrize(("dtype", "nbytes"), [(torch.float32, 0), (torch.bfloat16, 4)])
def test_only_a_sum_of_16_bit_gradients_needs_the_buffer(dtype, nbytes):
    model = weights(SIZE, 1 << 16, dtype=dtype)
    buffers = GradBuffers(model)
    for value in (256, 1, 1, 1):
        give(model, [value, value])
    assert flat_bytes(buffers) == nbytes * (SIZE + (1 << 16))
    assert_gradients(buffers, model, [259, 259], 0)


def test_memory_that_others_have_is_neither_written_nor_trusted():
    model = weights((64, 64), (64, 64), SIZE)
    buffers, theirs = GradBuffers(model), torch.ones(SIZE)
    for _ in range(3):
        (model[0].view(-1) + model[1].view(-1)).backward(theirs)  # both get views of it
        model[2].backward(theirs)
        buffers.add(model[2], theirs)
    assert_near(theirs, 1)
    theirs.zero_()
    assert flat_bytes(buffers) == 0
    assert_gradients(buffers, model, [3, 3, 6], 0)


def test_compiled_cuda_graphs_get_their_memory_back_at_once(monkeypatch):
    model = weights(SIZE)
    buffers = GradBuffers(model)
    monkeypatch.setitem(sys.modules, CUDA_GRAPH_TREES, None)
    give(model, [1])
    assert flat_bytes(buffers) == 4 * SIZE


@pytest.mark.parametrize("by_stage", [False, True])
def test_writes_to_16_bit_gradients_keep_fp32(by_stage):
    model = weights(SIZE, dtype=torch.bfloat16)
    buffers = GradBuffers(model)
    optimizer = ComposedOptimizer(model, stages=[ClipValue(0.1)] * by_stage, **ADAMW)
    give(model, [3])
    if not by_stage:
        clip_grad_value_(model, 0.1)
    optimizer.step()
    assert_near(optimizer.state[model[0]]["exp_avg"], 0.01)
    assert_near(buffers.full_grad(model[0]), 0.1)


def test_a_factor_on_some_16_bit_gradients_reaches_the_update():
    model = weights(SIZE, SIZE, dtype=torch.bfloat16)
    GradBuffers(model)
    optimizer = ComposedOptimizer(model, **ADAMW)
    give(model, [3, 3])
    model[0].grad.mul_(1 / 3)
    optimizer.step()
    assert [weight[0] for weight in model] == [1 / 2, 1 / 4]


def test_a_main_grad_gets_its_memory_when_it_is_used():
    model = weights(SIZE, SIZE)
    buffers, early = GradBuffers(model), model[1].main_grad
    optimizer = ComposedOptimizer(model, **ADAMW)
    give(model, [1, 2])
    assert early.data_ptr() == buffers.local_grad(model[1]).data_ptr() != 0
    assert type(early) is torch.Tensor
    assert_near(early, 2)
    buffers.close()
    buffers, optimizer = GradBuffers(model), ComposedOptimizer(model, **ADAMW)
    model[0].main_grad.add_(1)
    give(model, [1, 2])
    with pytest.raises(StateError, match="main_grad"):
        optimizer.step()


def all_reduces_in_place():
    model = weights(100, 300, 200)
    buffers = GradBuffers(model, algorithm="native", scale=0.5)
    with mock.patch.object(Outbox, "take", side_effect=AssertionError("It took a payload.")):
        for _ in range(2):
            with buffers.no_sync():
                give(model, [by_rank(1, 3), 2, None])
            give(model, [2, None, by_rank(4, None)])
            assert_gradients(buffers, model, [2, 1, 1], 0)
            buffers.zero()
    for _ in range(2):  # a second round adds to the first
        give(model, [by_rank(1, 3), 2, 4])
    assert_gradients(buffers, model, [2, 2, 4], 0)
    # One rank may overwrite where another adds to zeros.
    transport, out = Transport(None, "cpu", algorithm="native"), torch.zeros(128)

    def pack(payload, wire, factor):
        wire.pack(payload, torch.ones(128), factor, None)

    transport.send(
        pack, range(0, 129, 64), out, scatter=False, scale=0.5, overwrite=by_rank(True, False)
    ).wait()
    assert_near(out, 1, 0)


def test_the_back_ends_own_all_reduce_needs_no_payload(ranks):
    ranks(2, all_reduces_in_place)
