"""Set-up that fails on one rank, parameters on one memory, and module buffers."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from gradkit.core import GradkitError, set_layout
from gradkit.grad_buffers import GradBuffers
from gradkit.norms import grad_norm
from testing.buffers import assert_gradients, every_path, give, mesh_of, weights
from testing.layouts import by_rank


def failing_on_one_rank():
    def broken_split(_):
        raise KeyError("no such layer")

    mesh = mesh_of(pp=2, dp=2)
    faults = {
        "zero_stage must be": lambda model: {"zero_stage": 3},
        "no such layer": lambda model: {"split": broken_split},
        "wire": lambda model: {"wire": "thin"},
        "complex64": lambda model: model.append(nn.Parameter(torch.ones(2, dtype=torch.complex64))) and {},
        "one memory": lambda model: model.append(nn.Parameter(model[1].data)) and {},
        "Ranks disagree": lambda model: model.append(nn.Parameter(torch.ones(2))) and {},
    }
    for number, (message, fault) in enumerate(faults.items()):
        model = weights(4, 4)
        set_layout(model[0], mesh, tied="pp")
        is_faulty = dist.get_rank() == number % 4
        with pytest.raises(Exception if is_faulty else GradkitError, match=message):
            GradBuffers(model, mesh, shard="dp", **(fault(model) if is_faulty else {}))
    buffers = GradBuffers(list(model)[:2], mesh, shard="dp")  # nothing was left behind
    assert grad_norm(model, mesh=mesh) == 0  # and with no gradient on any stage, it bars no backward
    give(list(model)[:2], [1, 1])
    assert_gradients(buffers, list(model)[:2], [2, 1], 0)


def test_a_failure_on_one_rank_raises_on_its_replicas_and_on_tied_stages(ranks):
    ranks(4, failing_on_one_rank, timeout=60)


def test_two_parameters_on_one_memory_are_refused():
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    model[1].weight = model[0].weight
    model.load_state_dict(model.state_dict(), assign=True)
    with pytest.raises(GradkitError, match=r"0.weight and 1.weight are two parameters on one memory"):
        GradBuffers(model)
    model[1].weight = model[0].weight
    buffers = GradBuffers(model)
    model[1].bias.data = model[0].weight.data[1]
    with pytest.raises(GradkitError, match=r"0.weight and 1.bias are two"):
        buffers.finish()


def test_disjoint_views_of_one_storage_are_accepted():
    for dim in (0, 1):
        model = [nn.Parameter(half) for half in torch.ones(4, 4).chunk(2, dim)]
        buffers = GradBuffers(model)
        give(model, [1, 2])
        assert_gradients(buffers, model, [1, 2], 0)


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
