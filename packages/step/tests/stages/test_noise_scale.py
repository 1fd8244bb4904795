"""`NoiseScale` against gradients whose signal and noise are known, and against its formula in fp64."""

import contextlib
import math

import pytest
import torch
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

from gradkit.clip import clip_grad_norm_, clip_grad_value_
from gradkit.core import ArgumentError
from gradkit.grad_buffers import GradBuffers
from gradkit.step import ClipNorm, ClipValue, ComposedOptimizer, LossScale, NoiseScale, SkipNonFinite, compose
from testing.buffers import batch, every_path, give, mlp, weights, world_size
from testing.checkpoints import rank, reloaded
from testing.collectives import over_sockets, record_collectives

SHAPES, BATCH, MICROBATCHES = [(30, 20), (7,), (393,)], 16, 2
NUMEL = sum(map(math.prod, SHAPES))


def gradient(step, microbatch, of_rank, noise_scale):
    """The mean over a microbatch of samples whose gradients are 1 with a variance of `noise_scale`."""
    seeded = torch.Generator().manual_seed((step * MICROBATCHES + microbatch) * 8 + of_rank)
    return 1 + torch.randn(NUMEL, generator=seeded) * math.sqrt(noise_scale / (BATCH / MICROBATCHES))


class Run:
    def __init__(self, path, stages, noise_scale=200.0, **options):
        self.model, self.noise_scale = weights(*SHAPES), noise_scale
        self.buffers = GradBuffers(self.model, bucket_bytes=2048, **path, **options)
        self.optimizer = ComposedOptimizer(self.model, stages=stages)

    def train(self, steps, factor=1.0, unsynced=0, before_step=lambda model: None):
        for step in steps:
            for microbatch in range(MICROBATCHES):
                flat = gradient(step, microbatch, rank(), self.noise_scale) * (factor / MICROBATCHES)
                pieces = flat.split([math.prod(shape) for shape in SHAPES])
                with self.buffers.no_sync() if microbatch == unsynced else contextlib.nullcontext():
                    give(self.model, [piece.view(shape) for piece, shape in zip(pieces, SHAPES, strict=True)])
            before_step(self.model)
            self.optimizer.step()
        return float(self.optimizer.report["noise_scale"])


def by_the_paper(steps, per_microbatch, decay=0.99, noise_scale=200.0):
    noise = signal = 0.0
    for step in steps:
        rows = [[gradient(step, m, r, noise_scale) for m in range(MICROBATCHES)] for r in range(world_size())]
        rows = torch.stack([torch.stack(row) for row in rows]).double()
        rows = rows.flatten(0, 1) if per_microbatch else rows.mean(1)
        big = BATCH * world_size()
        small, of_small, of_big = big / len(rows), rows.square().sum(1).mean(), rows.mean(0).square().sum()
        noise = decay * noise + (of_small - of_big) / (1 / small - 1 / big)
        signal = decay * signal + (big * of_big - small * of_small) / (big - small)
    return float(noise / signal)


def finds_the_known_answer():
    for path, known in zip(every_path().values(), (5.0, 60.0, 200.0), strict=False):
        assert Run(path, [NoiseScale(BATCH)], known).train(range(100)) == pytest.approx(known, rel=0.1)


@pytest.mark.slow
def test_it_is_within_a_tenth_of_a_known_answer(ranks):
    ranks(2, finds_the_known_answer)


def follows_the_formula():
    steps = range(6)
    for name, path in every_path().items():
        expected = by_the_paper(steps, per_microbatch=name.endswith("2"))
        for wire, tolerance in {
            None: 1e-4,
            torch.bfloat16: 2e-2,
            torch.float16: 3e-3,
            torch.int8: 3e-2,
        }.items():
            found = Run(path, [NoiseScale(BATCH)], wire=wire).train(steps)
            assert found == pytest.approx(expected, rel=tolerance), (name, wire)
        for options in ({"average": False}, {"split": "tensors"}, {"static_graph": True}):
            found = Run(path, [ClipValue(0.1), ClipNorm(0.1), NoiseScale(BATCH)], **options).train(steps)
            assert found == pytest.approx(expected, rel=1e-4), (name, options)
        for clip in (clip_grad_norm_, clip_grad_value_, torch.nn.utils.clip_grad_norm_):
            found = Run(path, [NoiseScale(BATCH)]).train(steps, before_step=lambda m, c=clip: c(m, 0.1))
            assert found == pytest.approx(expected, rel=1e-4), (name, clip)
        for unsynced in (None, 1):
            found = Run(path, [NoiseScale(BATCH)]).train(steps, unsynced=unsynced)
            assert found == pytest.approx(by_the_paper(steps, True), rel=1e-4), (name, unsynced)


