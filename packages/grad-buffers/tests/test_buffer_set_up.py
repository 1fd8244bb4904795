"""Set-up: the first rank's weights, ranks that disagree or fail, and models that change afterwards."""

import pytest
import torch
import torch.distributed as dist
from torch import nn

from gradkit.core import GradkitError, set_layout
from gradkit.grad_buffers import GradBuffers
from gradkit.norms import grad_norm
from testing.buffers import assert_gradients, every_path, give, mesh_of, mlp, weights
from testing.layouts import by_rank


def ranks_seeded_differently():
    for path in every_path().values():

        def build(seed):
            torch.manual_seed(seed)
            model = nn.Sequential(nn.Conv2d(2, 3, 2), nn.BatchNorm2d(3), nn.Linear(3, 3).bfloat16())
            model[0].to(memory_format=torch.channels_last).bias.requires_grad_(False)
            model[1].running_mean.normal_()
            model[1].num_batches_tracked += seed
            return model

        for broadcast in (True, False):
            model = build(dist.get_rank())
            GradBuffers(model, broadcast=broadcast, **path)
            expected = build(0 if broadcast else dist.get_rank())
            torch.testing.assert_close(model.state_dict(), expected.state_dict(), rtol=0, atol=0)


def test_every_rank_starts_from_the_first_ones_weights(ranks):
    ranks(2, ranks_seeded_differently, timeout=60)


def ranks_that_disagree():
    for path in every_path().values():
        with pytest.raises(GradkitError, match=r"weight is torch.float32 \(1, 2\).*weight is .* \(1, 3\)"):
            GradBuffers(nn.Linear(by_rank(2, 3), 1), **path)
        with pytest.raises(GradkitError, match=r"bias is .* no further parameter"):
            GradBuffers(nn.Linear(2, 1, bias=by_rank(True, False)), **path)
        model = nn.Linear(2, 1)
        for name, value in {"wire": torch.int8, "scale": 2, "bucket_bytes": 8, "average": False}.items():
            with pytest.raises(GradkitError, match=f"Ranks disagree: on rank 0, {name} is"):
                GradBuffers(model, **by_rank({}, {name: value}), **path)
        buffers = GradBuffers(model, **path)  # the failures left nothing behind
        give(model.parameters(), [by_rank(1, 3), 1])
        assert_gradients(buffers, model.parameters(), [2, 1], 0)


def test_ranks_that_disagree_all_raise(ranks):
    ranks(2, ranks_that_disagree, timeout=60)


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


@pytest.mark.parametrize(
    "options", [{"zero_stage": 2}, {"zero_stage": 3}, {"split": "rows"}, {"shard": "tp"}, {"bucket_bytes": 0}]
)
def test_bad_arguments(options):
    with pytest.raises(GradkitError, match=r"zero_stage|split|Unknown axis|bucket_bytes"):
        GradBuffers(mlp(), **options)


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (GradBuffers, "0.weight already has"),
        (lambda model: model.bfloat16(), "0.weight was torch.float32"),
        (lambda model: setattr(model[3], "bias", nn.Parameter(torch.ones(11))), "3.bias was replaced"),
        (lambda model: model.append(nn.Linear(3, 3)), "6.weight was replaced or added"),
    ],
)
def test_misuse_names_the_parameter(misuse, message):
    model = mlp()
    buffers = GradBuffers(model)
    with pytest.raises(GradkitError, match=message):  # noqa: PT012 - either call may notice
        misuse(model)
        buffers.finish()


def unfrozen_after_set_up():
    for path in every_path().values():
        model = nn.Linear(1, 1)
        model.bias.requires_grad_(False)
        buffers = GradBuffers(model, **path)
        model.bias.requires_grad_(True)
        give(model.parameters(), [1, by_rank(1, 3)])
        with pytest.raises(GradkitError, match="bias was frozen"):
            buffers.finish()
        GradBuffers([model.bias], **path)
        assert_gradients(buffers, [model.weight], [1], 0)


def test_a_parameter_that_is_unfrozen_later_needs_buffers_of_its_own(ranks):
    ranks(2, unfrozen_after_set_up, timeout=60)
