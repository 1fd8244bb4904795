"""A plan is made once, is never stale, and leaves a warm step no work for each tensor."""

import copy
import functools
import gc
import sys
import weakref
from collections import defaultdict

import pytest
import torch
from torch import nn, optim

from gradkit.core import GradkitError
from gradkit.grad_buffers import GradBuffers
from gradkit.step import ClipNorm, ComposedOptimizer, FusedAdamW, SkipNonFinite
from testing.buffers import give, weights

OPTIONS = {"lr": 0.1, "eps": 0.3}


def buffered(parameters, **options):
    GradBuffers(parameters)
    return ComposedOptimizer(parameters, **options)


OURS = {
    "alone": FusedAdamW,
    "composed": ComposedOptimizer,
    "buffered": buffered,
    "wrapped": functools.partial(ComposedOptimizer, optimizer_class=optim.AdamW),
}


def each_entry(change):
    def run(parameters, optimizer):
        state = optimizer.state[parameters[1]]
        for name in ("exp_avg", "exp_avg_sq"):
            state[name] = change(state[name])

    return run


def set_data(tensor, data):
    tensor.data = data
    return tensor


def reallocated(tensor):
    """As frameworks offload a tensor: the same object, whose memory is freed and comes back elsewhere."""
    kept, storage = tensor.detach().clone(), tensor.untyped_storage()
    storage.resize_(0)
    squatter = torch.ones_like(kept)
    storage.resize_(kept.nbytes)
    tensor.detach().copy_(kept * squatter * 2)
    return tensor


def replace_all_state(_, optimizer):
    halved = {p: {name: value / 2 for name, value in state.items()} for p, state in optimizer.state.items()}
    optimizer.state = defaultdict(dict, halved)


def swap_members(parameters, optimizer):
    optimizer.param_groups[0]["params"][:2] = parameters[1::-1]


def replace_groups(_, optimizer):
    optimizer.param_groups = [{**group, "lr": 0.3} for group in optimizer.param_groups]


def new_shape(parameters, optimizer):
    set_data(parameters[0], parameters[0].data[:2])  # at the same address
    del optimizer.state[parameters[0]]


def new_dtype(parameters, optimizer):
    set_data(parameters[0], parameters[0].data.double())
    del optimizer.state[parameters[0]]


CHANGES = {
    "data": lambda parameters, _: set_data(parameters[1], parameters[1].data + 1),
    "weight's memory": lambda parameters, _: reallocated(parameters[1]),
    "entry": each_entry(lambda value: value * 2),
    "entry's data": each_entry(lambda value: set_data(value, value * 2)),
    "entry's strides": each_entry(lambda value: set_data(value, value.t())),
    "entry's memory": each_entry(reallocated),
    "step": lambda parameters, optimizer: optimizer.state[parameters[1]].update(step=torch.tensor(9.0)),
    "no entry": lambda parameters, optimizer: optimizer.state[parameters[1]].clear(),
    "all state": replace_all_state,
    "no state": lambda _, optimizer: optimizer.state.clear(),
    "loaded state": lambda _, optimizer: optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict())),
    "options": lambda _, optimizer: optimizer.param_groups[0].update(betas=(0.5, 0.6), maximize=True),
    "tensor lr": lambda _, optimizer: optimizer.param_groups[0].update(lr=torch.tensor(0.25)),
    "groups": replace_groups,
    "order": swap_members,
    "fewer members": lambda _, optimizer: optimizer.param_groups[0]["params"].pop(),
}
# Buffers refuse these.
WITHOUT_BUFFERS = {
    "strides": lambda parameters, _: set_data(parameters[1], parameters[1].data.t()),
    "shape": new_shape,
    "dtype": new_dtype,
}


def trained(build, change):
    torch.manual_seed(0)
    parameters = [nn.Parameter(torch.randn(shape)) for shape in [(5, 3), (4, 4), (7,)]]
    optimizer = build(parameters, **OPTIONS)
    for step in range(6):
        if step == 3:
            change(parameters, optimizer)
        give(parameters, [torch.randn(parameter.shape) for parameter in parameters])
        optimizer.step()
        optimizer.zero_grad()
    return parameters


