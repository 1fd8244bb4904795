"""What would be lost, or would part the replicas, is refused."""

import pytest
import torch
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx

from gradkit.core import GradkitError
from gradkit.grad_buffers import GradBuffers
from gradkit.norms import total_norm


class AddsToMainGrad(torch.autograd.Function):
    @staticmethod
    def forward(context, weight):
        context.weight = weight
        return weight.sum()

    @staticmethod
    def backward(context, gradient):
        context.weight.main_grad.add_(gradient)


def refuses_stray_writes():
    used, unused = weights = nn.ParameterList([torch.zeros(2), torch.zeros(2)])
    buffers = GradBuffers(weights)
    (AddsToMainGrad.apply(used) + unused.sum()).backward()
    with pytest.raises(GradkitError, match="was written while it stood for no gradient"):
        buffers.finish()
    used.sum().backward()
    buffers.finish()
    for weight in weights:
        weight.main_grad.mul_(3)
    used.sum().backward()
    assert buffers.full_grad(used).tolist() == [4, 4]


def test_a_layer_that_adds_to_main_grad_is_refused(ranks):
    refuses_stray_writes()
    ranks(2, refuses_stray_writes)


def test_a_trace_that_would_leave_the_kernels_out_is_refused():
    with pytest.raises(GradkitError, match="make_fx"):
        make_fx(lambda values: total_norm([values]))(torch.ones(3))
