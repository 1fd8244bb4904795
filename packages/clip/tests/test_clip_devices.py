"""What can be shown about accelerators without one, and a little that cannot."""

import math

import pytest
import torch
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, init_device_mesh
from torch.utils._python_dispatch import TorchDispatchMode

from gradkit import clip
from gradkit.core import Mesh
from gradkit.core.tensors.participants import Participants
from gradkit.norms import NormAccumulator, grad_norm, grad_norms
from testing.collectives import record_collectives
from testing.fake_world import fake_world
from testing.layouts import with_grad


@pytest.fixture(scope="class")
def large():
    """Meta parameters of every layout, on one of 4,096 ranks."""
    with fake_world(4096, rank=77):
        mesh = Mesh.create({"pp": 8, "dp": 64, "tp": 8})
        layouts = [{}, {"sharded": {"tp": 1}}, {"sharded": {"dp": 0}, "partial": "tp"}, {"tied": "pp"}]
        parameters = [
            with_grad(torch.empty(8, 8, dtype=dtype, device="meta"), mesh=mesh, **layout)
            for layout in layouts
            for dtype in (torch.float32, torch.bfloat16)
        ]
        grid = init_device_mesh("cpu", (8, 64, 8), mesh_dim_names=("pp", "dp", "tp"))["dp", "tp"]
        for placements in ([Shard(0), Shard(1)], [Replicate(), Shard(0)]):
            local = torch.empty(8, 8, device="meta")
            parameters.append(with_grad(DTensor.from_local(local, grid, placements)))
        parameters[-1].grad = DTensor.from_local(local, grid, [Partial("avg"), Shard(0)])
        yield mesh, parameters


def accumulate(parameters, mesh):
    norms = NormAccumulator(names=["grads", "weights"], mesh=mesh)
    for parameter in parameters:
        norms.add("weights", parameter)
        norms.add_owner_only("grads", parameter.grad)
    return norms.squared_norm("grads") + norms.norm("weights")


def twice(rule):
    return lambda parameters, mesh: [rule.clip_(parameters, mesh=mesh) for _ in range(2)][-1]


CALLS = {
    **{
        f"{p}-norm": lambda parameters, mesh, p=p: clip.clip_grad_norm_(parameters, 1, p, mesh=mesh)
        for p in (2, 3, 0, math.inf, -math.inf)
    },
    "named": lambda parameters, mesh: grad_norms({"a": parameters}, names=["a", "b"], mesh=mesh)["b"],
    "accumulator": accumulate,
    "groups": lambda parameters, mesh: clip.clip_grad_norms_({"a": parameters}, 1, names=["a"], mesh=mesh)[
        "a"
    ],
    "known": lambda parameters, mesh: clip.clip_grads_with_norm_(
        parameters, 1, grad_norm(parameters, mesh=mesh)
    ),
    "value": lambda parameters, _: clip.clip_grad_value_(parameters, 1),
    "unitwise": lambda parameters, _: clip.clip_grad_unitwise_(parameters),
    "AutoClip": twice(clip.AutoClip(window=4)),
    "ZClip": twice(clip.ZClip(warmup_steps=1)),
}


class TestOnMetaTensors:
    @pytest.mark.parametrize("call", CALLS)
    def test_the_host_reads_nothing(self, large, call):
        mesh, parameters = large
        with record_collectives() as calls:
            result = CALLS[call](parameters, mesh)
        assert result is None or (result.is_meta and result.shape == ())
        assert any(each.device.type == "meta" for each in calls)

    def test_a_read_would_be_seen(self, large):
        mesh, parameters = large
        with pytest.raises(RuntimeError, match="meta"):
            clip.clip_grad_norm_(parameters, 1, error_if_nonfinite=True, mesh=mesh)

    def test_the_history_stays_on_the_device(self, large):
        (mesh, parameters), rule = large, clip.ZClip()
        rule.clip_(parameters, mesh=mesh)
        assert rule.state_dict()["mean"].is_meta


class SentDevices(TorchDispatchMode):
    """Looks from above the fake tensors. Below them, where collectives are recorded, all are `meta`."""

    def __init__(self):
        super().__init__()
        self.devices = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator.namespace == "c10d":
            self.devices.append((args[0][0] if isinstance(args[0], list) else args[0]).device.type)
        return operator(*args, **(kwargs or {}))


class TestOffloaded:
    """The group serves only CUDA tensors, as NCCL does. Fake tensors track devices without having one."""

    @pytest.fixture
    def mesh(self, monkeypatch):
        monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
        with fake_world(2, backend="cuda:fake"):
            yield Mesh.create({"tp": 2})

    def test_cpu_values_travel_on_the_groups_device_and_come_back(self, mesh):
        with FakeTensorMode(), SentDevices() as sent:
            parameters = [
                with_grad(torch.ones(4), mesh=mesh, **{key: "tp"}) for key in ("sharded", "partial")
            ]
            norm = clip.clip_grad_norm_(parameters, 1)
        assert sent.devices == ["cuda", "cuda"]
        assert {tensor.device.type for tensor in (norm, *(p.grad for p in parameters))} == {"cpu"}

    def test_a_rank_without_tensors_keeps_its_norm_on_the_device(self, mesh):
        assert Participants.find((), mesh, None).home() == torch.device("cuda", 0)


@pytest.mark.gpu
@pytest.mark.parametrize("devices", [("cuda", "cpu"), ("cpu", "cuda")])
def test_gradients_on_several_devices_share_one_norm(devices):
    parameters = [
        with_grad(torch.tensor([value], device=d)) for value, d in zip((3.0, 4.0), devices, strict=True)
    ]
    norm = clip.clip_grad_norm_(nn.ParameterList(parameters), 1)
    assert (norm.item(), norm.device.type) == (5, devices[0])
    assert [parameter.grad.item() for parameter in parameters] == pytest.approx([0.6, 0.8])
