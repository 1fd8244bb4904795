"""One rank's part of the state is never written as if it were all of it."""

import copy
import pickle
import re
import textwrap
import warnings

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict

from gradkit.core import CheckpointError, GradkitError, Mesh, set_layout
from gradkit.grad_buffers import GradBuffers
from gradkit.step import ComposedOptimizer, compose, load_checkpoint, save_checkpoint
from testing.checkpoints import assert_identical, reloaded

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")


def built(how, steps=1):
    torch.manual_seed(0)
    model = nn.Linear(16, 16, bias=how != "one owner")
    old = (
        torch.optim.SGD(model.parameters(), momentum=0.9)
        if how == "SGD"
        else torch.optim.AdamW(model.parameters())
    )
    if how == "by hand":
        GradBuffers(model, shard="dp")
        optimizer = old = ComposedOptimizer(model)
    elif how == "built, then composed":
        optimizer = old = compose(model, ComposedOptimizer(model), zero_stage=2)
    else:
        options = {"one owner": {"split": "tensors"}, "int8": {"moment_dtype": torch.int8}}.get(how, {})
        optimizer = compose(model, old, zero_stage=1, **options)
    for _ in range(steps):
        step(model, optimizer)
    return model, optimizer, old


def step(model, optimizer):
    model(torch.arange(16.0)).square().sum().backward()
    optimizer.step()


def refuses_every_way():
    for how in ("AdamW", "SGD", "int8", "one owner", "by hand", "built, then composed"):
        for steps in (0, 1):
            model, optimizer, old = built(how, steps)
            saved = optimizer.state_dict()
            forms = [saved, old.state_dict(), {"nested": [dict(saved)]}, copy.deepcopy(saved)]
            forms += [old] if old is not optimizer else []
            forms += [saved["state"], get_optimizer_state_dict(model, optimizer)] if saved["state"] else []
            for form in forms:
                for write in (reloaded, pickle.dumps):
                    with pytest.raises(CheckpointError, match="only one rank's shard"):
                        write(form)
        step(model, optimizer)
        expected = optimizer.consolidate_state_dict()["state"]
        model, resumed, _ = built(how, 0)
        resumed.load_state_dict(reloaded(optimizer.shard_state_dict()))
        assert_identical(resumed.consolidate_state_dict()["state"], expected, how)


def test_a_shard_is_written_only_on_purpose(ranks):
    ranks(2, refuses_every_way)


def follows_the_message(path):
    _, optimizer, _ = built("AdamW")
    with pytest.raises(CheckpointError) as refusal:
        reloaded(optimizer.state_dict())
    lines = textwrap.dedent("\n".join(re.findall(r"^    .*", str(refusal.value), re.MULTILINE)))
    exec(lines, {"optimizer": optimizer, "torch": torch, "rank": dist.get_rank(), "path": path})
    dist.barrier()


def test_the_lines_of_the_message_save_the_whole_state(ranks, tmp_path):
    ranks(2, follows_the_message, tmp_path / "state.pt")
    torch.manual_seed(0)
    model = nn.Linear(16, 16)
    plain = torch.optim.AdamW(model.parameters())
    step(model, plain)
    torch.testing.assert_close(torch.load(tmp_path / "state.pt")["state"], plain.state_dict()["state"])


def gathers_alone():
    model, optimizer, _ = built("AdamW")
    with pytest.raises(GradkitError, match=r"Only some ranks came to gather.*outside any `if rank == 0`"):
        optimizer.consolidate_state_dict(to=0) if dist.get_rank() == 0 else step(model, optimizer)
    step(model, optimizer)
    assert optimizer.consolidate_state_dict()["state"][0]["step"] == 2


def test_gathering_on_one_rank_raises_on_all(ranks):
    ranks(2, gathers_alone)


def saves_in_silence(folder):
    model, optimizer, _ = built("AdamW")
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        save_checkpoint(folder, model, optimizer)
        load_checkpoint(folder, model, optimizer)


def test_save_checkpoint_after_compose_is_silent(ranks, tmp_path):
    ranks(2, saves_in_silence, tmp_path)


def test_one_process_has_the_whole_state():
    _, optimizer, _ = built("AdamW")
    assert reloaded(optimizer.state_dict())["state"][0]["exp_avg"].shape == (16, 16)


def slices_through_dcp(folder, shape):
    mesh = Mesh.create(shape)
    place = mesh.team("tp").index

    def sliced(name, gradient=None):
        model = nn.ParameterDict({name: torch.zeros(128)})
        set_layout(model[name], mesh, sharded={"tp": 0})
        if "dp" in shape:
            GradBuffers(model, mesh, shard="dp")
        optimizer = ComposedOptimizer(model.parameters(), mesh=mesh)
        if gradient is not None:
            (model[name] * gradient).sum().backward()
            optimizer.step()
        return model, optimizer

    model, optimizer = sliced("weight", [1.0, 10.0][place])
    for saved in (optimizer, optimizer.state_dict(), get_optimizer_state_dict(model, optimizer)):
        with pytest.raises(dcp.CheckpointException, match="different slices under the name"):
            dcp.save({"optimizer": saved}, checkpoint_id=folder / "shared")
    assert reloaded(optimizer.shard_state_dict())["state"][0]["exp_avg"][0] == [0.1, 1.0][place]

    dcp.save(
        get_optimizer_state_dict(*sliced(f"expert{place}", [1.0, 10.0][place])), checkpoint_id=folder / "own"
    )
    loaded = get_optimizer_state_dict(*sliced(f"expert{place}"))
    dcp.load(loaded, checkpoint_id=folder / "own")
    assert (loaded["state"][f"expert{place}"]["exp_avg"] == [0.1, 1.0][place]).all()
    assert b"gradkit" not in (folder / "own" / ".metadata").read_bytes().replace(bytes(folder), b"")


@pytest.mark.parametrize(("size", "shape"), [(2, {"tp": 2}), (4, {"dp": 2, "tp": 2})])
def test_dcp_refuses_slices_that_share_a_name(ranks, tmp_path, size, shape):
    ranks(size, slices_through_dcp, tmp_path, shape)
