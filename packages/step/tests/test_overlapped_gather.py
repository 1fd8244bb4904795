"""With `overlap_gather`, no forward reads a weight before it has arrived."""

import math
from unittest import mock

import torch
import torch.distributed as dist
from torch import nn

from gradkit.grad_buffers import GradBuffers
from gradkit.grad_buffers.weights.sharded import FlatWeights
from gradkit.step import ComposedOptimizer


class FusedInOneMode(nn.Module):
    """Reads its child's weights itself in one mode, as a block with a fused path does."""

    def __init__(self, fused_in_training):
        super().__init__()
        self.linear, self.fused_in_training = nn.Linear(8, 8), fused_in_training

    def forward(self, inputs):
        if self.training == self.fused_in_training:
            return nn.functional.linear(inputs, self.linear.weight, self.linear.bias)
        return self.linear(inputs)


def forwards_while_the_gather_is_late():
    gather = FlatWeights.gather

    def gather_only_when_awaited(weights):
        gather(weights)
        weights.wait()
        arrived = weights._flat.clone()
        weights._flat.fill_(math.nan)
        weights._gather = mock.Mock(wait=lambda: weights._flat.copy_(arrived))

    def outputs(overlap_gather):
        torch.manual_seed(0)
        attention = nn.TransformerEncoderLayer(8, 2, 16, dropout=0.0, batch_first=True)
        model = nn.Sequential(attention, FusedInOneMode(True), FusedInOneMode(False))
        GradBuffers(model, shard="dp", bucket_bytes=1, overlap_gather=overlap_gather)
        optimizer, data = ComposedOptimizer(model, lr=0.1), torch.randn(2, 2, 5, 8)[dist.get_rank()]
        for training in (True, True, False, True, True, False):
            with torch.set_grad_enabled(training):
                output = model.train(training)(data)
            if training:
                output[..., 0].sum().backward()
                optimizer.step()
            yield output.detach()

    expected = list(outputs(overlap_gather=False))
    with mock.patch.object(FlatWeights, "gather", gather_only_when_awaited):
        torch.testing.assert_close(list(outputs(overlap_gather=True)), expected)


def test_a_module_waits_for_the_weights_of_children_that_it_does_not_call(ranks):
    ranks(2, forwards_while_the_gather_is_late)
