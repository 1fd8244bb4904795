"""A run that is saved and loaded goes on as if nothing had happened."""

import functools
import itertools
import json

import numpy
import pytest
import torch
from torch import nn, optim

from gradkit.grad_buffers import GradBuffers
from gradkit.step import CheckpointError, ComposedOptimizer, FusedAdamW, load_checkpoint, save_checkpoint
from testing.checkpoints import assert_identical
from testing.resumable import net_run


def save(run, path):
    save_checkpoint(path, run.model, run.optimizer, extra=run.scheduler.state_dict())
    return run


def load(run, path):
    run.scheduler.load_state_dict(load_checkpoint(path, run.model, run.optimizer))
    return run


def muon_and_adamw(groups):
    return ComposedOptimizer([{**groups[0], "optimizer_class": optim.Muon}, groups[1]], lr=0.01)


def composed(kind, **options):
    return functools.partial(ComposedOptimizer, optimizer_class=kind, lr=0.01, **options)


class Factored(optim.Optimizer):
    """Keeps sums of rows and of columns as Adafactor does, but also on DTensors, where torch's fails."""

    def __init__(self, params, lr=0.01):
        super().__init__(params, {"lr": lr})

    @torch.no_grad()
    def step(self, closure=None):
        for group in self.param_groups:
            for p in (p for p in group["params"] if p.grad is not None):
                state, squares = self.state[p], p.grad.square()
                for name, dim in (("rows", -1), ("columns", 0)):
                    sums = squares.sum(dim, keepdim=True).sqrt()  # the root leaves no sum partial
                    state[name] = state.get(name, 1) + sums
                state["count"] = state.get("count", 0) + 1
                p.sub_(group["lr"] * p.grad / state["rows"] / state["columns"] / state["count"])


def resumes_identically(folder, cases):
    for number, (path, dtype, optimizer) in enumerate(cases):
        first = save(net_run(path, 0, dtype, optimizer).train(range(3)), folder / str(number)).train(
            range(3, 5)
        )
        second = load(net_run(path, 1, dtype, optimizer), folder / str(number)).train(range(3, 5))
        assert_identical(second.outcome(), first.outcome(), (path, dtype, optimizer))


def test_the_same_set_up_resumes_bit_for_bit_on_every_path(ranks, tmp_path):
    paths = ["all-reduce", "zero-1", "zero-2", "tensors", "overlap", "fsdp", "ddp"]
    ranks(2, resumes_identically, tmp_path, [(path, torch.bfloat16, None) for path in paths])


def resumes_sharded_optimizers(folder):
    cases = [
        ("tensors", torch.bfloat16, muon_and_adamw),
        ("tensors", torch.float32, composed(optim.Adafactor)),
        ("zero-1", torch.bfloat16, composed(optim.NAdam)),
        ("fsdp", torch.float32, Factored),
        ("fsdp", torch.float32, optim.AdamW),
    ]
    resumes_identically(folder, cases)


@pytest.mark.slow
def test_any_optimizer_resumes_bit_for_bit_on_shards(ranks, tmp_path):
    ranks(2, resumes_sharded_optimizers, tmp_path)


@pytest.mark.slow
def test_any_optimizer_resumes_bit_for_bit_in_one_process(tmp_path):
    optimizers = [
        FusedAdamW,
        functools.partial(FusedAdamW, lr=torch.tensor(0.01), amsgrad=True),
        functools.partial(optim.SGD, momentum=0.9),
        optim.SGD,
        optim.Adafactor,
        optim.Adagrad,
        optim.ASGD,
        optim.NAdam,  # whose fp32 scalar torch's own load rounds to the weights' dtype
        composed(optim.SGD, momentum=0.9),
    ]
    resumes_identically(tmp_path, [("no buffers", torch.bfloat16, optimizer) for optimizer in optimizers])


def save_each(folder, paths, dtype=torch.bfloat16, optimizer=None):
    return {
        path: save(net_run(path, 0, dtype, optimizer).train(range(3)), folder / path).outcome()
        for path in paths
    }


def load_each(folder, saved, paths, dtype=torch.bfloat16, optimizer=None):
    for (source, expected), path in itertools.product(saved.items(), paths):
        run = load(net_run(path, 1, dtype, optimizer), folder / source)
        assert_identical(run.outcome(), expected, f"from {source} to {path}")
        run.train([3])


@pytest.mark.slow
def test_any_rank_count_path_and_bucket_size_loads_any_other(ranks, tmp_path):
    saved = ranks(3, save_each, tmp_path, ["zero-1, small buckets", "tensors", "fsdp"])[0]
    saved |= ranks(4, save_each, tmp_path, ["hsdp, zero-2"])[0] | save_each(tmp_path, ["no buffers"])
    ranks(2, load_each, tmp_path, saved, ["zero-2", "fsdp"])
    ranks(3, load_each, tmp_path, {"hsdp, zero-2": saved["hsdp, zero-2"]}, ["tensors", "ddp", "overlap"])
    load_each(tmp_path, saved, ["no buffers"])


