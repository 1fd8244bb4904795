"""The real code for a 70B-parameter model, as one rank of thousands, on tensors that have no values."""

import os
import sys
from collections import Counter

import pytest
import torch

from gradkit.grad_buffers import GradBuffers
from gradkit.grad_buffers.buffers import store_behind
from gradkit.step import ClipNorm, ComposedOptimizer, SkipNonFinite
from gradkit.tools.shapes import layers_of
from testing.collectives import record_collectives
from testing.fake_world import fake_world

LONG = os.environ.get("GRADKIT_LONG") == "1"


def parameters_of(layers):
    shapes = [shape for layer in layers for shape in layer]
    return [torch.nn.Parameter(torch.empty(shape, dtype=torch.bfloat16, device="meta")) for shape in shapes]


def set_up(parameters):
    buffers = GradBuffers(parameters, shard="dp", wire=torch.bfloat16, hosts=8)
    return buffers, ComposedOptimizer(parameters, stages=[SkipNonFinite(), ClipNorm(1.0)])


@pytest.mark.slow
@pytest.mark.parametrize("size", [8, 512, 4096] if LONG else [4096])
def test_a_step_reads_nothing_and_sends_a_few_collectives_a_bucket(size):
    with fake_world(size, rank=size // 3):
        parameters = parameters_of(layers_of("llama3-70b"))
        buffers, optimizer = set_up(parameters)
        with record_collectives() as calls:
            torch.autograd.backward(parameters, [torch.empty_like(parameter) for parameter in parameters])
            optimizer.step()  # a meta tensor raises when the host reads it
        hops = len(store_behind(buffers).buckets) * (1 if size == 8 else 2)
        assert Counter(calls.names) == {"all_to_all": hops, "all_gather": hops + 1, "all_reduce": 1}
        assert optimizer.report["grad_norm"].is_meta


def calls_in_set_up(size, depth):
    """Python and C function calls: a measure of work that does not depend on the machine's load."""
    count = 0

    def tally(*_):
        nonlocal count
        count += 1

    with fake_world(size):
        parameters = parameters_of(layers_of("llama3-70b")[1 : 1 + depth])
        sys.setprofile(tally)
        try:
            set_up(parameters)
        finally:
            sys.setprofile(None)
    return count


def test_set_up_grows_no_faster_than_tensors_plus_ranks():
    calls_in_set_up(16, 1)  # imports and caches
    counts = {(size, depth): calls_in_set_up(size, depth) for size in (512, 4096) for depth in (2, 16)}
    assert counts[512, 16] <= 8 * counts[512, 2]
    assert counts[4096, 2] <= 8 * counts[512, 2]
    # More tensors cost the same on any number of ranks, so the two do not multiply.
    assert counts[4096, 16] - counts[4096, 2] <= 1.1 * (counts[512, 16] - counts[512, 2])
