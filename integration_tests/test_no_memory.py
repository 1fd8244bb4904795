"""Tensors with no memory behind them are refused. Each test has a process of its own, in case it crashes."""

import copy

import pytest
import torch
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.testing._internal.two_tensor import TwoTensor

from gradkit import clip, kernels, norms
from gradkit.core import GradkitError, Transport
from gradkit.grad_buffers import GradBuffers
from gradkit.step import ClipNorm, ComposedOptimizer, FusedAdamW


def freed(like):
    view = like.new_zeros(like.numel() + 8)[8:].view(like.shape)
    view.untyped_storage().resize_(0)
    return view


# Each calls `use` with something that stands for `like`.
STAND_INS = {
    "fake": lambda use, like: use(FakeTensorMode(allow_non_fake_inputs=True).from_tensor(like)),
    "freed": lambda use, like: use(freed(like)),
    "zero tensor": lambda use, like: use(torch._efficientzerotensor(like.shape, dtype=like.dtype)),
    "wrapper subclass": lambda use, like: use(TwoTensor(like.clone(), like.clone())),
    "vmap": lambda use, like: torch.func.vmap(use)(like[None].clone()),
    "functionalize": lambda use, like: torch.func.functionalize(use)(like.clone()),
    "grad": lambda use, like: torch.func.grad(use)(like.clone()),
}


def adamw(weight, grad, mean, variance, step, factor, lr, skip):
    tensors = kernels.AdamWTensors([weight], [grad], [mean], [variance], [step])
    kernels.adamw_(tensors, kernels.AdamWSettings(lr), factor=factor, skip=skip)


def kernel_calls():
    def vectors(count):
        return [torch.ones(4) for _ in range(count)]

    def scalars(count):
        return [torch.tensor(2.0) for _ in range(count)]

    payload = torch.ones(kernels.int8_bytes(4), dtype=torch.uint8)
    return [
        (kernels.cast_scale_accumulate_, *vectors(2), *scalars(1)),
        (kernels.add_cast_, *vectors(3), *scalars(1)),
        (lambda a, b, factor: kernels.scale_([a, b], factor), *vectors(2), *scalars(1)),
        (lambda a, b: kernels.sum_of_squares([a, b]), *vectors(2)),
        (lambda a, b: kernels.power_sums([[a], [b]], 3), *vectors(2)),
        (lambda dst, own, rows: kernels.sum_rows_(dst, rows, own=own), *vectors(2), torch.ones(1, 4)),
        (lambda out, values, rest: kernels.pack_int8_(out, values, residual=rest), payload, *vectors(2)),
        (kernels.sum_int8_, *vectors(1), payload[None]),
        (adamw, *vectors(4), *scalars(3), torch.tensor(False)),
    ]


def kernels_refuse():
    for number, (call, *arguments) in enumerate(kernel_calls()):
        before = copy.deepcopy(arguments)
        for place, like in enumerate(arguments):
            for name, stand_in in STAND_INS.items():

                def use(tensor, call=call, arguments=arguments, place=place):
                    call(*arguments[:place], tensor, *arguments[place + 1 :])

                if name != "grad" or like.is_floating_point():
                    print(number, place, name, flush=True)  # all that a crash leaves
                    with pytest.raises(GradkitError):
                        stand_in(use, like)
        with pytest.raises(GradkitError, match="Leave the mode"), FakeTensorMode(allow_non_fake_inputs=True):
            call(*arguments)
        torch.testing.assert_close(arguments, before, rtol=0, atol=0)


def test_every_argument_of_every_kernel(ranks):
    ranks(1, kernels_refuse)