@pytest.mark.parametrize(
    ("name", "paths"),
    [
        ("Muon", ["tensors"]),
        pytest.param("Adafactor", ["tensors"], marks=pytest.mark.slow),
        pytest.param("factored", ["tensors", "fsdp"], marks=pytest.mark.slow),
    ],
)
def test_state_of_whole_tensors_moves_to_their_new_owners(ranks, tmp_path, name, paths):
    saved = ranks(3, with_optimizer, name, "save_each", tmp_path, paths)[0]
    ranks(2, with_optimizer, name, "load_each", tmp_path, saved, paths)
    with_optimizer(name, "load_each", tmp_path, saved, ["no buffers"])


def with_optimizer(name, function, *arguments):
    makers = {"Muon": muon_and_adamw, "Adafactor": composed(optim.Adafactor), "factored": composed(Factored)}
    return globals()[function](*arguments, torch.float32, makers[name])


def five_elements(path, action):
    model = nn.ParameterDict({"w": torch.arange(5.0) * (action != "load")})
    if action == "reference":
        optimizer = optim.AdamW(model.parameters(), lr=0.1)
    else:
        GradBuffers(model, shard="dp")
        optimizer = ComposedOptimizer(model, lr=0.1)

    def step(scale):
        optimizer.zero_grad()
        (model["w"] * torch.tensor([1.0, -2.0, 3.0, -4.0, 5.0]) ** scale).sum().backward()
        optimizer.step()

    if action == "load":
        load_checkpoint(path, model, optimizer)
    else:
        step(1)
    if action == "save":
        save_checkpoint(path, model, optimizer)
    step(2)
    return model["w"].detach().clone()


def test_five_elements_saved_on_two_ranks_take_the_same_next_step_on_three(ranks, tmp_path):
    expected = ranks(2, five_elements, tmp_path, "save")[0]
    torch.testing.assert_close(expected, five_elements(None, "reference"))
    assert_identical(ranks(3, five_elements, tmp_path, "load"), [expected] * 3)


def save_and_load_a_large_weight(path):
    model = nn.Linear(300, 300, bias=False)
    GradBuffers(model, shard="dp")
    optimizer = ComposedOptimizer(model)
    model(torch.randn(4, 300)).square().sum().backward()
    optimizer.step()
    save_checkpoint(path, model, optimizer)
    load_checkpoint(path, model, optimizer)
    return optimizer.state[model.weight]["exp_avg"].untyped_storage().nbytes()


def test_each_element_is_written_once_and_no_rank_holds_all_the_state(ranks, tmp_path):
    weight = 300 * 300 * 4
    assert max(ranks(3, save_and_load_a_large_weight, tmp_path)) < 0.4 * weight
    sizes = sorted(file.stat().st_size for file in tmp_path.glob("*/*.distcp"))
    assert 3 * weight < sum(sizes) < 3.2 * weight
    assert len(sizes) == 3
    assert sizes[1] < 0.8 * weight  # a third of two moments. The largest file has the weight too.


def load_in_mid_step(folder):
    for path in ("int8", "overlap", "no buffers"):
        save(net_run(path).train(range(2)), folder / path)
        fresh = load(net_run(path, seed=1), folder / path)
        used = net_run(path, seed=2).train(range(5, 8))
        if path != "overlap":  # whose weights are still on their way
            used.backward(9)
        load(used, folder / path)
        assert_identical(used.train([2, 3]).outcome(), fresh.train([2, 3]).outcome(), path)


def test_a_load_leaves_no_trace_of_gradients_residuals_or_gathers(ranks, tmp_path):
    ranks(2, load_in_mid_step, tmp_path)


def test_state_that_the_checkpoint_does_not_have_is_dropped(tmp_path):
    expected = save(net_run(), tmp_path).outcome()
    assert expected["state"] == {}
    assert_identical(load(net_run(seed=1).train(range(2)), tmp_path).outcome(), expected)


def test_a_job_can_switch_between_torchs_adamw_and_gradkits(tmp_path):
    makers = [functools.partial(kind, lr=0.01) for kind in (optim.AdamW, FusedAdamW, ComposedOptimizer)]
    for saver, loader in itertools.permutations(makers, 2):
        first = save(net_run(optimizer=saver).train(range(3)), tmp_path).train([3, 4])
        second = load(net_run(seed=1, optimizer=loader), tmp_path).train([3, 4])
        found, expected = second.outcome(), first.outcome()
        for outcome in (found, expected):  # each class has further options of its own
            outcome["groups"] = [(group["lr"], group["initial_lr"]) for group in outcome["groups"]]
        torch.testing.assert_close(found, expected)


