"""bf16 weights, fp32 masters, ZeRO-1, a bf16 wire and clipping, against plain torch in one process."""

import math

import pytest
import torch
import torch.distributed as dist

from gradkit.grad_buffers import GradBuffers
from gradkit.step import ClipNorm, ComposedOptimizer, SkipNonFinite
from testing import small_lm
from testing.small_lm import ADAMW, MAX_NORM, Run, SmallLM, one_process, weights_of

STEPS, PIECES, TOLERANCE = range(30), 6, 0.02


def fused_path():
    model = SmallLM().bfloat16()
    buffers = GradBuffers(model, shard="dp", wire=torch.bfloat16, bucket_bytes=1500)
    optimizer = ComposedOptimizer(model.parameters(), stages=[SkipNonFinite(), ClipNorm(MAX_NORM)], **ADAMW)
    pieces = PIECES // dist.get_world_size()
    norms = small_lm.train(model, optimizer, STEPS, no_sync=buffers.no_sync, pieces=pieces)
    buffers.close()
    return Run(weights_of(model), norms)


@pytest.fixture(scope="module")
def expected():
    return one_process(SmallLM().bfloat16(), STEPS, pieces=PIECES)


@pytest.mark.parametrize(
    "size", [1, pytest.param(2, marks=pytest.mark.slow), pytest.param(3, marks=pytest.mark.slow)]
)
def test_thirty_steps_follow_one_process(ranks, expected, size):
    small_lm.assert_follows(ranks(size, fused_path), expected, SmallLM().bfloat16(), TOLERANCE)


@pytest.mark.slow
def test_the_tolerance_would_notice_a_missing_clip(expected):
    start = SmallLM().bfloat16()
    unclipped = one_process(start, STEPS, pieces=PIECES, max_norm=math.inf)
    assert small_lm.error_of(unclipped.weights, expected.weights, weights_of(start)) > 3 * TOLERANCE