@pytest.mark.parametrize("kind", OURS)
def test_whatever_is_replaced_between_steps_gives_torchs_result(kind):
    for name, change in (CHANGES if kind == "buffered" else CHANGES | WITHOUT_BUFFERS).items():
        found, expected = trained(OURS[kind], change), trained(optim.AdamW, change)
        torch.testing.assert_close(found, expected, msg=lambda text, name=name: f"{name}: {text}")


def warm(kind):
    model = weights(64, 64)
    optimizer = OURS[kind](list(model))
    for _ in range(3):
        give(model, [1, 1])
        optimizer.step()
    return model, optimizer


@pytest.mark.parametrize("kind", ["alone", "composed", "buffered"])
def test_a_plan_keeps_no_replaced_memory_alive(kind):
    model, optimizer = warm(kind)
    state = optimizer.state[model[0]]
    storages = [weakref.ref(tensor.untyped_storage()) for tensor in (model[0], *state.values())]
    model[0].data = model[0].data.clone()
    state.update({name: value.clone() for name, value in state.items()})
    gc.collect()
    assert [storage() for storage in storages] == [None] * 4


@pytest.mark.parametrize("kind", ["alone", "composed", "buffered"])
@pytest.mark.parametrize("name", ["exp_avg", "step"])
def test_freed_state_is_refused_and_never_written(kind, name):
    model, optimizer = warm(kind)
    before = model[0].tolist()
    optimizer.state[model[1]][name].untyped_storage().resize_(0)
    give(model, [1, 1])
    with pytest.raises(GradkitError, match="no memory"):
        optimizer.step()
    assert model[0].tolist() == before


def calls_in(function):
    """Calls of Python functions: a measure of work that does not depend on the machine's load."""
    count = 0

    def tally(frame, event, _):
        nonlocal count
        count += event == "call" and "gradkit" in frame.f_code.co_filename

    sys.setprofile(tally)
    try:
        function()
    finally:
        sys.setprofile(None)
    return count


@pytest.mark.parametrize("kind", ["alone", "buffered"])
def test_a_warm_step_calls_no_function_for_each_tensor(kind):
    def count(tensors):
        model = weights(*[8] * tensors)
        stages = {"stages": [SkipNonFinite(), ClipNorm(1.0)]} if kind == "buffered" else {}
        optimizer = OURS[kind](list(model), **stages)
        for _ in range(3):
            optimizer.zero_grad()
            give(model, [1] * tensors)
            calls = calls_in(optimizer.step)
        return calls

    assert count(200) == count(2)


def test_building_is_linear_in_the_groups():
    def build(count):
        GradBuffers(model := weights(*[1] * count))
        groups = [{"params": [parameter]} for parameter in model]

        def half_at_once():
            optimizer = ComposedOptimizer(groups[: count // 2])
            for group in groups[count // 2 :]:
                optimizer.add_param_group(group)
            optimizer.step()

        return calls_in(half_at_once)

    build(2)
    assert build(160) <= 8 * build(20)


@pytest.mark.parametrize("kind", OURS)
def test_autograd_notices_a_warm_step_between_forward_and_backward(kind):
    model, optimizer = warm(kind)
    give(model, [1, 1])
    loss = model[1].square().sum()
    optimizer.step()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_a_weight_that_changes_shape_under_its_buffers_is_named():
    GradBuffers(model := weights(4, 4, 4))
    give(model, [1, 1, 1])
    model[1].data = torch.ones(2)
    with pytest.raises(GradkitError, match=r"^1 was .* \(4,\)"):
        give(model, [1, 1, 1])


def test_rebinding_a_lent_gradient_does_not_reach_the_buffers():
    model, optimizer = warm("buffered")
    model[0].main_grad.data = torch.full((64,), 100.0)
    give(model, [1, 1])
    optimizer.step()
    assert torch.equal(*model)
