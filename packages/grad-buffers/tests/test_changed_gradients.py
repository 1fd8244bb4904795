"""Other optimizers on the buffers, writes by hand, and dropping a gradient."""

import math
from contextlib import nullcontext

import pytest
import torch
import torch.distributed as dist

from gradkit.comm_hooks import Fp32AccumState, fp32_accum_hook
from gradkit.core import GradkitError
from gradkit.core.tensors.gradients import store_of
from gradkit.grad_buffers import GradBuffers
from gradkit.norms import grad_norm
from gradkit.step import ComposedOptimizer
from testing.buffers import assert_gradients, assert_near, every_path, give, weights
from testing.collectives import record_collectives
from testing.layouts import by_rank

WIRES = (None, torch.bfloat16, torch.float16, torch.int8)


def sgd(model, **options):
    return ComposedOptimizer(model, torch.optim.SGD, lr=1.0, **options)


class Descent(torch.optim.Optimizer):
    def __init__(self, params):
        super().__init__(params, {})

    def step(self):
        for p in self.param_groups[0]["params"]:
            if p.grad is not None:
                p.data.sub_(p.grad)


def gradient_of(p):
    return getattr(p, "main_grad", p.grad)


class ReadsMainGrad(Descent):
    def step(self):
        for p in self.param_groups[0]["params"]:
            p.data.sub_(gradient_of(p))


class HandsOver(torch.optim.SGD):
    def step(self):
        for p in self.param_groups[0]["params"]:
            p.grad = p.main_grad
        super().step()
        self.zero_grad()


class Wrapper(Descent):
    def __init__(self, inner):
        super().__init__(inner.param_groups[0]["params"])
        self.inner = inner

    def step(self):
        self.inner.step()


@pytest.mark.parametrize(
    "way", ["plain", "compiled", "view", "copy", "hook", "main_grad", "subclass", "wrapper"]
)
def test_any_optimizer_gets_the_gradient(way):
    def hand_over(*_):
        for p in model:
            p.grad = buffers.full_grad(p) if way == "copy" else buffers.local_grad(p)

    buffers = GradBuffers(model := weights(2, 3))
    optimizer = {
        "main_grad": lambda: ReadsMainGrad(model),
        "subclass": lambda: HandsOver(model, lr=1.0),
        "wrapper": lambda: Wrapper(sgd(model)),
    }.get(way, lambda: torch.optim.SGD(model, lr=1.0))()
    if way == "hook":
        optimizer.register_step_pre_hook(hand_over)
    for _ in range(2):
        give(model, [2, 2])
        buffers.finish()
        if way in ("view", "copy"):
            hand_over()
        (torch.compile(optimizer.step, backend="eager") if way == "compiled" else optimizer.step)()
        buffers.zero()
    assert [p.unique().item() for p in model] == [-3, -3]


def late_writes():
    for path in every_path().values():
        model = weights(200)
        buffers, optimizer = GradBuffers(model, **path), sgd(model)
        give(model, [1])
        grad_norm(model)
        model[0].grad = by_rank(None, torch.full([200], 5.0))
        buffers.add(model[0], torch.ones(200))
        buffers.local_grad(model[0]).add_(2.5)
        optimizer.step()
        assert_near(model[0], -5)

        give(model, [1])
        if dist.get_rank() == 0:
            buffers.local_grad(model[0])  # meets the other's finish() inside its step
        optimizer.step()
        assert_near(model[0], -6)


def test_what_is_assigned_added_or_written_after_a_norm_counts(ranks):
    ranks(2, late_writes, timeout=60)


@pytest.mark.parametrize(
    ("write", "message"),
    [
        (lambda model: setattr(model[0], "main_grad", model[0].main_grad * 2), "assigned after"),
        (lambda model: model[1].requires_grad_(), "was frozen"),
        (lambda model: setattr(model[0], "grad", model[0].main_grad), None),
    ],
)
def test_other_changes_after_a_norm(write, message):
    model = weights(2, 2)
    model[1].requires_grad_(False)
    GradBuffers(model)
    optimizer = sgd(model)
    give(model, [1, None])
    grad_norm(model)
    write(model)
    with pytest.raises(GradkitError, match=message) if message else nullcontext():
        optimizer.step()
    assert_near(model[0], 1 if message else 0)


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


def by_hand_under_ddp():
    module = torch.nn.Module()
    module.weights = model = weights(2, 2)
    module.forward = lambda: model[0].sum()
    ddp = torch.nn.parallel.DistributedDataParallel(module)
    ddp.register_comm_hook(Fp32AccumState(buffers := GradBuffers(model)), fp32_accum_hook)
    model[1].grad = torch.full([2], by_rank(2.0, 4.0))
    with ddp.no_sync():
        ddp().backward()
    assert_gradients(buffers, model, [1, 3], 0)


def test_a_gradient_set_by_hand_survives_a_backward_under_ddp(ranks):
    ranks(2, by_hand_under_ddp)


def test_a_gradient_that_is_listed_twice_counts_once():
    GradBuffers(model := weights(1, 1, 100), bucket_bytes=512)
    give(model, [3, 4, 0])
    store = store_of(model[0])
    store.finish()
    for chosen, expected in (([0, 0], 9), ([0, 0, 1], 25), ([0, 1, 2, 0], 25)):
        values = store.by_bucket([store.gradient(model[index]) for index in chosen], 1.0)
        assert sum(each.local.square().sum() for each in values) == expected


def one_rank_grows_a_cache():
    for static_graph in (False, True):
        model = weights(3)
        model.register_buffer("cache", torch.zeros(2))
        buffers = GradBuffers(model, broadcast_buffers=True, static_graph=static_graph)
        model.cache = torch.ones(2 + dist.get_rank())
        give(model, [1.0])
        with pytest.raises(GradkitError, match="module buffers" if static_graph else r"cache is .*\(3,\)"):
            buffers.finish()
        assert model.cache.eq(1).all()


def test_module_buffers_of_different_shapes_are_not_broadcast(ranks):
    ranks(2, one_rank_grows_a_cache)


def waits_for_a_rank_that_had_no_backward():
    weight = torch.zeros(2, requires_grad=True)
    buffers = GradBuffers([weight, torch.zeros(2, requires_grad=True)], overlap=False)
    if torch.distributed.get_rank():
        (4 * weight).sum().backward()
    with buffers.no_sync():
        weight.sum().backward()
    assert buffers.full_grad(weight).tolist() == [3, 3]


def test_without_overlap_a_local_pass_may_follow_one_that_a_rank_left_out(ranks):
    ranks(2, waits_for_a_rank_that_had_no_backward, timeout=30)
