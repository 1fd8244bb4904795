"""What a load did not fill is never taken for state."""

import copy

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict

from gradkit.core import GradkitError
from gradkit.grad_buffers import GradBuffers
from gradkit.step import ComposedOptimizer, FusedAdamW, WeightEMA, compose, load_checkpoint, save_checkpoint
from testing.checkpoints import assert_identical

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")

AVERAGE = "stage.WeightEMA.0.average"


def built(kind=ComposedOptimizer, seed=0, dtype=torch.float32, zero=False, steps=0, **options):
    torch.manual_seed(seed)
    model = nn.Linear(64, 8, dtype=dtype)
    if zero:
        GradBuffers(model, shard="dp")
    return trained(model, kind(model.parameters(), lr=0.01, **options), steps)


def trained(model, optimizer, steps=1):
    for _ in range(steps):
        model(torch.linspace(-1, 2, 64, dtype=model.weight.dtype)).square().sum().backward()
        optimizer.step()
        optimizer.zero_grad()
    return model, optimizer


def save(folder, model, optimizer, without=None, options=None):
    weights, state = get_state_dict(model, optimizer, options=options)
    state = copy.deepcopy(state)
    if without:
        without(state["state"])
    dcp.save({"model": weights, "optimizer": state}, checkpoint_id=folder)


def load(folder, model, optimizer, options=None, sets=True):
    weights, state = get_state_dict(model, optimizer, options=options)
    planner = dcp.DefaultLoadPlanner(allow_partial_load=True)
    dcp.load({"model": weights, "optimizer": state}, checkpoint_id=folder, planner=planner)
    if sets:
        set_state_dict(model, optimizer, model_state_dict=weights, optim_state_dict=state, options=options)
    return model, optimizer


def into_int8_moments(folder, kind, zero=False):
    flat, on_cpu = StateDictOptions(flatten_optimizer_state_dict=True), StateDictOptions(cpu_offload=True)
    for number, options in enumerate((None, flat, on_cpu)):
        save(folder / str(number), *built(steps=3, zero=zero), options=options)
        for steps in (0, 2):
            with pytest.raises(GradkitError, match=r"and not exp_avg\.codes.*same moment_dtype"):
                load(
                    folder / str(number),
                    *built(kind, zero=zero, steps=steps, moment_dtype=torch.int8),
                    options,
                )
    loaded = load(folder / "0", *built(kind, zero=zero, moment_dtype=torch.int8), sets=False)
    with pytest.raises(GradkitError, match="filled some of the optimizer state"):
        trained(*loaded)


@pytest.mark.parametrize("kind", [ComposedOptimizer, FusedAdamW])
def test_moments_that_were_not_filled_are_refused(tmp_path, kind):
    into_int8_moments(tmp_path, kind)


def test_so_they_are_under_zero(ranks, tmp_path):
    ranks(2, into_int8_moments, tmp_path, ComposedOptimizer, zero=True)


@pytest.mark.parametrize("missing", ["step", "exp_avg", "exp_avg_sq"])
@pytest.mark.parametrize("rule", [FusedAdamW, torch.optim.Adam])
def test_any_missing_entry_of_a_rule_is_refused(tmp_path, rule, missing):
    save(tmp_path, *built(optimizer_class=rule, steps=3), without=lambda state: state["weight"].pop(missing))
    with pytest.raises(GradkitError, match=f"and not {missing}. "):
        load(tmp_path, *built(optimizer_class=rule))


@pytest.mark.parametrize("sets", [True, False])
def test_a_parameter_that_the_checkpoint_lacks_starts_afresh(tmp_path, sets):
    options = {"optimizer_class": torch.optim.SGD, "momentum": 0.9, "dampening": 0.5}
    model, optimizer = built(steps=3, **options)
    save(tmp_path, model, optimizer, without=lambda state: state.pop("bias"))
    del optimizer.state[model.bias]
    resumed, _ = trained(*load(tmp_path, *built(seed=1, **options), sets=sets))
    assert_identical(resumed.state_dict(), trained(model, optimizer)[0].state_dict())


def test_a_dampened_sgd_that_was_saved_before_its_first_step_resumes_as_torchs_does(tmp_path):
    def make(seed, fused):
        model, optimizer = built(torch.optim.SGD, seed, momentum=0.9, dampening=0.5)
        return model, compose(model, optimizer) if fused else optimizer

    def resumed(fused):
        save(tmp_path / str(fused), *make(0, fused))
        return trained(*load(tmp_path / str(fused), *make(1, fused)), steps=2)[0].weight

    torch.testing.assert_close(resumed(fused=True), torchs := resumed(fused=False))
    assert not torch.allclose(torchs, trained(*make(0, fused=False), steps=2)[0].weight)  # it loaded zeros


@pytest.mark.parametrize("steps", [0, 2])
def test_a_master_and_an_average_start_from_the_loaded_weights(tmp_path, steps):
    model, optimizer = built(steps=3)
    save(tmp_path, model, optimizer)
    narrow, resumed = load(
        tmp_path, *built(seed=1, dtype=torch.bfloat16, steps=steps, stages=[WeightEMA(1.0)])
    )
    assert resumed.state[narrow.weight].keys() == {"step", "exp_avg", "exp_avg_sq"}
    trained(narrow, resumed)
    assert_identical(resumed.state[narrow.weight][AVERAGE], model.weight.detach().bfloat16().float())


def test_what_was_loaded_in_place_is_not_copied_again(tmp_path):
    save(tmp_path, *built(steps=1))
    model, optimizer = built(steps=2)
    moment = optimizer.state[model.weight]["exp_avg"]
    load(tmp_path, model, optimizer)
    assert optimizer.state[model.weight]["exp_avg"].data_ptr() == moment.data_ptr()
    assert optimizer.state[model.weight]["step"] == 1


@pytest.mark.parametrize(
    "fill",
    [
        lambda ours, theirs: ours.data.copy_(theirs),
        lambda ours, theirs: ours.numpy().__setitem__(..., theirs.numpy()),
    ],
)
def test_writes_that_torch_does_not_count_fill_too(fill):
    _, saved = get_state_dict(*built(steps=3, stages=[WeightEMA(0.5)]))
    model, optimizer = built(stages=[WeightEMA(0.5)])
    weights, state = get_state_dict(model, optimizer)
    for name, entries in state["state"].items():
        for key, values in entries.items():
            fill(values, saved["state"][name][key])
    set_state_dict(model, optimizer, model_state_dict=weights, optim_state_dict=state)
    assert_identical(optimizer.state[model.weight], saved["state"]["weight"])


class CountsInItsGroups(torch.optim.SGD):
    def step(self, closure=None):
        for group in self.param_groups:
            group["count"] = group.get("count", 0) + 1
        super().step()


@pytest.mark.parametrize("options", [{"kind": CountsInItsGroups}, {"optimizer_class": CountsInItsGroups}])
def test_a_count_that_the_saved_groups_lack_does_not_outlast_the_load(tmp_path, options):
    model, optimizer = built(**options)
    save_checkpoint(tmp_path, model, optimizer)
    saved = copy.deepcopy(optimizer.state_dict())
    for roll_back in (
        lambda: load_checkpoint(tmp_path, model, optimizer),
        lambda: optimizer.load_state_dict(saved),
    ):
        assert trained(model, optimizer, 2)[1].param_groups[0]["count"] == 2
        roll_back()
        assert "count" not in optimizer.param_groups[0]
