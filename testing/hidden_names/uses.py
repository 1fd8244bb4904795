"""Uses of gradkit, each compared with plain torch. Those that may be refused build everything first."""

import contextlib
import copy
import pickle
import tempfile
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch import nn, optim
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_optimizer_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.pipelining import PipelineStage, ScheduleGPipe, ScheduleLoopedBFS
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

import gradkit.comm_hooks  # noqa: F401
from gradkit import kernels
from gradkit.clip import clip_grad_norm_, clip_grad_unitwise_
from gradkit.clip.torch_private import clamp_each_
from gradkit.core import ArgumentError, GradkitError, StateError, set_layout
from gradkit.core.internal import Team, assert_on_device, default_store, dtensor_over, layout_of, world_cache
from gradkit.grad_buffers import GradBuffers, attach_schedule
from gradkit.grad_buffers.torch_private import watched_groups
from gradkit.kernels.torch_private import form_check
from gradkit.step import FusedAdamW, WeightEMA, compose, load_checkpoint, save_checkpoint
from gradkit.step.rules.foreign.trial import no_collectives
from gradkit.step.torch_private import copy_each_
from gradkit.tools.bench.torch_private import check_can_compare, fake_collectives
from testing.sizes import as_if_large

INPUTS = torch.randn(3, 4, 4, generator=torch.Generator().manual_seed(0))


def twins():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 2))
    return model, copy.deepcopy(model).double()


@contextlib.contextmanager
def never_refused():
    try:
        yield
    except GradkitError as error:
        raise AssertionError("It was refused only after set-up.") from error


def assert_trains(model, optimizer, twin, kind=optim.AdamW, step=None):
    def train(model, optimizer, dtype, step):
        for batch in INPUTS.to(dtype):
            model(batch).square().sum().backward()
            assert nn.utils.clip_grad_norm_(model.parameters(), 0.1) > 0.1
            step()
            optimizer.zero_grad()

    with never_refused():
        train(model, optimizer, torch.float32, step or optimizer.step)
    plain = kind(twin.parameters(), lr=0.1)
    train(twin, plain, torch.float64, plain.step)
    for ours, theirs in zip(model.parameters(), twin.parameters(), strict=True):
        assert_close(ours.full_tensor() if hasattr(ours, "full_tensor") else ours, theirs.float())


def composed(model, kind=optim.AdamW, **options):
    return compose(model, kind(model.parameters(), lr=0.1), **options)


def clip(function=clip_grad_norm_):
    model, twin = twins()
    model(INPUTS[0]).sum().backward()
    twin(INPUTS[0].double()).sum().backward()
    norm = function(list(model.parameters()), 0.1)
    assert_close(norm.float(), nn.utils.clip_grad_norm_(twin.parameters(), 0.1).float())
    assert_close([p.grad for p in model.parameters()], [p.grad.float() for p in twin.parameters()])


def step():
    model, twin = twins()
    optimizer, calls = composed(model), []
    optimizer.register_step_post_hook(lambda *_: calls.append(1))
    assert_trains(model, optimizer, twin)
    assert len(calls) == len(INPUTS)
    assert_close(pickle.loads(pickle.dumps(model[0].weight)), model[0].weight)
    model[0].weight = nn.Parameter(torch.ones(4, 4))
    model(INPUTS[0]).sum().backward()
    with pytest.raises(StateError, match="replaced or added"):
        optimizer.step()


@as_if_large()
def large():
    step()


def fused():
    model, twin = twins()
    assert_trains(model, FusedAdamW(model.parameters(), lr=0.1), twin)


def compiled():
    """Dynamo traces the caller's own operation, and none of gradkit's."""
    graphs = []

    def recording(function):
        return torch.compile(function, backend=lambda graph, _: graphs.append(graph) or graph)

    clip(recording(lambda parameters, limit: clip_grad_norm_(parameters, limit) * 1))
    model, twin = twins()
    optimizer = composed(model, zero_stage=1, overlap_gather=True)
    assert_trains(model, optimizer, twin, step=recording(lambda: optimizer.step()))
    assert len(graphs) == 1


def forms():
    tensors = [torch.ones(2, 2), torch.ones(2, 2)]
    check, other = form_check(tensors), torch.zeros(2, 2)
    assert check([other, tensors[0]])
    for changed in (
        other.t(),
        other.double(),
        other[:1],
        other.to("meta"),
        other.to_sparse(),
        nn.Parameter(other),
        None,
    ):
        assert not check([tensors[0], changed])
    assert not check([other, other])
    assert not check([other])


def modes():
    real = torch.ones(2)

    def scale(tensor):
        kernels.scale_(real, 2.0)
        return tensor

    with FakeTensorMode(allow_non_fake_inputs=True), pytest.raises(ArgumentError):
        scale(None)
    for transform in (torch.func.functionalize, make_fx):
        with pytest.raises(ArgumentError):
            transform(scale)(torch.ones(1))
    assert real.tolist() == [1, 1]


