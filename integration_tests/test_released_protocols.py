"""A user's back end, wire and stages, written for the first release, train together as they did then."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn

from gradkit.grad_buffers import GradBuffers
from gradkit.kernels import use_backend
from gradkit.step import ComposedOptimizer
from testing.buffers import assert_near, give
from testing.checkpoints import assert_identical
from testing.user_backend import StrictBackend
from testing.user_stage import DecayAndClip, PerExample
from testing.user_wire import Fp24Wire

SHAPES = [(4, 3, 2, 2), (0, 3), (7, 5), (), (11,), (3, 2, 2, 3), (40, 30)]
GROUPS = {"first": slice(0, 3), "second": slice(3, None)}
# With a usual eps, Adam hardly notices a gradient of the wrong scale.
ADAMW = {"lr": 0.1, "eps": 0.1, "weight_decay": 0.1}
DECAY, LIMIT = 0.125, 20.0
STEPS, NOT_FINITE, NO_EXAMPLES, RESTART = 7, 2, 4, 3


def draw(*key):
    """Exact in bf16, so that the weights' dtype does not change them."""
    generator = torch.Generator().manual_seed(hash(key) % 2**32)
    return [torch.randn(shape, generator=generator).bfloat16().float() for shape in SHAPES]


def microbatches(step, rank):
    """Each one's gradients and number of examples."""
    batches = [(draw(step, rank, piece), (step != NO_EXAMPLES) * (1 + rank * piece)) for piece in range(2)]
    if (step, rank) == (NOT_FINITE, 1):
        batches[0][0][2][3, 3] = torch.inf
    return batches


def norm_of(tensors, norm_type=2):
    return torch.cat([tensor.flatten() for tensor in tensors]).norm(norm_type).item()


def one_process():
    weights, reports = [weight.double() for weight in draw()], {}
    optimizer = torch.optim.AdamW(
        [{"params": weights[part], "amsgrad": name == "second"} for name, part in GROUPS.items()], **ADAMW
    )
    for taken, step in enumerate(step for step in range(STEPS) if step not in (NOT_FINITE, NO_EXAMPLES)):
        batches, counts = zip(*microbatches(step, 0), *microbatches(step, 1), strict=True)
        grads = [torch.stack(each).double().sum(0) / sum(counts) for each in zip(*batches, strict=True)]
        reports[step] = {"examples": sum(counts), "grad_norm": norm_of(grads)}
        reports[step]["largest"] = norm_of(grads, torch.inf)
        for kind, tensors in (("gradient", grads), ("weight", weights)):
            reports[step] |= {f"{kind}/{name}": norm_of(tensors[part]) for name, part in GROUPS.items()}
        grads = [grad + DECAY * weight for grad, weight in zip(grads, weights, strict=True)]
        factor = min(1, LIMIT / (1 + taken) / norm_of(grads))
        assert (factor < 1) == (taken > 0)
        for weight, grad in zip(weights, grads, strict=True):
            weight.grad = grad * factor
        optimizer.step()
    return weights, reports


def optimizer_for(weights):
    groups = {name: weights[part] for name, part in GROUPS.items()}
    return ComposedOptimizer(
        [{"params": group, "amsgrad": name == "second"} for name, group in groups.items()],
        stages=[PerExample(), DecayAndClip(groups, DECAY, LIMIT)],
        **ADAMW,
    )


def train(dtypes, wire, split):
    model = nn.ParameterList(weight.to(dtypes[at % len(dtypes)]) for at, weight in enumerate(draw()))
    weights, reports, backend = list(model.to(memory_format=torch.channels_last)), {}, StrictBackend()
    with use_backend(backend):
        buffers = GradBuffers(model, shard="dp", wire=wire, split=split, bucket_bytes=400)
        optimizer = optimizer_for(weights)
        for step in range(STEPS):
            if step == RESTART:
                saved, optimizer = copy.deepcopy(optimizer.state_dict()), optimizer_for(weights)
                optimizer.load_state_dict(saved)
                optimizer.stages[0].add(100)
                give(weights, draw(-1))
                optimizer.zero_grad()
            (first, count), (last, more) = microbatches(step, dist.get_rank())
            optimizer.stages[0].add(count + more)
            with buffers.no_sync():
                give(weights, first)
            give(weights, last)
            optimizer.step()
            report = {name: value.item() for name, value in optimizer.report.items()}
            if not report.pop("skipped"):
                reports[step] = report
        state = optimizer.consolidate_state_dict()["state"]
        buffers.close()
    masters = [state.get(at, {}).get("master", weight.detach()) for at, weight in enumerate(weights)]
    assert_identical([m.to(w.dtype) for m, w in zip(masters, weights, strict=True)], weights)
    return masters, reports, backend.used


@pytest.mark.parametrize("split", ["elements", "tensors"])
@pytest.mark.parametrize("dtypes", [[torch.float32], [torch.bfloat16, torch.float32]], ids=["fp32", "mixed"])
@pytest.mark.parametrize(
    ("wire", "tolerance", "kernels"),
    [
        pytest.param(Fp24Wire(), 1e-4, set(), id="user's"),
        pytest.param(None, 1e-5, {"sum_rows"}, id="full", marks=pytest.mark.slow),
        pytest.param(torch.int8, 1e-2, {"pack_int8", "sum_int8"}, id="int8", marks=pytest.mark.slow),
    ],
)
def test_they_follow_one_process_under_zero_1(ranks, dtypes, split, wire, tolerance, kernels):
    (weights, reports, used), other = ranks(2, train, dtypes, wire, split)
    assert_identical((weights, reports), other[:2])
    assert used | other[2] >= {"accumulate", "scale", "power_sums", "adamw", *kernels}
    expected_weights, expected_reports = one_process()
    torch.testing.assert_close(reports, expected_reports, rtol=tolerance, atol=0, check_dtype=False)
    moves = [
        torch.cat([(weight.double() - start).flatten() for weight, start in zip(each, draw(), strict=True)])
        for each in (weights, expected_weights)
    ]
    assert_near(*moves, 2 * tolerance)


@pytest.mark.parametrize(
    ("tensors", "message"),
    [
        ([torch.ones(2, 3).T], "strides"),
        ([torch.ones(0)], "empty"),
        ([torch.ones(1), torch.ones(1).bfloat16()], "one dtype"),
        ([torch.ones(2)] * 2, "overlap"),
    ],
)
def test_the_back_end_notices_a_broken_contract(tensors, message):
    with pytest.raises(AssertionError, match=message):
        StrictBackend().scale(tensors, 2.0)
