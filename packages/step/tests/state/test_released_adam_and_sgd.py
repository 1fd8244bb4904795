"""Releases ran torch's own Adam and SGD on masters. What they saved resumes in the fused ones."""

from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn, optim
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict, set_optimizer_state_dict

from gradkit import step

FIXTURES = Path(__file__).parents[1] / "fixtures"
OPTIONS = {
    optim.Adam: {"lr": 0.01, "eps": 0.1, "weight_decay": 0.1, "amsgrad": True},
    optim.SGD: {"lr": 0.01, "momentum": 0.9, "dampening": 0.5},
}


def new_model(dtype=torch.bfloat16):
    return nn.ParameterList([torch.linspace(-1, 1, 12).view(3, 4).bfloat16().to(dtype)])


def train(model, optimizer, steps):
    for number in steps:
        (model[0] * (torch.arange(12).view(3, 4) % (number + 2) - 1)).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
    return optimizer


def write(version):
    """How the fixtures were made, by commits 086fff4 and 132b956."""
    for kind, options in OPTIONS.items():
        model, folder = new_model(), FIXTURES / f"{kind.__name__.lower()}-v{version}"
        if version == 1:
            optimizer = step.ComposedOptimizer(model.parameters(), kind, **options)
        else:
            optimizer = step.compose(model, kind(model.parameters(), **options))
        train(model, optimizer, range(2))
        step.save_checkpoint(folder / "checkpoint", model, optimizer)
        torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, folder / "state.pt")
        if version == 2:
            dcp.save(
                {"optimizer": get_optimizer_state_dict(model, optimizer)}, checkpoint_id=folder / "torch"
            )
    model = new_model()
    if version == 2:
        optimizer = step.compose(
            model, optim.SGD(model.parameters(), **OPTIONS[optim.SGD]), master_dtype=None
        )
        saved = get_optimizer_state_dict(model, train(model, optimizer, range(2)))
        dcp.save({"optimizer": saved}, checkpoint_id=folder / "torch-no-master")


def from_state_dict(folder, model, optimizer):
    optimizer.load_state_dict(torch.load(folder / "state.pt")["optimizer"])


def from_checkpoint(folder, model, optimizer):
    step.load_checkpoint(folder / "checkpoint", model, optimizer)


def from_torchs(folder, model, optimizer, name="torch"):
    saved = {"optimizer": get_optimizer_state_dict(model, optimizer)}
    dcp.load(saved, checkpoint_id=folder / name)
    set_optimizer_state_dict(model, optimizer, saved["optimizer"])


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
@pytest.mark.parametrize("kind", OPTIONS)
@pytest.mark.parametrize(
    ("version", "load"),
    [
        (1, from_state_dict),
        (1, from_checkpoint),
        (2, from_state_dict),
        (2, from_checkpoint),
        (2, from_torchs),
    ],
)
def test_it_goes_on_as_torch_would(kind, version, load):
    model, exact, folder = (
        new_model(),
        new_model(torch.float64),
        FIXTURES / f"{kind.__name__.lower()}-v{version}",
    )
    model.load_state_dict(torch.load(folder / "state.pt")["model"])
    optimizer = step.compose(model, kind(model.parameters(), **OPTIONS[kind] | {"lr": 5.0}))
    load(folder, model, optimizer)
    state = dict(train(model, optimizer, range(2, 4)).state[model[0]])
    expected = train(exact, kind(exact.parameters(), **OPTIONS[kind]), range(4)).state[exact[0]]
    torch.testing.assert_close(state, {**expected, "master": exact[0]}, rtol=0, atol=3e-7, check_dtype=False)


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_the_upgrade_step_for_sgd_without_masters_in_torchs_checkpoints():
    """The fused one counts steps for its random bits, and `dcp.load` insists on finding every key."""
    model, twin = new_model(), new_model()
    unfused = step.ComposedOptimizer(model.parameters(), optim.SGD, master_dtype=None, **OPTIONS[optim.SGD])
    from_torchs(FIXTURES / "sgd-v2", model, unfused, "torch-no-master")
    fused = step.compose(model, optim.SGD(model.parameters()), master_dtype=None)
    fused.load_state_dict(unfused.state_dict())
    expected = train(twin, optim.SGD(twin.parameters(), **OPTIONS[optim.SGD]), range(2)).state[twin[0]]
    assert torch.equal(fused.state[model[0]]["momentum_buffer"], expected["momentum_buffer"].float())
