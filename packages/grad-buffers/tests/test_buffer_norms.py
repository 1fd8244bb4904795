"""Norms and clipping reach gradients in buffers, on every path."""

import math
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.fx.experimental.proxy_tensor import make_fx

from gradkit import clip, kernels
from gradkit.core import GradkitError
from gradkit.core.tensors.gradients import store_of
from gradkit.grad_buffers import GradBuffers
from gradkit.norms import grad_norm, grad_norms, total_norm
from testing.buffers import assert_gradients, assert_near, every_path, give, mesh_of, weights


def history(kind, **options):
    def run(model):
        rule = kind(**options)
        rule.threshold(torch.tensor(1.0))
        return rule.clip_(model)

    return run


RULES = (
    lambda model: grad_norm(model, math.inf),
    lambda model: grad_norms({"a": model[:1], "b": model[1:]})["b"],
    lambda model: clip.clip_grad_norm_(model, 1.0),
    lambda model: clip.clip_grad_norms_({"a": model[:1], "b": model[1:]}, 1.0)["a"],
    lambda model: clip.clip_grads_with_norm_(model, 1.0, 4.0),
    lambda model: clip.clip_grad_value_(model, 0.5),
    lambda model: clip.clip_grad_unitwise_(model, 0.5),
    history(clip.AutoClip),
    history(clip.ZClip, max_norm=2.0),
)


def every_rule():
    shapes, generator = [(7, 50), 130, (3, 4, 20)], torch.Generator().manual_seed(0)
    gradients = [torch.randn(shape, generator=generator) for shape in shapes]
    paths = every_path()
    for path in (*paths.values(), paths["zero-1"] | {"split": "tensors"}):
        model = list(weights(*shapes))
        buffers = GradBuffers(model, **path)
        for index, rule in enumerate(RULES):
            reference = list(weights(*shapes, dtype=torch.float64))
            give(reference, [2.5 * gradient.double() for gradient in gradients])
            give(model, [(dist.get_rank() + 1) * gradient for gradient in gradients])
            norm, expected = rule(model), rule(reference)
            if expected is not None:
                assert_near(norm, expected, note=(index, path))
            assert_gradients(buffers, model, [p.grad for p in reference], note=(index, path))
            buffers.zero()


def test_every_rule_on_every_path(ranks):
    ranks(4, every_rule)


def kept_squares():
    for path in every_path().values():
        model = weights(400)
        buffers = GradBuffers(model, split="tensors", **path)
        for write in (
            lambda buffers, p: buffers.local_grad(p).mul_(2),
            lambda buffers, p: buffers.local_grad(p).data.mul_(2),
            lambda _, p: getattr(p, "main_grad", torch.ones(0)).data.mul_(2),
        ):
            give(model, [1])
            with mock.patch.object(kernels, "power_sums", wraps=kernels.power_sums) as reads:
                assert_near(grad_norm(model), 20)
            assert not reads.called
            write(buffers, model[0])
            assert_near(grad_norm(model), 40)
            buffers.zero()


def test_the_kept_sum_of_squares_is_used_until_someone_can_write(ranks):
    ranks(2, kept_squares)


def norms_of_weights_and_gradients():
    for path in every_path().values():
        GradBuffers(model := weights(400), **path)
        model[0].data.fill_(5)
        give(model, [1])
        assert (grad_norm(model), total_norm(model)) == (20, 100)


def test_a_norm_of_the_weights_never_takes_the_gradients_sum_of_squares(ranks):
    ranks(2, norms_of_weights_and_gradients)


def test_a_bucket_is_read_whole_only_where_its_padding_and_unused_members_cannot_show():
    buffers = GradBuffers(model := weights(3, 5))
    give(model, [2, 3])
    assert [grad_norm(model, p) for p in (0, 1, math.inf, -math.inf)] == [8, 21, 3, 2]
    buffers.zero()
    give(model, [2, None])
    buffers.local_grad(model[1]).fill_(9)
    assert grad_norm(model, 1) == 6


def reduced_along_the_pipeline():
    mesh = mesh_of(pp=2, dp=2)
    for path in ({"replicate": ("pp", "dp")}, {"replicate": "pp", "shard": "dp"}, {"shard": ("pp", "dp")}):
        GradBuffers(model := weights(400), mesh, **path)
        give(model, [1.0])
        assert grad_norm(model) == 20, path


def test_copies_on_several_pipeline_stages_count_once(ranks):
    ranks(4, reduced_along_the_pipeline)


def test_a_gradient_that_is_listed_twice_counts_once():
    GradBuffers(model := weights(1, 1, 100), bucket_bytes=512)
    give(model, [3, 4, 0])
    store = store_of(model[0])
    store.finish()
    for chosen, expected in (([0, 0], 9), ([0, 0, 1], 25), ([0, 1, 2, 0], 25)):
        values = store.by_bucket([store.gradient(model[index]) for index in chosen], 1.0)
        assert sum(each.local.square().sum() for each in values) == expected


def test_a_trace_that_would_leave_the_kernels_out_is_refused():
    with pytest.raises(GradkitError, match="make_fx"):
        make_fx(lambda values: total_norm([values]))(torch.ones(3))
