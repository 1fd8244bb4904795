"""Norms and clipping reach gradients in buffers, on every path."""

import math
from unittest import mock

import torch
import torch.distributed as dist

from gradkit import clip, kernels
from gradkit.grad_buffers import GradBuffers
from gradkit.norms import grad_norm, grad_norms
from testing.buffers import assert_gradients, assert_near, every_path, give, weights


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
