"""`static_graph=True`: no exchange between hosts, and an error for a broken promise."""

import contextlib
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.utils.checkpoint import checkpoint

from gradkit.clip import clip_grad_norm_
from gradkit.core import ArgumentError, StateError, set_layout
from gradkit.core.ranks import exchanges
from gradkit.grad_buffers import GradBuffers
from gradkit.grad_buffers.reduce import reduction
from gradkit.grad_buffers.reduce.agreement import Usage
from gradkit.step import ComposedOptimizer
from testing.buffers import assert_gradients, assert_near, every_path, give, mesh_of, weights, world_size
from testing.checkpoints import rank
from testing.device import simulated_device


@contextlib.contextmanager
def hosts_keep_silent():
    refusal = mock.Mock(side_effect=AssertionError("The hosts exchanged something."))
    methods = dict.fromkeys(("any_rank", "gather_integers", "gather_objects"), refusal)
    with (
        mock.patch.multiple(exchanges.GroupExchange, **methods),
        mock.patch.object(Usage, "post", refusal),
    ):
        yield


def static(model, **options):
    buffers = GradBuffers(model, bucket_bytes=256, static_graph=True, **options)
    return buffers, ComposedOptimizer(model, torch.optim.SGD, lr=1.0, weight_decay=0.5)


def keeps_the_promise():
    mean = (world_size() + 1) / 2
    for name, path in every_path().items():
        model, expected = weights(70, 70, 70), 1.0
        buffers, optimizer = static(model, **path)
        for microbatches in (2, 2, 1, 3):
            with hosts_keep_silent():
                give(model, [9.0, None, 9.0])
                optimizer.zero_grad()
                for index in range(microbatches):
                    with buffers.no_sync() if index < microbatches - 1 else contextlib.nullcontext():
                        give(model, [rank() + 1.0, None, rank() + 1.0])
                clip_grad_norm_(model, 1e9)
                optimizer.step()
                optimizer.zero_grad()
                assert clip_grad_norm_(model, 1e9) == 0
            expected = expected / 2 - microbatches * mean
            for parameter, value in zip(model, (expected, 1.0, expected), strict=True):
                assert_near(parameter, value, note=name)
        buffers.close()


def test_steps_follow_one_process_with_no_exchange_between_hosts(ranks):
    keeps_the_promise()
    ranks(4, keeps_the_promise)


def late_and_tied():
    mesh, model = mesh_of(pp=2, dp=2), weights(70, 70)
    set_layout(model[0], mesh, tied="pp")
    buffers = GradBuffers(model, mesh, shard="dp", bucket_bytes=256, static_graph=True)
    for step in range(3):
        with hosts_keep_silent() if step else contextlib.nullcontext():
            x = torch.zeros((), requires_grad=True)
            for _ in range(2):  # each segment gives the same parameters a gradient of its own
                x = checkpoint(
                    lambda x: x + (model[1].sum() + model[0].sum()) * rank(), x, use_reentrant=True
                )
            x.backward()
            assert_gradients(buffers, model, [6.0, 1.0 if rank() < 2 else 5.0])
            buffers.zero()


def test_late_gradients_and_tied_sums_need_no_exchange_either(ranks):
    ranks(4, late_and_tied)


def used_differently(gradients):
    return lambda model, *_: give(model, gradients if rank() else [1.0, None, 1.0])


def discarded_by_one(model, optimizer):
    if rank():
        give(model, [1.0, None, 1.0])
    optimizer.zero_grad()
    give(model, [1.0, None, 1.0])


def assigned_by_one(model, _):
    give(model, [1.0, None, 1.0])
    clip_grad_norm_(model, 1.0)
    if rank():
        model[0].grad = torch.ones(70)


BREACHES = [
    (used_differently([1.0, None, None]), "2 got no gradient"),
    (used_differently([1.0, 1.0, 1.0]), "1 got a gradient"),
    (used_differently([None, None, None]), "the ranks differed"),
    (discarded_by_one, "the ranks differed"),
    (assigned_by_one, "the ranks differed"),
]


@mock.patch.object(reduction, "CLOSING_PATIENCE_SECONDS", 0.05)
def breaks_the_promise():
    for path in every_path().values():
        for breach, message in BREACHES:
            buffers, optimizer = static(model := weights(70, 70, 70), **path)
            give(model, [1.0, None, 1.0])
            optimizer.step()
            with pytest.raises(StateError, match=message if rank() else "the ranks differed"):  # noqa: PT012
                breach(model, optimizer)
                optimizer.step()
            optimizer.zero_grad()
            for call in (lambda: give(model, [1.0, None, 1.0]), optimizer.step):
                with pytest.raises(StateError, match="without static_graph"):
                    call()
            assert [set(p.tolist()) for p in model] == [{-0.5}, {1.0}, {-0.5}]
            buffers.close()


@pytest.mark.slow
def test_a_broken_promise_raises_on_all_ranks_and_changes_no_weight(ranks):
    ranks(2, breaks_the_promise, timeout=60)
    ranks.discard(2)  # one rank has been left sending to no one


def breaks_it_on_a_device():
    with simulated_device() as device:
        buffers = GradBuffers(model := weights(70, 70), static_graph=True)
        give(model, [1.0, 1.0])
        buffers.finish()
        buffers.zero()
        with device.never_waiting():
            give(model, [1.0, None if rank() else 1.0])
            with pytest.raises(RuntimeError, match="static_graph") as raised:
                buffers.finish()
        buffers.close()
    return isinstance(raised.value, StateError)


def test_on_a_device_the_others_are_stopped_by_an_assertion_and_no_host_waits(ranks):
    assert ranks(2, breaks_it_on_a_device) == [False, True]


def differs_from_the_start():
    with pytest.raises(ArgumentError, match="static_graph"):
        GradBuffers(weights(3), static_graph=bool(rank()))
    with simulated_device():
        buffers = GradBuffers(model := weights(3, 3), static_graph=True)
        give(model, [1.0, 1.0 if dist.get_rank() else None])
        with pytest.raises(StateError, match="the ranks differed"):
            buffers.finish()


def test_ranks_that_differ_in_the_first_step_all_raise(ranks):
    ranks(2, differs_from_the_start)


def clips_by_factors_of_its_own():
    found = []
    for static_graph in (False, True):
        buffers = GradBuffers(model := weights(128, 128), shard="dp", static_graph=static_graph)
        give(model, [1.0, 1.0])
        model[0].grad.fill_(rank() + 1.0)
        torch.nn.utils.clip_grad_norm_(model, 1.0)
        found.append(model[1].grad.clone())
        buffers.close()
    assert_near(*found)


def test_a_factor_that_differs_between_the_ranks_is_not_put_on_their_shards(ranks):
    ranks(2, clips_by_factors_of_its_own)


def test_discard_comes_after_finish():
    buffers, optimizer = static(model := weights(3, 3))
    give(model, [1.0, 1.0])
    with pytest.raises(StateError, match=r"finish\(\) first"):
        buffers.discard(model[0])
    buffers.finish()
    buffers.discard(model[0])
    optimizer.step()
    assert [p[0] for p in model] == [1.0, -0.5]
