"""What was saved loads on the same set-up, in any mode. What could not is refused by the save."""

import functools

import pytest
import torch
from torch import nn, optim
from torch.distributed.optim import ZeroRedundancyOptimizer

from gradkit.grad_buffers import GradBuffers
from gradkit.step import (
    CheckpointError,
    ComposedOptimizer,
    async_save_checkpoint,
    load_checkpoint,
    save_checkpoint,
)
from testing.checkpoints import assert_identical, rank
from testing.resumable import net_run

both_saves = pytest.mark.parametrize("save", [save_checkpoint, async_save_checkpoint])


def holding(value):
    model = nn.Module()
    model.register_buffer("held", value)
    return model


class Tagged(torch.Tensor):
    """`weights_only` does not know it."""


def ramp(first):
    return torch.arange(first, first + 6.0).view(2, 3)


def as_bytes(first, dtype):
    return torch.arange(first, first + 4 * dtype.itemsize, dtype=torch.uint8).view(2, -1).view(dtype).t()


@both_saves
@pytest.mark.filterwarnings("ignore:Sparse", "ignore:ComplexHalf")
def test_odd_values_come_back(tmp_path, save):
    makers = [
        lambda first: ramp(first).as_subclass(Tagged),
        lambda first: ramp(first).to_sparse_csr(),
        lambda first: (ramp(first).requires_grad_() * 2).to_sparse(),
        lambda first: (ramp(first) * 1j).conj(),
    ]
    for make in makers:
        save(tmp_path, holding(make(1)), None)
        load_checkpoint(tmp_path, model := holding(make(7)), None)
        assert type(model.held) is type(make(1))
        assert torch.equal(model.held.to_dense(), make(1).to_dense())
    floats = ["float8_e4m3fn", "float8_e5m2", "float8_e8m0fnu", "float4_e2m1fn_x2"]
    for name in (*floats, "uint16", "uint64", "complex32"):
        dtype = getattr(torch, name)
        try:
            save(tmp_path, holding(as_bytes(1, dtype)), None)
        except CheckpointError:
            assert name == "float4_e2m1fn_x2"  # which older versions of torch cannot copy
            continue
        load_checkpoint(tmp_path, model := holding(as_bytes(7, dtype)), None)
        assert torch.equal(model.held.t().view(torch.uint8), as_bytes(1, dtype).t().view(torch.uint8))


class OnlyGives(nn.Module):
    def get_extra_state(self):
        return 1


def with_another_key():
    model = nn.Sequential(nn.Linear(1, 1))
    model[0].register_state_dict_post_hook(
        lambda _, state, prefix, __: state.update({f"{prefix}weight.scale": 1})
    )
    return model


def freed():
    view = torch.ones(1 << 20)[1000:]
    view.untyped_storage().resize_(0)
    return view


def with_state(**state):
    model = nn.Linear(2, 2, bias=False)
    optimizer = optim.AdamW(model.parameters())
    optimizer.state[model.weight] = state
    return model, optimizer


@both_saves
@pytest.mark.filterwarnings("ignore:The PyTorch API of nested")
def test_what_would_not_load_is_refused_by_the_call(tmp_path, save):
    cases = {
        "held is expanded": (holding(torch.ones(1).expand(3)), None),
        "held is a nested": (holding(torch.nested.nested_tensor([torch.ones(1)], layout=torch.jagged)), None),
        "held has the dtype torch.uint4": (holding(as_bytes(1, torch.uint4)), None),
        "held is a Tensor that has no memory": (holding(freed()), None),
        r"0\._extra_state, which its load_state_dict": (nn.Sequential(OnlyGives()), None),
        r"0\.weight\.scale, which its load_state_dict": (with_another_key(), None),
        r"exp_avg of .* the shape \(2, 2\)": with_state(exp_avg=torch.ones(3, 2)),
        "other is a Tensor that has no memory": with_state(other=torch.ones(3, device="meta")),
        "optimizer state of model.weight could not be loaded": with_state(other=[OnlyGives]),
    }
    for match, (model, optimizer) in cases.items():
        with pytest.raises(CheckpointError, match=match):
            save(tmp_path, model, optimizer)
    assert not list(tmp_path.iterdir())


def test_entries_whose_names_read_alike_are_refused(tmp_path):
    model, optimizer = with_state()
    optimizer.state[model.weight] = {1: torch.ones(2, 2), "1": torch.zeros(2, 2)}
    with pytest.raises(CheckpointError, match="share the name optimizer/weight/state/1"):
        save_checkpoint(tmp_path, model, optimizer)


@pytest.mark.filterwarnings("ignore:optimizer contains a parameter group with duplicate")
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_parameter_listed_twice_and_an_optimizers_own_master_resume(tmp_path, dtype):
    model, state = nn.Linear(2, 1, bias=False).to(dtype), {"master": torch.tensor([[0.1, 0.2]])}
    saver, loader = (optim.SGD([model.weight, model.weight]) for _ in range(2))
    saver.state[model.weight] = state
    save_checkpoint(tmp_path, model, saver)
    load_checkpoint(tmp_path, model, loader)
    assert_identical(loader.state[model.weight], state)