def test_masters_and_wide_weights_turn_into_each_other(tmp_path):
    narrow = save(net_run(dtype=torch.bfloat16).train(range(3)), tmp_path)
    master = narrow.optimizer.state[narrow.net.embed.weight]["master"]
    assert not torch.equal(master, narrow.net.embed.weight.float())
    wide = save(load(net_run(seed=1), tmp_path), tmp_path)
    assert torch.equal(wide.net.embed.weight, master)
    again = load(net_run(seed=2, dtype=torch.bfloat16), tmp_path)
    assert torch.equal(again.optimizer.state[again.net.embed.weight]["master"], master)


def test_only_the_weights_load_without_an_optimizer_and_wrappers_leave_no_prefix(tmp_path):
    run = net_run().train(range(2))
    save_checkpoint(tmp_path, torch.compile(run.net), run.optimizer, extra={"step": 2})
    entries = json.loads(next(tmp_path.glob("*/index.json")).read_text())["entries"]
    assert {key for key in entries if key.startswith("model.")} == {
        f"model.{k}" for k in run.net.state_dict()
    }
    other = net_run(seed=1, optimizer=composed(optim.SGD))
    assert load_checkpoint(tmp_path, other.net, None) == {"step": 2}
    assert_identical(other.outcome()["model"], run.outcome()["model"])


def test_a_scheduler_that_sets_the_rate_after_a_load_is_obeyed(tmp_path):
    model = nn.ParameterDict({"w": torch.ones(1)})
    optimizer = ComposedOptimizer(model, optim.SGD, lr=1.0)
    optimizer.param_groups[0]["lr"] = numpy.float64(0.25)
    save_checkpoint(tmp_path, model, optimizer)
    optimizer = ComposedOptimizer(model, optim.SGD, lr=1.0)
    load_checkpoint(tmp_path, model, optimizer)
    optim.lr_scheduler.LambdaLR(optimizer, lambda _: 2.0)
    model["w"].sum().backward()
    optimizer.step()
    assert model["w"].item() == 0.5


@pytest.mark.parametrize(
    "several", [list, lambda pair: dict(zip("ab", pair, strict=True))], ids=["list", "dict"]
)
def test_several_models_and_optimizers_with_the_same_names(tmp_path, several):
    saved = [net_run(seed=0).train(range(2)), net_run(seed=1, optimizer=optim.Adafactor).train(range(3))]
    loaded = [net_run(seed=2), net_run(seed=3, optimizer=optim.Adafactor)]
    for call, runs in ((save_checkpoint, saved), (load_checkpoint, loaded)):
        call(tmp_path, several([run.net for run in runs]), several([run.optimizer for run in runs]))
    assert_identical([run.outcome() for run in loaded], [run.outcome() for run in saved])


def test_a_dict_may_leave_out_models_and_a_list_may_not(tmp_path):
    a, b, other = net_run(seed=0).train([0]), net_run(seed=1).train([1]), net_run(seed=2)
    save_checkpoint(tmp_path, {"a": a.net, "b": b.net}, [a.optimizer, b.optimizer])
    load_checkpoint(tmp_path, {"b": other.net}, other.optimizer)
    assert_identical(other.outcome(), b.outcome())
    with pytest.raises(CheckpointError, match=r"No rank's model has model\.a\."):
        load_checkpoint(tmp_path, [nn.ModuleDict({"b": other.net})], None)


def test_two_optimizers_of_one_weight_keep_their_own_state(tmp_path):
    def build():
        model = nn.Linear(2, 1, bias=False)
        return model, [optim.SGD(model.parameters(), momentum=0.5) for _ in range(2)]

    model, optimizers = build()
    for value, optimizer in enumerate(optimizers):
        model.weight.grad = torch.full((1, 2), value + 1.0)
        optimizer.step()
    save_checkpoint(tmp_path, model, optimizers)
    model, optimizers = build()
    load_checkpoint(tmp_path, model, optimizers)
    assert [each.state[model.weight]["momentum_buffer"].tolist() for each in optimizers] == [
        [[1, 1]],
        [[2, 2]],
    ]


def test_odd_tensors_come_back_as_they_were(tmp_path):
    def build(seed):
        torch.manual_seed(seed)
        model = nn.ParameterDict({"scalar": torch.randn(()), "empty": torch.ones(0, 3)})
        model["complex"], model["turned"] = torch.randn(3, dtype=torch.cfloat), torch.randn(3, 4).t()
        model.register_buffer("mask", torch.rand(9) > 0.5)
        model.register_buffer("infinite", torch.tensor([torch.inf, -0.0]) * (1 - 2 * seed))
        model.register_buffer("sparse", torch.randn(2, 2).to_sparse())
        return model, optim.NAdam(model.parameters())

    (model, optimizer), (other, other_optimizer) = build(0), build(1)
    sum(p.abs().sum() for p in model.parameters()).backward()
    optimizer.step()
    save_checkpoint(tmp_path, model, optimizer)
    load_checkpoint(tmp_path, other, other_optimizer)
    assert_identical(other.state_dict(), model.state_dict())
    assert_identical(other_optimizer.state_dict()["state"], optimizer.state_dict()["state"])
