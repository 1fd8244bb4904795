"""A device without float64 or streams, such as an Apple GPU, is refused before anything is computed on it.

Fake tensors stand in for its own. They would accept float64, so a mode records all that touches them.
"""

from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from gradkit import clip, comm_hooks, kernels, norms
from gradkit.core import ArgumentError, Transport
from gradkit.grad_buffers import GradBuffers
from gradkit.kernels import devices
from gradkit.step import ComposedOptimizer, FusedAdamW, Muon, compose
from testing.fake_world import fake_world


class Damage(TorchDispatchMode):
    """The operations that write to a tensor on the device, or make one of float64 there."""

    def __init__(self):
        super().__init__()
        self.operations = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        tensors = [
            t for t in tree_leaves((args, result)) if isinstance(t, torch.Tensor) and func.namespace == "aten"
        ]
        if any(
            t.fake_device.type == "mps" and (func._schema.is_mutable or t.dtype == torch.float64)
            for t in tensors
        ):
            self.operations.append(func)
        return result


def model_on(*kinds):
    model = nn.ParameterList([torch.empty(4, 4, device=kind) for kind in kinds])
    for parameter in model:
        parameter.grad = torch.empty(4, 4, device=parameter.device)
    return model


def grads(model):
    return [parameter.grad for parameter in model]


def moved_later(kind, model):
    optimizer = kind(model_on("cpu").parameters())
    optimizer.param_groups[0]["params"][:] = model.parameters()
    optimizer.param_groups[0].pop("param_names", None)
    optimizer.step()


def reduced_by(hook):
    values = torch.empty(16, device="mps")
    with fake_world(2):
        hook(None, SimpleNamespace(buffer=lambda: values))


CALLS = {
    "backend_for": lambda _: kernels.backend_for("mps"),
    "scale_": lambda m: kernels.scale_(grads(m), 0.5),
    "sum_of_squares": lambda m: kernels.sum_of_squares(grads(m)),
    "accumulate": lambda m: kernels.cast_scale_accumulate_(grads(m), [p.detach() for p in m]),
    "sum_rows_": lambda m: kernels.sum_rows_(torch.empty(4, device="mps"), grads(m)[-1]),
    "total_norm": norms.total_norm,
    "clip_grad_norm_": lambda m: clip.clip_grad_norm_(m, 1.0),
    "inf norm": lambda m: clip.clip_grad_norm_(m, 1.0, norm_type="inf"),
    "clip_grad_value_": lambda m: clip.clip_grad_value_(m, 1.0),
    "clip_grad_unitwise_": lambda m: clip.clip_grad_unitwise_(m, 0.1),
    "clip_grad_norms_": lambda m: clip.clip_grad_norms_({"all": m}, 1.0),
    "clip_grads_with_norm_": lambda m: clip.clip_grads_with_norm_(m, 1.0, torch.ones(())),
    "grad_norm": norms.grad_norm,
    "grad_norms": lambda m: norms.grad_norms({"all": m}),
    "ZClip": lambda m: clip.ZClip().clip_(m),
    "Transport": lambda _: Transport(None, "mps"),
    "bf16_hook": lambda _: reduced_by(comm_hooks.bf16_hook),
    "GradBuffers": GradBuffers,
    "FusedAdamW": lambda m: FusedAdamW(m.parameters()),
    "Muon": lambda m: Muon(m.parameters()),
    "ComposedOptimizer": lambda m: ComposedOptimizer(m, torch.optim.SGD),
    "compose": lambda m: compose(m, torch.optim.AdamW(m.parameters())),
    "FusedAdamW, moved later": lambda m: moved_later(FusedAdamW, m),
    "ComposedOptimizer, moved later": lambda m: moved_later(ComposedOptimizer, m),
}


@pytest.mark.parametrize("kinds", [["mps"], ["cpu", "mps"]], ids="+".join)
@pytest.mark.parametrize("name", CALLS)
def test_an_apple_gpu_is_refused_with_nothing_changed(name, kinds):
    with FakeTensorMode():
        model = model_on(*kinds)
        before = [(id(p.grad), p.grad._version, set(vars(p))) for p in model]
        with Damage() as damage, pytest.raises(ArgumentError, match=r"mps tensors.*float64.*Move the model"):
            CALLS[name](model)
        assert not damage.operations
        assert [(id(p.grad), p.grad._version, set(vars(p))) for p in model] == before


def test_a_model_with_no_gradients_is_refused_too():
    with FakeTensorMode(), pytest.raises(ArgumentError, match="mps tensors"):
        clip.clip_grad_norm_([torch.empty(1, device="mps")], 1.0)


def test_other_devices_are_judged_by_what_they_have(monkeypatch):
    monkeypatch.setattr(devices, "_lacking_on", devices._lacking_on.__wrapped__)
    with pytest.raises(ArgumentError, match="xla tensors, since that device has no streams"):
        Transport(None, "xla")

    def without_float64(*_, **__):
        raise RuntimeError("Required aspect fp64 is not supported on the device")

    monkeypatch.setattr(torch, "ones", without_float64)
    with pytest.raises(ArgumentError, match=r"xpu tensors, since that device has no float64 \(Required"):
        Transport(None, "xpu")
    monkeypatch.setattr(torch, "ones", lambda *_, **__: torch.zeros(1))
    devices.check_device(torch.device("xpu"))
