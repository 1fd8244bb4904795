"""A user's stage that writes to gradients, or keeps state of its own."""

import pytest
import torch

from gradkit.core import GradkitError
from gradkit.step import ClipNorm, SkipNonFinite, load_checkpoint, save_checkpoint
from testing.buffers import give
from testing.checkpoints import assert_identical
from testing.steps import BUFFERS, composed_weights, sgd_step


def test_a_write_after_a_norm_is_seen():
    def stage(grads):
        tensors = list(grads.tensors())
        grads.norm()
        tensors[0][1].mul_(10)

    assert sgd_step([stage, ClipNorm(1)], [0.3, 0.4])[0] == pytest.approx([0.6, 0.8])


def writes_behind_the_step():
    for options in BUFFERS:
        when = [True]

        def amplify(_):
            grad = getattr(model[0], "main_grad", model[0].grad)  # noqa: B023
            if grad is not None and when[0]:  # noqa: B023  (under ZeRO, on one rank)
                grad.mul_(100)

        model, _, optimizer = composed_weights(options, 1, stages=[SkipNonFinite(), amplify, ClipNorm(1)])
        for step, when[0] in enumerate([True, False, True]):
            give(model, [1.0])
            optimizer.step()
            assert abs(model[0].item() + step) < 1e-5
            assert optimizer.report["grad_norm"] == (100 if when[0] else 1)

    when = [False]
    model, _, optimizer = composed_weights({}, 1, stages=[SkipNonFinite(), amplify, ClipNorm(1)])
    give(model, [1.0])
    optimizer.step()
    when[0] = True
    give(model, [1.0])
    with pytest.raises(GradkitError, match=r"grads\.tensors"):
        optimizer.step()


def test_a_norm_follows_a_stage_that_writes_to_main_grad(ranks):
    ranks(2, writes_behind_the_step)


def test_a_stage_that_assigns_to_grad_is_refused():
    model, _, optimizer = composed_weights(
        None, 1, stages=[lambda _: setattr(model[0], "grad", model[0].grad * 2)]
    )
    give(model, [1.0])
    with pytest.raises(GradkitError, match="in place"):
        optimizer.step()
    assert model[0] == 1


class Average:
    def __init__(self):
        self.values = []

    def __call__(self, grads):
        self.values = [grad.clone() for _, grad in grads.tensors()]

    def state_dict(self):
        return {"values": self.values}

    def load_state_dict(self, state):
        self.values = state["values"]


def keeps_its_shards_itself(folder):
    model, _, optimizer = composed_weights({"shard": "dp"}, 256, stages=[Average()])
    give(model, [torch.arange(256.0)])
    optimizer.step()
    with pytest.raises(GradkitError, match="element_state"):
        optimizer.consolidate_state_dict(to=0)
    save_checkpoint(folder, model, optimizer)
    model, _, other = composed_weights({"shard": "dp"}, 256, stages=[Average()])
    load_checkpoint(folder, model, other)
    assert_identical(other.stages[0].values, optimizer.stages[0].values)


def test_stage_state_that_differs_between_ranks_is_never_taken_for_a_copy(ranks, tmp_path):
    ranks(2, keeps_its_shards_itself, tmp_path)
    model, _, optimizer = composed_weights({}, 256, stages=[Average()])
    with pytest.raises(GradkitError, match="element_state"):
        load_checkpoint(tmp_path, model, optimizer)