def refuses_hidden_state(path):
    model = nn.Linear(2, 2)
    optimizer = ZeroRedundancyOptimizer(model.parameters(), optim.AdamW)
    model(torch.ones(2)).sum().backward()
    optimizer.step()
    optimizer.consolidate_state_dict()
    with pytest.raises(CheckpointError, match="ZeroRedundancyOptimizer does not keep its state"):
        save_checkpoint(path, model, optimizer)


def replicas_that_differ(path):
    def build(value):
        model = nn.ParameterDict({"w": torch.full((2,), value)})
        GradBuffers(model, broadcast=False)
        return model

    save_checkpoint(path, build(1.0 + rank()), None)
    load_checkpoint(path, model := build(0.0), None)
    return model["w"].tolist()


def test_an_optimizer_that_hides_its_state_is_refused(ranks, tmp_path):
    ranks(1, refuses_hidden_state, tmp_path)


def test_replicas_that_had_drifted_apart_come_back(ranks, tmp_path):
    assert ranks(2, replicas_that_differ, tmp_path) == [[1, 1], [2, 2]]


def one_weight(dtype, cut=False):
    model = nn.ParameterDict({"w": torch.ones(4, dtype=dtype)})
    if cut:
        GradBuffers(model, shard="dp")
    return model, ComposedOptimizer(model, optim.SGD, lr=0.001)


def between_narrow_dtypes(path, cut):
    for saved, wanted in ((torch.bfloat16, torch.float16), (torch.float16, torch.bfloat16)):
        model, optimizer = one_weight(saved, cut)
        model["w"].sum().backward()
        optimizer.step()
        model["w"].data[3] = 5  # from outside, so that its master no longer counts
        save_checkpoint(path, model, optimizer)
        model, optimizer = one_weight(wanted, cut)
        load_checkpoint(path, model, optimizer)
        assert_identical(model["w"].data, torch.tensor([0.999, 0.999, 0.999, 5]).to(wanted))
        model["w"].sum().backward()
        optimizer.step()
        master = optimizer.consolidate_state_dict()["state"][0]["master"]
        torch.testing.assert_close(master, torch.tensor([0.998, 0.998, 0.998, 4.999]))


def test_a_weight_of_another_narrow_dtype_comes_from_its_master(ranks, tmp_path):
    between_narrow_dtypes(tmp_path, cut=False)
    ranks(2, between_narrow_dtypes, tmp_path, cut=True)


def under_inference_mode(path, kind, optimizer=None):
    build = functools.partial(net_run, kind, dtype=torch.bfloat16, optimizer=optimizer)
    first, second = build(seed=0).train(range(2)), build(seed=1)
    with torch.inference_mode():
        save_checkpoint(path, first.model, first.optimizer, extra=torch.ones(1))
        extra = load_checkpoint(path, second.model, second.optimizer)
    extra.add_(1)
    assert_identical(second.train([2, 3]).outcome(), first.train([2, 3]).outcome())


def test_training_goes_on_after_a_load_under_inference_mode(ranks, tmp_path):
    under_inference_mode(tmp_path, "no buffers", optim.AdamW)
    for kind in ("zero-1", "fsdp"):
        ranks(2, under_inference_mode, tmp_path, kind)


@pytest.mark.parametrize("mode", [True, False])
def test_a_model_that_was_built_under_inference_mode_loads(tmp_path, mode):
    with torch.inference_mode():
        saved, model = nn.Linear(2, 2), nn.Linear(2, 2)
    with torch.inference_mode(mode):
        save_checkpoint(tmp_path, saved, None)
        load_checkpoint(tmp_path, model, None)
    assert torch.equal(model.weight, saved.weight)


def test_a_label_that_begins_as_another_does_can_be_left_out(tmp_path):
    model, average, other = net_run(seed=0).train([0]), net_run(seed=1).train([1]), net_run(seed=2)
    save_checkpoint(
        tmp_path, {"model": model.net, "model.ema": average.net}, [model.optimizer, average.optimizer]
    )
    for label, expected in (("model", model), ("model.ema", average)):
        load_checkpoint(tmp_path, {label: other.net}, other.optimizer)
        assert_identical(other.outcome(), expected.outcome())

    model.net.ema = nn.Linear(1, 1)  # a part of the model, whose keys only look like those of the label
    save_checkpoint(tmp_path, {"model": model.net, "model.ema": average.net}, None)
    load_checkpoint(tmp_path, {"model.ema": other.net}, None)
    with pytest.raises(CheckpointError, match=r"No rank's model has model\.model\.ema\.bias, [^,]*weight\. "):
        load_checkpoint(tmp_path, {"model": other.net}, None)
