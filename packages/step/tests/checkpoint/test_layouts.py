"""Tensor, pipeline and expert parallelism, each against the whole tensors of one process."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.distributed.tensor.placement_types import _StridedShard

from gradkit.core import Mesh, set_layout
from gradkit.grad_buffers import GradBuffers
from gradkit.step import CheckpointError, ComposedOptimizer, load_checkpoint, save_checkpoint
from testing.checkpoints import assert_identical, rank, whole

WEIGHT = torch.arange(1.0, 13 * 21 + 1).view(13, 21)


def step_on_squares(model, optimizer):
    """The gradient is the weight, so each element of the state tells which one it is."""
    weights = list(model.parameters())
    torch.autograd.backward(weights, [weight.detach().clone() for weight in weights])
    optimizer.step()


def sgd(model, **options):
    """After one step the momentum is the first weight, and the weight half of that."""
    return ComposedOptimizer(model, torch.optim.SGD, lr=0.5, momentum=0.5, **options)


def save_or_check(path, saves, model, optimizer):
    """The weights of a model that was built as for saving must be the same after a load."""
    if saves:
        step_on_squares(model, optimizer)
        return save_checkpoint(path, model, optimizer)
    first = whole(dict(model.named_parameters()))
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.zero_()
    load_checkpoint(path, model, optimizer)
    assert_identical(whole(dict(model.named_parameters())), {name: w / 2 for name, w in first.items()})
    step_on_squares(model, optimizer)  # with the right momentum, exactly 0 remains
    assert not any(w.any() for w in whole(dict(model.named_parameters())).values())


def lay_out(kind):
    """WEIGHT in one of many layouts."""
    mesh, local, sharded = None, WEIGHT, {}
    if kind in ("rows", "columns", "unnamed"):
        mesh = Mesh.create({"dp": dist.get_world_size() // 2, "tp": 2})
        dim = int(kind == "columns")
        local, sharded = (
            WEIGHT.tensor_split([3], dim)[mesh.rank("tp")],
            "tp" if kind == "unnamed" else {"tp": dim},
        )
    elif kind == "grid":
        mesh, sharded = Mesh.create({"a": 2, "b": 2}), {"a": 1, "b": 0}
        local = WEIGHT.tensor_split([5], 1)[mesh.rank("a")].tensor_split([9])[mesh.rank("b")]
    elif kind == "nested":
        mesh, sharded = Mesh.create({"a": 2, "b": 2}), {"b": 0, "a": 0}
        local = WEIGHT.tensor_split([2, 2, 9])[2 * mesh.rank("b") + mesh.rank("a")]
    elif kind != "whole":
        placements = {
            "dtensor": [Shard(1), Shard(1)],
            "replicated columns": [Replicate(), Shard(1)],
            "strided": [Shard(1), _StridedShard(0, split_factor=3)],
        }[kind]
        local = distribute_tensor(WEIGHT, init_device_mesh("cpu", (2, 2)), placements, src_data_rank=None)
    model = nn.ParameterDict({"w": local.clone()})
    if mesh is not None:
        set_layout(model["w"], mesh, sharded=sharded)
    if kind in ("rows", "columns", "unnamed"):
        GradBuffers(model, mesh, shard="dp")
    return model, sgd(model)


def in_layouts(folder, saves, pairs):
    for source, kind in pairs:
        save_or_check(folder / source, saves, *lay_out(kind))


@pytest.mark.slow
def test_every_way_to_shard_a_tensor_loads_every_other(ranks, tmp_path):
    kinds = ["rows", "columns", "grid", "nested", "dtensor", "replicated columns"]
    if torch.__version__ >= (2, 13):  # 2.11 cannot even run a backward pass to this placement
        kinds.append("strided")
    ranks(4, in_layouts, tmp_path, True, [(kind, kind) for kind in kinds])
    in_layouts(tmp_path, True, [("whole", "whole")])
    in_layouts(tmp_path, False, [(kind, "whole") for kind in kinds])
    pairs = [("whole", kind) for kind in kinds] + list(zip(kinds, kinds[1:] + kinds[:1], strict=True))
    ranks(4, in_layouts, tmp_path, False, pairs)


def refuses(path, kind, match):
    with pytest.raises(CheckpointError, match=match):
        load_checkpoint(path, *lay_out(kind))


def test_a_shard_with_no_dimension_named_loads_only_on_the_same_cut(ranks, tmp_path):
    ranks(4, in_layouts, tmp_path, True, [("unnamed", "unnamed")])
    ranks(2, in_layouts, tmp_path, False, [("unnamed", "unnamed")])  # fewer replicas are no obstacle
    ranks(2, refuses, tmp_path / "unnamed", "rows", r"model\.w was saved as slice 0 of 2.*no dimension named")
    refuses(tmp_path / "unnamed", "whole", "no dimension named")


def fsdp_with_tensor_parallelism(path, saves, shape):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(6, 12), nn.Linear(12, 7))
    if shape:
        mesh = init_device_mesh("cpu", shape, mesh_dim_names=("dp", "tp"))
        parallelize_module(model, mesh["tp"], {"0": ColwiseParallel(), "1": RowwiseParallel()})
        fully_shard(model, mesh=mesh["dp"])
    optimizer = torch.optim.AdamW(model.parameters())
    if saves:
        model(torch.ones(2, 6)).square().sum().backward()
        optimizer.step()
    (save_checkpoint if saves else load_checkpoint)(path, model, optimizer)
    return whole({"model": dict(model.state_dict()), "state": optimizer.state_dict()["state"]})


def test_fsdp_with_tensor_parallelism(ranks, tmp_path):
    expected = ranks(4, fsdp_with_tensor_parallelism, tmp_path, True, (2, 2))[0]
    assert_identical(fsdp_with_tensor_parallelism(tmp_path, False, None), expected)
    assert_identical(ranks(3, fsdp_with_tensor_parallelism, tmp_path, False, (1, 3))[0], expected)


def pipeline(path, saves, tied_names):
    """Two stages, whose buckets cut the tied weight at different places. Alone, both in one list."""
    stages = [
        nn.ParameterDict({"early": WEIGHT[:9] + 1000, tied_names[0]: WEIGHT.clone()}),
        nn.ParameterDict({"late": WEIGHT[:1] + 2000, tied_names[1]: WEIGHT.clone()}),
    ]
    if not dist.is_initialized():
        stages[1][tied_names[1]] = stages[0][tied_names[0]]
        optimizer = sgd(nn.ModuleList(stages))
        load_checkpoint(path, stages, optimizer)
        for parameter in nn.ModuleList(stages).parameters():
            assert torch.equal(optimizer.state[parameter]["momentum_buffer"], 2 * parameter)
        assert torch.equal(stages[1][tied_names[1]], WEIGHT / 2)
        assert torch.equal(stages[1]["late"], (WEIGHT[:1] + 2000) / 2)
        return
    mesh = Mesh.create({"pp": 2, "dp": dist.get_world_size() // 2})
    model, name = stages[mesh.rank("pp")], tied_names[mesh.rank("pp")]
    set_layout(model[name], mesh, tied="pp")
    model[name].register_hook(lambda gradient: gradient / 2)  # the stages' gradients are summed
    GradBuffers(model, mesh, shard="dp")
    save_or_check(path, saves, model, sgd(model, mesh=mesh))


@pytest.mark.parametrize("tied_names", [("embed", "head"), ("embed", "embed")])
def test_pipeline_stages_with_a_tied_weight_reshard(ranks, tmp_path, tied_names):
    ranks(4, pipeline, tmp_path, True, tied_names)
    ranks(2, pipeline, tmp_path, False, tied_names)
    pipeline(tmp_path, False, tied_names)


def same_name_on_each_stage(path, saves, options):
    mesh = Mesh.create({"pp": 2, "dp": dist.get_world_size() // 2})
    stage = mesh.rank("pp")
    model = nn.ParameterDict({"w": WEIGHT + 1000 * stage, "other shape": WEIGHT[: 5 + stage] + 0})
    GradBuffers(model, mesh, shard="dp", **options)
    save_or_check(path, saves, model, sgd(model, mesh=mesh))


def refuses_same_name(path):
    with pytest.raises(CheckpointError, match=r"4 ranks that saved model\..* held different values"):
        same_name_on_each_stage(path, False, {})


def refuses_stages_in_other_places(path):
    mesh = Mesh.create({"dp": 2, "pp": 2})
    model = nn.ParameterDict({"w": WEIGHT.clone(), "other shape": WEIGHT[: 5 + mesh.rank("pp")] + 0})
    GradBuffers(model, mesh, replicate="dp")
    with pytest.raises(CheckpointError, match=r"now replicated on ranks \[0, 2\], which saved different"):
        load_checkpoint(path, model, None)


def test_different_tensors_under_one_name_are_never_merged(ranks, tmp_path):
    ranks(4, same_name_on_each_stage, tmp_path, True, {"split": "tensors"})
    ranks(4, same_name_on_each_stage, tmp_path, False, {"bucket_bytes": 256})
    ranks(2, refuses_same_name, tmp_path)
    ranks(4, refuses_stages_in_other_places, tmp_path)


def experts_by_name(path, saves):
    size = dist.get_world_size() if dist.is_initialized() else 1
    model = nn.ParameterDict({f"expert{n}": WEIGHT + n for n in range(6) if n % size == rank()})
    for parameter in model.parameters():
        set_layout(parameter, Mesh.create({"ep": size}), sharded="ep")
    save_or_check(path, saves, model, torch.optim.SGD(model.parameters(), lr=0.5, momentum=0.5))


def test_experts_with_names_of_their_own_move_between_ranks(ranks, tmp_path):
    ranks(3, experts_by_name, tmp_path, True)
    ranks(2, experts_by_name, tmp_path, False)
    experts_by_name(tmp_path, False)


def one_expert_unused(path):
    def build():
        model = nn.ParameterDict({"experts": torch.ones(1, 4)})
        set_layout(model["experts"], Mesh.create({"ep": 2}), sharded={"ep": 0})
        return model, torch.optim.AdamW(model.parameters())

    (model, optimizer), (other, other_optimizer) = build(), build()
    if rank() == 1:
        step_on_squares(model, optimizer)
    save_checkpoint(path, model, optimizer)
    load_checkpoint(path, other, other_optimizer)
    assert_identical(other_optimizer.state_dict()["state"], optimizer.state_dict()["state"])
    return len(other_optimizer.state)


def test_an_expert_that_has_no_state_yet_gets_none(ranks, tmp_path):
    assert ranks(2, one_expert_unused, tmp_path) == [0, 1]


def refuses_a_partial_dtensor(path):
    model = nn.Module()
    model.register_buffer(
        "sums", distribute_tensor(torch.ones(2), init_device_mesh("cpu", (2,)), [Partial()])
    )
    with pytest.raises(CheckpointError, match=r"model\.sums is placed as Partial"):
        save_checkpoint(path, model, None)


def test_a_partial_dtensor_is_refused(ranks, tmp_path):
    ranks(2, refuses_a_partial_dtensor, tmp_path)
