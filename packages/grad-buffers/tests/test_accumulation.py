"""Several backward passes add up, whichever of them sync and whichever parameters each rank uses."""

import torch

from gradkit.grad_buffers import GradBuffers
from testing.buffers import assert_gradients, every_path, give, weights
from testing.layouts import by_rank


def many_bf16_microbatches():
    for path in every_path().values():
        model = weights(2, dtype=torch.bfloat16)
        buffers = GradBuffers(model, **path)
        with buffers.no_sync():
            for _ in range(300 if path.get("zero_stage") == 2 else 1000):
                give(model, [1])
        assert_gradients(buffers, model, [300 if path.get("zero_stage") == 2 else 1000], 0)


def test_many_bf16_microbatches_add_up_exactly(ranks):
    ranks(2, many_bf16_microbatches, timeout=60)


def two_passes_that_both_sync():
    for path in every_path().values():
        model = weights(200)
        buffers = GradBuffers(model, average=False, **path)
        give(model, [by_rank(1, 2)])
        give(model, [by_rank(10, 20)])
        assert_gradients(buffers, model, [33], 0)


def test_two_passes_that_both_sync_count_once_each(ranks):
    ranks(2, two_passes_that_both_sync, timeout=60)


def used_only_under_no_sync():
    for path in every_path().values():
        model = weights(2, 2)
        buffers = GradBuffers(model, **path)
        with buffers.no_sync():
            give(model, [by_rank(1, 3), None])
        give(model, [None, 5])
        assert_gradients(buffers, model, [2, 5], 0)


def test_a_parameter_that_is_used_only_under_no_sync_is_reduced(ranks):
    ranks(2, used_only_under_no_sync, timeout=60)


def no_sync_after_a_pass_that_synced():
    for path in every_path().values():
        model = weights(200, 200)
        buffers = GradBuffers(model, bucket_bytes=1, **path)
        give(model, [1, 1])
        with buffers.no_sync():
            give(model, [by_rank(4, None), None])
        assert_gradients(buffers, model, [3, 1], 0)


def test_no_sync_may_follow_a_pass_that_synced(ranks):
    ranks(2, no_sync_after_a_pass_that_synced, timeout=60)


def used_under_no_sync_after_only_another_rank_sent_it():
    for path in every_path().values():
        model = weights(2, 2)
        buffers = GradBuffers(model, **path)
        give(model, [by_rank(4, None), 1])
        with buffers.no_sync():
            give(model, [by_rank(None, 2), 1])
        assert_gradients(buffers, model, [3, 2], 0)


def test_a_local_gradient_adds_to_one_that_only_another_rank_sent(ranks):
    ranks(2, used_under_no_sync_after_only_another_rank_sent_it, timeout=60)


def used_on_one_rank():
    for path in every_path().values():
        model = weights(2, 2, 2)
        buffers = GradBuffers(model, **path)
        give(model, [by_rank(4, None), 1, 7])
        assert_gradients(buffers, model, [2, 1, 7], 0)
        buffers.zero()
        give(model, [by_rank(4, None), None, None])
        assert_gradients(buffers, model, [2, 0, 0], 0)


def test_a_parameter_may_be_used_on_one_rank(ranks):
    ranks(2, used_on_one_rank, timeout=60)


def nothing_to_reduce():
    for path in every_path().values():
        for model in (weights(0), weights(3).requires_grad_(False)):
            buffers = GradBuffers(model, **path)
            give(model, [1])
            buffers.finish()
            assert (model[0].grad is not None) == model[0].requires_grad
            assert not model[0].requires_grad or buffers.full_grad(model[0]).shape == (0,)
            buffers.close()


def test_empty_and_frozen_models_have_nothing_to_reduce(ranks):
    ranks(2, nothing_to_reduce, timeout=60)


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