ON_GRADIENTS = {
    "grad_norm": norms.grad_norm,
    "grad_norms": norms.grad_norms,
    "by norm": lambda model: clip.clip_grad_norm_(model, 0.1),
    "by a known norm": lambda model: clip.clip_grads_with_norm_(model, 0.1, 5.0),
    "by group": lambda model: clip.clip_grad_norms_(model, 0.1),
    "by value": lambda model: clip.clip_grad_value_(model, 0.1),
    "unit-wise": clip.clip_grad_unitwise_,
    "ZClip": lambda model: clip.ZClip(max_norm=0.1).clip_(model),
    "FusedAdamW": lambda model: FusedAdamW(model.parameters()).step(),
    "composed": lambda model: ComposedOptimizer(model, stages=[ClipNorm(0.1)]).step(),
}


def with_gradients():
    model = nn.ModuleDict({"first": nn.Linear(2, 2), "last": nn.Linear(2, 2)})
    for parameter in model.parameters():
        nn.init.ones_(parameter).grad = torch.ones_like(parameter)
    return model


def gradients_are_refused():
    for name, call in ON_GRADIENTS.items():
        for kind in ("fake", "freed", "wrapper subclass"):
            model = with_gradients()
            model.last.bias.grad = STAND_INS[kind](lambda tensor: tensor, torch.ones(2))
            print(name, kind, flush=True)
            names_it = kind != "fake" and name not in ("FusedAdamW", "composed")
            with pytest.raises(GradkitError, match=r"last\.bias" if names_it else "fake|memory|plain"):
                call(model)
            assert model.first.weight.eq(1).all()
            assert name == "composed" or model.first.weight.grad.eq(1).all()


def test_a_gradient_without_memory(ranks):
    ranks(1, gradients_are_refused)


def real_model_in_fake_mode():
    model = with_gradients()
    optimizers = FusedAdamW(model.parameters()), ComposedOptimizer(model, torch.optim.SGD, momentum=0.5)
    calls = [*ON_GRADIENTS.values(), norms.total_norm, *(lambda _, o=o: o.step() for o in optimizers)]
    calls += [lambda model: norms.NormAccumulator().add("weight", model.first.weight)]
    transport, values = Transport(None, "cpu"), torch.ones(4)
    calls += [lambda _: transport.all_reduce(values), lambda _: transport.all_gather(values)]
    for call in calls:
        with pytest.raises(GradkitError, match="Leave the mode"), FakeTensorMode(allow_non_fake_inputs=True):
            call(model)
    assert not any(optimizer.state for optimizer in optimizers)
    assert all(p.eq(1).all() and p.grad.eq(1).all() for p in model.parameters())
    for kind in ("fake", "freed", "wrapper subclass", "vmap"):
        with pytest.raises(GradkitError):
            STAND_INS[kind](transport.all_reduce, values)


def test_a_real_model_under_fake_tensor_mode(ranks):
    ranks(2, real_model_in_fake_mode)


def buffers_in_fake_mode():
    for options in ({}, {"shard": "dp"}, {"shard": "dp", "zero_stage": 2, "wire": torch.int8}):
        model = nn.Linear(2, 2)
        buffers = GradBuffers(model, **options)
        optimizer, before = ComposedOptimizer(model), model.weight.detach().clone()
        with FakeTensorMode(allow_non_fake_inputs=True):
            with pytest.raises(GradkitError, match="Leave the mode"):
                model(torch.ones(2)).sum().backward()
            with pytest.raises(GradkitError, match=r"[fF]ake"):
                optimizer.step()
        assert torch.equal(model.weight, before)
        optimizer.zero_grad()
        model(torch.ones(2)).sum().backward()
        assert buffers.full_grad(model.weight).flatten().tolist() == pytest.approx([1] * 4, rel=0.02)
        buffers.close()


@pytest.mark.parametrize("count", [1, 2])
def test_real_buffers_under_fake_tensor_mode(ranks, count):
    ranks(count, buffers_in_fake_mode, timeout=30)


def all_fake():
    with FakeTensorMode():
        for call in ON_GRADIENTS.values():
            call(with_gradients())


def test_a_model_that_is_fake_throughout_works(ranks):
    ranks(1, all_fake)