@pytest.mark.slow
@pytest.mark.parametrize("size", [3, 4])
def test_it_follows_the_formula_on_every_path_and_wire(ranks, size):
    ranks(size, follows_the_formula)


def with_skips_scales_and_a_resume():
    path, scale = every_path()["zero-1"], LossScale(64.0)
    run = Run(path, [NoiseScale(BATCH), scale, SkipNonFinite(), ClipNorm(1.0)])
    run.train(range(2), factor=64.0)
    run.train([9], factor=math.inf)
    give(run.model, [5.0, 5.0, 5.0])
    run.optimizer.zero_grad()
    run.train([2], factor=32.0)
    resumed = Run(path, [NoiseScale(BATCH), LossScale(64.0), SkipNonFinite(), ClipNorm(1.0)])
    resumed.optimizer.load_state_dict(reloaded(run.optimizer.shard_state_dict()))
    assert resumed.train([3, 4], factor=32.0) == pytest.approx(by_the_paper(range(5), False), rel=1e-4)


def test_it_ignores_skips_discards_and_the_loss_scale_and_resumes(ranks):
    ranks(2, with_skips_scales_and_a_resume)


def counts_collectives():
    for path in every_path().values():
        names = []
        for stages in ([ClipNorm(1.0)], [ClipNorm(1.0), NoiseScale(BATCH)]):
            with over_sockets():
                run = Run(path, stages)
            for _ in range(2):
                with record_collectives() as calls:
                    give(run.model, [1.0, 2.0, 3.0 + rank()])
                    run.optimizer.step()
            names.append(sorted(calls.names))
        # Where every rank has the whole gradient, the norm alone needs none.
        assert names[1] == sorted(names[0] + ["all_gather"] * ("shard" not in path)), (path, names)


def test_it_shares_the_norms_collective(ranks):
    ranks(2, counts_collectives)


def under_ddp():
    found = []
    for model in (mlp(), DistributedDataParallel(mlp())):
        optimizer = compose(model, torch.optim.AdamW(model.parameters()), stages=[NoiseScale(4)])
        model(batch(rank())).square().sum().backward()
        optimizer.step()
        found.append(float(optimizer.report["noise_scale"]))
    assert 0 < found[0] == found[1] < math.inf


def test_it_works_under_ddp(ranks):
    ranks(2, under_ddp)


def with_a_layer_in_two_checkpoints():
    def measured(use_reentrant, **options):
        model = torch.nn.Linear(NUMEL, 1, bias=False)
        optimizer = compose(model, torch.optim.SGD(model.parameters()), stages=[NoiseScale(BATCH)], **options)
        halves = [gradient(0, half, rank(), 200.0).requires_grad_() for half in range(MICROBATCHES)]
        sum(checkpoint(model, half, use_reentrant=use_reentrant) for half in halves).backward()
        optimizer.step()
        return float(optimizer.report["noise_scale"])

    expected = pytest.approx(by_the_paper([0], per_microbatch=False), rel=1e-4)
    assert measured(False) == expected
    assert measured(True, overlap=False) == expected
    with pytest.warns(match="weight got a second gradient .* use_reentrant=False"):
        assert math.isnan(measured(True))


def test_a_gradient_that_leaves_in_two_pieces_gives_a_warning_and_no_number(ranks):
    ranks(2, with_a_layer_in_two_checkpoints)


def test_one_process_is_refused_with_the_reason():
    model = mlp()
    optimizer = compose(model, torch.optim.AdamW(model.parameters()), stages=[NoiseScale(4)])
    model(batch(0)).sum().backward()
    with pytest.raises(ArgumentError, match="two ranks or more"):
        optimizer.step()
