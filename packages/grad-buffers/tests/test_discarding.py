"""Dropping gradients with `zero()`, `discard()` and `zero_grad()`, and what a step leaves of them."""

import math
from contextlib import nullcontext

import pytest
import torch
import torch.distributed as dist

from gradkit.core import GradkitError
from gradkit.grad_buffers import GradBuffers
from gradkit.norms import grad_norm
from gradkit.step import ComposedOptimizer
from testing.buffers import assert_gradients, assert_near, every_path, give, weights
from testing.collectives import record_collectives
from testing.layouts import by_rank

WIRES = (None, torch.bfloat16, torch.float16, torch.int8)


def sgd(model, **options):
    return ComposedOptimizer(model, torch.optim.SGD, lr=1.0, **options)


def zero_discards():
    for path in every_path().values():
        model = weights(2)
        buffers = GradBuffers(model, **path)
        give(model, [1])
        buffers.zero()
        give(model, [2])
        assert_gradients(buffers, model, [2], 0)


def test_zero_discards(ranks):
    ranks(2, zero_discards, timeout=60)


def zero_discards_what_only_one_rank_sent():
    for path in every_path().values():
        model = weights(200, 200)
        buffers = GradBuffers(model, bucket_bytes=1, **path)
        for passes in (1, 3):
            for _ in range(passes):
                give(model, by_rank([100, 100], [None, None]))
            buffers.zero()
            give(model, [by_rank(1, 3), 5])
            assert_gradients(buffers, model, [2, 5], 0)
            buffers.zero()


def test_zero_discards_what_only_one_rank_sent(ranks):
    ranks(2, zero_discards_what_only_one_rank_sent, timeout=60)


def discarding_on_one_rank_raises_on_all():
    for path in every_path().values():
        model = weights(200)
        buffers = GradBuffers(model, **path)
        give(model, [100])
        with pytest.raises(GradkitError, match=r"Some ranks called zero\(\)"):
            by_rank(buffers.zero, buffers.finish)()
        give(model, [by_rank(1, 3)])
        assert_gradients(buffers, model, [2], 0)


def test_zero_on_one_rank_raises_on_all(ranks):
    ranks(2, discarding_on_one_rank_raises_on_all, timeout=60)


def noise(seed):
    return torch.randn(1000, generator=torch.Generator().manual_seed(10 * seed + dist.get_rank()))


def three_steps(options, first):
    """The weights, where `first` makes the first step's gradients."""
    model = weights(1000, 1000, 1000)
    buffers, optimizer = GradBuffers(model, **options), sgd(model, weight_decay=0.5)
    first(model, buffers, optimizer)
    optimizer.step()
    norms = [optimizer.report["grad_norm"]]
    for step in (1, 2):
        give(model, [noise(step) / 100] * 3)
        optimizer.step()
    buffers.close()
    return [*norms, *model]


def discarding():
    def never_had_one(model, buffers, _):
        give(model, [noise(0), None, noise(3)])

    def spike(when, value):
        def first(model, buffers, _):
            with buffers.no_sync() if when == "unsent" else nullcontext():
                give(model, [noise(0), noise(4) * value, noise(3)])
            if when == "finished":
                buffers.finish()
            buffers.discard(model[1])
            assert_gradients(buffers, [model[1]], [0], 0)

        return first

    for name, path in every_path().items():
        for wire in WIRES if dist.get_world_size() == 2 else [torch.int8]:
            options = {**path, "wire": wire}
            expected = three_steps(options, never_had_one)
            for when, value in (("unsent", math.nan), ("sent", math.inf), ("sent", 1e3), ("finished", 1e3)):
                # The neighbours lose a hop's feedback where it is not known which of it is theirs.
                loose = wire == torch.int8 and "hsdp" in name and (when != "unsent" or name == "hsdp-2")
                for found, right in zip(three_steps(options, spike(when, value)), expected, strict=True):
                    assert_near(found, right, 2e-2 if loose else 1e-6, (name, wire, when))


@pytest.mark.slow
@pytest.mark.parametrize("size", [2, 4])
def test_a_discarded_gradient_leaves_no_trace(ranks, size):
    ranks(size, discarding)


