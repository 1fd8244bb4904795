"""The manual's rules beside the libraries that publish them."""

import pytest
import torch

from examples.own_rules import AdEMAMix, Lion


def distance(ours, theirs, steps=30):
    """The largest difference of the weights, as a share of the largest move."""
    torch.manual_seed(0)
    start = torch.randn(1000, dtype=torch.float64)
    weights = [start.float(), start.float().double()]
    optimizers = [make([weight]) for make, weight in zip((ours, theirs), weights, strict=True)]
    for _ in range(steps):
        grad = torch.randn(1000)
        for weight, optimizer in zip(weights, optimizers, strict=True):
            weight.grad = grad.to(weight.dtype)
            optimizer.step()
    return (weights[0] - weights[1]).abs().max() / (weights[1] - start).abs().max()


def test_lion_is_lion_pytorchs_and_takes_its_state():
    theirs, options = pytest.importorskip("lion_pytorch").Lion, {"lr": 0.01, "weight_decay": 0.1}
    assert distance(lambda p: Lion(p, **options), lambda p: theirs(p, **options)) < 1e-5
    assert distance(lambda p: Lion(p, betas=(0.9, 0.98), **options), lambda p: theirs(p, **options)) > 0.01

    weights = [torch.ones(5) for _ in range(2)]
    ours, published = Lion(weights[:1]), theirs(weights[1:], lr=0.25)
    weights[1].grad = torch.arange(5.0) - 2
    published.step()
    weights[0].copy_(weights[1])
    ours.load_state_dict(published.state_dict())
    for weight, optimizer in zip(weights, (ours, published), strict=True):
        weight.grad = torch.full((5,), 0.1)
        optimizer.step()
    assert torch.equal(*weights)


@pytest.mark.parametrize("warmup", [None, 10])
def test_ademamix_is_bitsandbytes(warmup):
    reference = pytest.importorskip("bitsandbytes.optim.ademamix")._ReferenceAdEMAMix
    options = {"lr": 0.01, "weight_decay": 0.1}

    def theirs(params):
        return reference(params, t_alpha=warmup, t_beta3=warmup, **options)

    assert distance(lambda p: AdEMAMix(p, warmup=warmup, **options), theirs) < 1e-5
    assert distance(lambda p: AdEMAMix(p, warmup=11, **options), theirs) > 1e-4
