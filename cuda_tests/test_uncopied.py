"""Gradients that are not copied into buffers: those of one process, and sparse ones."""

import functools
import warnings

import pytest
import torch
from torch import nn, optim

from gradkit.step import compose
from testing.tables import MAX_NORM, follows_one_process

pytestmark = pytest.mark.gpu

WIDTH = 512


def tables_follow_one_process(**options):
    warnings.filterwarnings("ignore", "Sparse invariant")

    def clip(model):
        return nn.utils.clip_grad_norm_(model.parameters(), MAX_NORM)

    follows_one_process(functools.partial(optim.SGD, lr=0.1, momentum=0.7), clip, "cuda", **options)
    follows_one_process(functools.partial(optim.Adagrad, lr=0.1, eps=0.3), None, "cuda", **options)


def test_sparse_tables_on_one_gpu():
    tables_follow_one_process()


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@pytest.mark.parametrize("zero_stage", [0, 1])
def test_sparse_tables_on_nccl(nccl_ranks, zero_stage):
    nccl_ranks(2, tables_follow_one_process, zero_stage=zero_stage)


def script(dtype):
    torch.manual_seed(0)
    model, batch = (
        nn.Linear(WIDTH, WIDTH, device="cuda", dtype=dtype),
        torch.randn(2, WIDTH).to("cuda", dtype),
    )
    optimizer = compose(model, optim.AdamW(model.parameters(), 0.01, eps=0.1))

    def step():
        model(batch).float().square().sum().backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        held = torch.cuda.memory_allocated()
        optimizer.zero_grad()
        return held - torch.cuda.memory_allocated()

    return model, step


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_one_gpu_holds_only_autograds_gradient_and_never_waits(dtype):
    model, step = script(dtype)
    for _ in range(2):
        step()
    torch.cuda.set_sync_debug_mode("error")
    try:
        freed = step()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert freed == pytest.approx(dtype.itemsize * WIDTH**2, rel=0.02)
    torch.cuda.synchronize()
    with_model = torch.cuda.memory_allocated()
    del model, step
    weights_and_state = 12 + 2 * (dtype is torch.bfloat16)
    assert with_model - torch.cuda.memory_allocated() == pytest.approx(weights_and_state * WIDTH**2, rel=0.02)


def test_a_graph_of_such_a_step_has_the_bits_of_eager_ones():
    (eager, eager_step), (model, step) = script(torch.bfloat16), script(torch.bfloat16)
    for _ in range(4):
        eager_step()
    side, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        step()
    torch.cuda.current_stream().wait_stream(side)
    with torch.cuda.graph(graph):
        step()
    for _ in range(3):
        graph.replay()
    assert model.weight.cpu().equal(eager.weight.cpu())