def discarding_unevenly():
    for path in every_path().values():
        for overlap in (True, False):
            model = weights(200, 200, 3)
            model[2].requires_grad_(False)
            buffers = GradBuffers(model, overlap=overlap, **path)
            for _ in range(2):
                give(model[:2], by_rank([100, 2], [None, None]))
            buffers.add(model[0], torch.ones(200))
            buffers.discard([model[0], model[2]])
            give(model[:2], [by_rank(1, 3), 1])
            assert_gradients(buffers, model[:2], [2, 3], 0)
            buffers.discard(model)  # with nothing left, backward may go on
            give(model[:2], [7, None])
            assert_gradients(buffers, model[:2], [7, 0], 0)
            buffers.close()

        buffers = GradBuffers(model := weights(200, 200), **path)
        give(model, [1, 2])
        with pytest.raises(GradkitError, match="different parameters"):
            buffers.discard(model[dist.get_rank()])
        with pytest.raises(GradkitError, match="no gradient in these buffers"):
            buffers.discard([model[0], torch.ones(1)])
        assert_gradients(buffers, model, [1, 2], 0)
        buffers.zero()
        give(model, [1, 2])
        with pytest.raises(GradkitError, match=r"Some ranks called discard\(\)"):
            buffers.finish() if dist.get_rank() else buffers.discard(model[0])


def test_discarding_what_only_one_rank_sent_and_disagreeing(ranks):
    ranks(2, discarding_unevenly, timeout=60)


def between_steps():
    def look(model, buffers, optimizer):
        plain(model, buffers, optimizer)
        optimizer.step()
        assert_near(grad_norm(model), optimizer.report["grad_norm"])
        give(model, [noise(5) / 100] * 3)

    def plain(model, buffers, optimizer):
        give(model, [noise(0)] * 3)

    def two_steps(model, buffers, optimizer):
        plain(model, buffers, optimizer)
        optimizer.step()
        give(model, [noise(5) / 100] * 3)

    def dropped(model, buffers, optimizer):
        give(model, [noise(6) * 1000] * 3)
        grad_norm(model)
        optimizer.zero_grad()
        plain(model, buffers, optimizer)

    for path in every_path().values():
        options = {**path, "wire": torch.int8}
        for first, second in ((look, two_steps), (dropped, plain)):
            assert all(map(torch.equal, three_steps(options, first), three_steps(options, second)))


@pytest.mark.slow
def test_a_norm_after_a_step_or_of_a_dropped_batch_changes_no_bit(ranks):
    ranks(4, between_steps)


def zeroing():
    def step(value):
        before = model[0].detach().clone()
        give(model, [by_rank(value - 1, value + 1)])
        optimizer.step()
        assert_near(before - model[0], value)

    for path in every_path().values():
        model = weights(200)
        buffers, optimizer = GradBuffers(model, **path), sgd(model)
        for _ in range(2):
            step(2)
            with record_collectives() as calls:
                for _ in range(by_rank(1, 2)):
                    optimizer.zero_grad()
            assert not calls

        for gradient in (by_rank(100, None), by_rank(None, 100)):  # one rank fails before its backward
            give(model, [gradient])
            buffers.zero()
            step(3)
            give(model, [gradient])
            optimizer.zero_grad()
            give(model, [1])
            before = model[0].detach().clone()
            with pytest.raises(GradkitError, match=r"buffers\.zero\(\)"):
                optimizer.step()
            assert model[0].equal(before)
            step(4)
        buffers.close()


def test_zero_grad_is_local_and_loud_where_a_failed_batch_needed_zero(ranks):
    ranks(2, zeroing, timeout=60)


def one_rank_has_no_backward_after_a_step():
    for path in every_path().values():
        model = weights(200, 200)
        buffers, optimizer = GradBuffers(model, **path), sgd(model, weight_decay=0.5)
        give(model, [0, 0])
        optimizer.step()
        give(model, [by_rank(0, None), None])
        buffers.finish()
        optimizer.step()
        assert [p[0] for p in model] == [0.25, 0.5]


def test_what_the_last_step_used_does_not_count_as_used_in_this_one(ranks):
    ranks(2, one_rank_has_no_backward_after_a_step)