def fake():
    with FakeTensorMode(), pytest.raises(ArgumentError, match="holds a FakeTensor"):
        kernels.scale_(torch.ones(2), 2.0)


def sparse():
    weight = nn.Parameter(torch.ones(2, 1))
    weight.grad = torch.sparse_coo_tensor([[0, 0]], [[1.0], [2.0]], (2, 1), check_invariants=True)
    try:
        clip_grad_unitwise_([weight], 1.0)
    except GradkitError:
        assert weight.grad.to_dense().tolist() == [[3], [0]]
        weight.grad = weight.grad.coalesce()
        with never_refused():
            clip_grad_unitwise_([weight], 1.0)
        raise
    finally:
        assert_close(weight.grad.to_dense(), torch.tensor([[1.0], [0.0]]))


def loops():
    """What runs only on a GPU, or only between ranks."""
    clamp_each_(values := [torch.tensor([-2.0, 0.5, 2.0])], 1.0)
    copy_each_(copies := [torch.empty(3)], values)
    assert copies[0].tolist() == [-1, 0.5, 1]
    assert_on_device(torch.tensor(True), "unsaid")
    with pytest.raises(RuntimeError, match="said"):
        assert_on_device(torch.tensor(False), "said")


def shortcuts():
    GradBuffers(model := nn.ParameterList([torch.zeros(2)]))
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0)
    scaler.scale(model[0] @ torch.tensor([3.0, 4.0])).backward()
    scaler.unscale_(optim.SGD(model.parameters()))
    assert nn.utils.clip_grad_norm_(model.parameters(), 10.0) == 5
    torch._foreach_div_([model[0].grad], 2)
    nn.utils.clip_grad_value_(model.parameters(), 1.75)
    assert model[0].grad.tolist() == [1.5, 1.75]
    torch._foreach_zero_([model[0].grad])
    assert model[0].grad.tolist() == [0, 0]


def declared():
    weight, mesh = nn.Parameter(torch.ones(2)), init_device_mesh("cpu", (1,), mesh_dim_names=("tp",))
    for _ in range(2):
        set_layout(weight, mesh, partial="tp")
    weight.sum().backward()
    assert layout_of(weight.grad).meshes == layout_of(weight).meshes != ()


def groups():
    assert Team.of(None).timeout in (timedelta(seconds=77), None)
    default_store().set("key", "value")
    assert default_store().get("key") == b"value"
    assert watched_groups() in ([dist.group.WORLD], [])
    dist.all_reduce(torch.ones(1), group=Team.of(None).named_group("test", "gloo"))
    cache = world_cache()
    assert cache is world_cache()
    dist.destroy_process_group()
    join_world()
    assert cache
    assert not world_cache()


def ddp():
    model, twin = twins()
    optimizer = composed(wrapped := DistributedDataParallel(model))
    assert_trains(wrapped, optimizer, twin)
    with never_refused():
        optimizer.buffers.close()


def fsdp():
    model, twin = twins()
    fully_shard(model, mesh=init_device_mesh("cpu", (1,)))
    assert_trains(model, composed(model), twin)


def offloaded():
    mesh = init_device_mesh("cpu", (1,))
    dtensor_over(torch.ones(1, device="meta"), mesh, [dist.tensor.Replicate()], torch.Size([1]), (1,))


def pipeline():
    for build in (lambda stage: ScheduleGPipe(stage, 1), lambda stage: ScheduleLoopedBFS([stage], 1)):
        attach_schedule(build(PipelineStage(twins()[0], 0, 1, torch.device("cpu"))))


class Theirs(optim.SGD):
    pass


def foreign():
    model, twin = twins()
    assert_trains(model, composed(model, Theirs), twin, Theirs)


def trial():
    with no_collectives():
        pass


def checkpoint():
    (model, _), other = twins(), nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 2))
    with tempfile.TemporaryDirectory() as folder:
        save_checkpoint(folder, model, None)
        load_checkpoint(folder, other, None)
    assert_close(other.state_dict(), model.state_dict())


def averaged():
    model = nn.BatchNorm1d(4)
    optimizer = composed(model, stages=[ema := WeightEMA(0.5)])
    model(INPUTS[0]).sum().backward()
    optimizer.step()
    before = copy.deepcopy(model.state_dict())
    with ema.applied(model):
        model(INPUTS[1])
    assert_close(model.state_dict(), before)


def exported():
    model = twins()[0]
    options = StateDictOptions(full_state_dict=True)
    assert get_optimizer_state_dict(model, FusedAdamW(model.parameters()), options=options)["state"]


def codes():
    """Where dcp would no longer ask `Codes`, it asks for their size."""
    model = twins()[0]
    optimizer = FusedAdamW(model.parameters(), moment_dtype=torch.int8)
    model(INPUTS[0]).sum().backward()
    optimizer.step()
    optimizer.state_dict()["state"][0]["exp_avg"].size()


def bench():
    check_can_compare()
    fake_collectives()


def join_world():
    dist.init_process_group(
        "gloo", store=dist.HashStore(), rank=0, world_size=1, timeout=timedelta(seconds=77)
    )
