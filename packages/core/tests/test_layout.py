import pickle

import pytest
import torch
from torch import nn
from torch.distributed.tensor import Shard, init_device_mesh

from gradkit.core import GradkitError, Mesh, set_layout
from gradkit.core.tensors.layout import REPLICATED, layout_of, layout_of_values
from gradkit.core.tensors.participants import Participants
from testing.fake_world import fake_world
from testing.layouts import placed


@pytest.fixture
def mesh():
    with fake_world(24, rank=17):
        yield Mesh.create({"pp": 2, "dp": 3, "tp": 4, "cp": 1})


def cuts(tensor):
    return [(cut.team.ranks, cut.dim) for cut in layout_of(tensor).cuts]


def test_axes_become_sets_of_ranks(mesh):
    tensor = torch.ones(2, 2)
    set_layout(tensor, mesh, sharded={"tp": -1, "cp": 0}, partial="dp", tied="pp")
    assert cuts(tensor) == [((16, 17, 18, 19), 1)]
    assert (layout_of(tensor).partial.ranks, layout_of(tensor).tied.ranks) == ((13, 17, 21), (5, 17))


@pytest.mark.parametrize(
    ("layout", "holders"),
    [
        ({}, 12),
        ({"sharded": "tp"}, 3),
        ({"sharded": ("dp", "tp"), "tied": "pp"}, 2),
        ({"sharded": "pp"}, 12),
        ({"partial": "tp"}, 12),
        ({"partial": "pp", "tied": "pp"}, 24),
        ({"tied": "dp"}, 12),
    ],
)
def test_a_ranks_share_is_one_over_the_holders(mesh, layout, holders):
    set_layout(tensor := torch.ones(1), mesh, **layout)
    assert Participants.find((), mesh, None).share(layout_of(tensor)) == 1 / holders


@pytest.mark.parametrize("frozen", [False, True])
def test_every_new_gradient_is_marked(mesh, frozen):
    parameter = nn.Parameter(torch.ones(2), requires_grad=not frozen)
    set_layout(parameter, mesh, sharded="dp")
    set_layout(parameter, mesh, sharded="tp")
    assert parameter.requires_grad is not frozen
    parameter.requires_grad_()
    for _ in range(2):
        parameter.grad = None
        parameter.sum().backward()
        assert cuts(parameter.grad) == [((16, 17, 18, 19), None)]


def test_an_unpickled_parameter_can_be_laid_out_again(mesh):
    set_layout(original := nn.Parameter(torch.ones(2)), mesh, sharded="dp")
    parameter = pickle.loads(pickle.dumps(original))
    set_layout(parameter, mesh, sharded="tp")
    parameter.sum().backward()
    assert cuts(parameter.grad) == [((16, 17, 18, 19), None)]


def test_partial_speaks_of_a_parameters_gradient_not_its_values(mesh):
    set_layout(parameter := nn.Parameter(torch.ones(2)), mesh, partial="tp")
    parameter.sum().backward()
    assert layout_of_values(parameter).partial is None
    assert layout_of_values(parameter.grad).partial == mesh.team("tp")


def test_a_dtensor_takes_only_tied(mesh):
    tensor = placed([1.0], init_device_mesh("cpu", (2, 12), mesh_dim_names=("pp", "dp"))["dp"], Shard(0))
    with pytest.raises(GradkitError, match="only tied"):
        set_layout(tensor, mesh, sharded="tp")
    set_layout(tensor, mesh, tied="pp")
    assert (cuts(tensor), layout_of(tensor).tied.ranks) == ([(tuple(range(12, 24)), 0)], (5, 17))


@pytest.mark.parametrize(
    ("layout", "message"),
    [
        ({"sharded": "ep"}, "Unknown axis 'ep'"),
        ({"partial": "ep"}, "Unknown axis 'ep'"),
        ({"tied": "ep"}, "Unknown axis 'ep'"),
        ({"sharded": {"tp": 1}}, "cannot cut dimension 1"),
        ({"sharded": {"tp": None}}, "cannot cut dimension None"),
        ({"sharded": "tp", "partial": "tp"}, "share ranks"),
        ({"sharded": "tp", "tied": "tp"}, "both hold copies"),
    ],
)
def test_a_bad_layout_is_refused_and_not_set(mesh, layout, message):
    with pytest.raises(GradkitError, match=message):
        set_layout(tensor := torch.ones(2), mesh, **layout)
    assert layout_of(tensor) is REPLICATED
