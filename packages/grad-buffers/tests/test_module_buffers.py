"""Module buffers, such as running statistics, follow DDP's rule."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from gradkit.core import GradkitError
from gradkit.grad_buffers import GradBuffers
from testing.buffers import every_path, give, weights
from testing.layouts import by_rank


def running_statistics():
    def build():
        model = nn.Sequential(nn.BatchNorm1d(1, momentum=0.5), nn.BatchNorm1d(1))
        with torch.inference_mode():
            model.register_buffer("table", torch.ones(2) * dist.get_rank())
        return model

    def means(model, end_step):
        seen = []
        for mean in (by_rank(0.0, 10.0), by_rank(5.0, 7.0)):
            model(torch.tensor([[mean - 1], [mean + 1]])).sum().backward()
            end_step()
            seen.append(
                next(b for name, b in model.named_buffers() if name.endswith("0.running_mean")).item()
            )
        with torch.no_grad():
            return seen, model.eval()(torch.ones(1, 1)).item()

    for choice in (None, True, False):
        plain = build()
        plain.table = plain.table.clone()
        expected = means(
            DistributedDataParallel(plain, broadcast_buffers=choice is not False), plain.zero_grad
        )
        for path in every_path().values():
            buffers = GradBuffers(model := build(), broadcast_buffers=choice, **path)
            assert means(model, lambda: (buffers.finish(), buffers.zero())) == expected  # noqa: B023
            assert model.table.equal(plain.table)
    for path in every_path().values():
        with pytest.raises(GradkitError, match="broadcast_buffers is True"):
            GradBuffers(nn.Linear(1, 1), broadcast_buffers=by_rank(True, False), **path)
        with pytest.raises(GradkitError, match="Pass the module itself"):
            GradBuffers(nn.Linear(1, 1).parameters(), broadcast_buffers=True, **path)


def test_running_statistics_are_as_under_ddp(ranks):
    ranks(2, running_statistics)


def one_rank_grows_a_cache():
    for static_graph in (False, True):
        model = weights(3)
        model.register_buffer("cache", torch.zeros(2))
        buffers = GradBuffers(model, broadcast_buffers=True, static_graph=static_graph)
        model.cache = torch.ones(2 + dist.get_rank())
        give(model, [1.0])
        with pytest.raises(GradkitError, match="module buffers" if static_graph else r"cache is .*\(3,\)"):
            buffers.finish()
        assert model.cache.eq(1).all()


def test_module_buffers_of_different_shapes_are_not_broadcast(ranks):
    ranks(2, one_rank_grows_a_cache)
