"""The buffers last as long as the model or until `close()`, and do not follow it into copies."""

import copy
import gc
import pickle
import weakref

import pytest
import torch

from gradkit.core import GradkitError
from gradkit.grad_buffers import GradBuffers
from gradkit.grad_buffers.reduce import reduction
from gradkit.norms import grad_norm
from testing.buffers import assert_gradients, assert_near, every_path, give, weights
from testing.layouts import by_rank


def test_buffers_live_as_long_as_the_model():
    model = weights(4)
    GradBuffers(model)
    gc.collect()
    give(model, [3])
    assert_near(model[0].grad, 3)
    assert_near(grad_norm(model), 6)
    memory = weakref.ref(model[0].main_grad.untyped_storage())
    del model
    gc.collect()
    assert memory() is None


def test_close_releases_hooks_and_memory():
    model = weights(4)
    buffers = GradBuffers(model)
    give(model, [3])
    memory = weakref.ref(model[0].main_grad.untyped_storage())
    buffers.close()
    gc.collect()
    assert memory() is None
    assert not vars(model[0])
    give(model, [1])
    assert_near(model[0].grad, 1)
    with pytest.raises(GradkitError, match="closed"):
        buffers.finish()


def closing_needs_no_other_rank():
    for path in every_path().values():
        model = weights(200)
        buffers = GradBuffers(model, **path)
        give(model, by_rank([100], [None]))
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(reduction, "CLOSING_PATIENCE_SECONDS", 0.05)
            buffers.close()
        buffers = GradBuffers(model, **path)
        give(model, [by_rank(1, 3)])
        assert_gradients(buffers, model, [2], 0)


def test_closing_needs_no_other_rank(ranks):
    ranks(2, closing_needs_no_other_rank, timeout=60)
    ranks.discard(2)  # one rank has been left sending to no one


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda each: pickle.loads(pickle.dumps(each))])
def test_a_copy_of_a_parameter_has_its_own_gradient(duplicate):
    for parameter in (weights(4)[0], torch.ones(4, requires_grad=True)):
        GradBuffers([parameter])
        give([parameter], [3])
        other = duplicate(parameter)
        other.grad = None  # torch copies that of a plain tensor
        give([other], [1])
        assert (grad_norm(other), grad_norm(parameter)) == (2, 6)
