"""get_state_dict, set_state_dict and torch.distributed.checkpoint, as users and torchtitan call them."""

import copy
import functools
import pickle
from multiprocessing.reduction import ForkingPickler

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import optim
from torch.distributed.checkpoint.api import CheckpointException
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_optimizer_state_dict,
    get_state_dict,
    set_optimizer_state_dict,
)

from gradkit.clip import ZClip
from gradkit.core import GradkitError
from gradkit.grad_buffers import GradBuffers
from gradkit.step import ClipAdaptive, ComposedOptimizer, FusedAdamW, LossScale, SkipNonFinite
from testing.buffers import assert_near, give, weights
from testing.checkpoints import assert_identical, rank, reloaded, without_text
from testing.collectives import record_collectives
from testing.marks import slow_except
from testing.optimizers import Counting, Lean
from testing.resumable import FLAT, SHAPES, Run, with_every_kind_of_state

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled", "ignore:Detected an existing")


def resumes(folder, paths, cases=((0, None), (3, FLAT), (5, None))):
    for path in paths:
        expected = Run(path).train(range(6)).outcome()
        for done, options in cases:
            run = Run(path).train(range(done))
            dcp.save(run.torchs_dicts(options), checkpoint_id=folder / f"{path}{done}{options is None}")
            resumed = Run(path, seed=1).load_torchs_checkpoint(
                folder / f"{path}{done}{options is None}", options
            )
            # A shard cannot be written.
            copied = copy.deepcopy if run.optimizer.gradkit_engine.is_sharded else reloaded
            from_file = Run(path, seed=1).set_torchs_dicts(copied(run.torchs_dicts(options)), options)
            for each in (run, resumed, from_file):
                assert_identical(each.train(range(done, 6)).outcome(), expected)


def test_it_resumes_bit_for_bit_in_one_process(tmp_path):
    resumes(tmp_path, ["no buffers", "all-reduce"])


@pytest.mark.parametrize("path", slow_except(["all-reduce", "zero-1", "zero-2", "tensors", "fsdp"], "zero-1"))
def test_it_resumes_bit_for_bit_on_every_path(ranks, tmp_path, path):
    ranks(2, resumes, tmp_path, [path])


@pytest.mark.slow
def test_it_resumes_bit_for_bit_on_two_axes(ranks, tmp_path):
    ranks(4, resumes, tmp_path, ["hsdp", "tp rows"], [(3, FLAT)])


def save_after_three(folder, path):
    run = Run(path).train(range(3))
    dcp.save(run.torchs_dicts(FLAT), checkpoint_id=folder)
    return run.outcome()


def loaded_on(folder, paths):
    runs = [Run(path, seed=1).load_torchs_checkpoint(folder, FLAT) for path in paths]
    for run in runs:
        run.optimizer.train()
    return [(run.outcome(), run.train(range(3, 5)).outcome()) for run in runs]


@pytest.mark.slow
def test_zeros_state_reshards(ranks, tmp_path):
    saved = ranks(3, save_after_three, tmp_path, "zero-1")[0]
    later = Run("no buffers").train(range(5)).outcome()
    results = loaded_on(tmp_path, ["no buffers"])
    results += (
        ranks(2, loaded_on, tmp_path, ["zero-2", "tensors"])[1] + ranks(4, loaded_on, tmp_path, ["hsdp"])[3]
    )
    for at_load, at_end in results:
        for number in range(4):
            assert_identical(
                {name: at_load["state"][number][name] for name in saved["state"][number]},
                saved["state"][number],
            )
        for part in ("stages", "groups"):
            assert_identical(at_load[part], saved[part])
        for number, state in later["state"].items():
            assert_near(at_end["state"][number]["master"], state["master"], 1e-6)


def through_tensor_parallelism(folder):
    saved = save_after_three(folder, "tp rows")
    loaded = Run("fsdp", seed=1).load_torchs_checkpoint(folder, FLAT).outcome()
    for number in range(4):
        assert_identical(
            {name: loaded["state"][number][name] for name in saved["state"][number]}, saved["state"][number]
        )


@pytest.mark.slow
def test_shards_of_tensor_parallel_slices_reshard(ranks, tmp_path):
    ranks(4, through_tensor_parallelism, tmp_path)


def saves_while_training(folder):
    expected, group = Run("zero-1").train(range(6)).outcome(), dist.new_group()
    cached = dcp.FileSystemWriter(folder / "cached", cache_staged_state_dict=False)
    offloaded = StateDictOptions(cpu_offload=True)
    for name, how in (
        ("default", {"checkpoint_id": folder / "default"}),
        ("cached", {"storage_writer": cached}),
    ):
        run = Run("zero-1").train(range(3))
        saving = dcp.async_save(run.torchs_dicts(offloaded), process_group=group, **how)
        run.train(range(3, 6))
        saving.result()
        assert_identical(
            Run("zero-1", seed=1).load_torchs_checkpoint(folder / name).train(range(3, 6)).outcome(), expected
        )
    # A writer in another process gets its state dict so.
    dcp.save(
        pickle.loads(ForkingPickler.dumps(Run("zero-1").train(range(3)).torchs_dicts())),
        checkpoint_id=folder / "sent",
    )
    assert_identical(
        Run("zero-1", seed=1).load_torchs_checkpoint(folder / "sent").train(range(3, 6)).outcome(), expected
    )
    dist.destroy_process_group(group)


def test_async_save_keeps_the_shards_and_the_moment_of_the_call(ranks, tmp_path):
    ranks(2, saves_while_training, tmp_path)


def stages_cut_parameters(folder):
    group = dist.new_group()
    for shape in ((300,), (30, 10)):
        model = torch.nn.ParameterList([torch.zeros(shape)])
        GradBuffers(model, shard="dp")
        optimizer, grad = ComposedOptimizer(model, betas=(0.5, 0.5)), torch.arange(300.0).view(shape)
        model[0].grad = grad.clone()
        optimizer.step()
        saved = get_optimizer_state_dict(model, optimizer)
        shard = saved["state"]["0"]["exp_avg"]
        assert 0 < shard.numel() < 300
        assert torch.equal(torch.as_tensor(shard, dtype=torch.float64), shard.double())
        for where in ({"checkpoint_id": folder}, {"storage_writer": dcp.FileSystemWriter(folder)}):
            dcp.async_save(saved, process_group=group, **where).result()
            dcp.load({"state": {"0": {"exp_avg": (whole := torch.zeros(shape))}}}, checkpoint_id=folder)
            assert torch.equal(whole, grad / 2)
    dist.destroy_process_group(group)


def test_async_save_puts_each_piece_of_a_cut_parameter_in_its_place(ranks, tmp_path):
    ranks(2, stages_cut_parameters, tmp_path)


def without_get_state_dict(folder):
    for path in ("zero-1", "tensors"):
        expected, run = Run(path).train(range(6)).outcome(), Run(path).train(range(4))
        dcp.save({"model": run.model, "optim": run.optimizer}, checkpoint_id=folder / path)
        resumed = Run(path, seed=1)
        dcp.load({"model": resumed.model, "optim": resumed.optimizer}, checkpoint_id=folder / path)
        assert_identical(resumed.train(range(4, 6)).outcome(), expected)

        run, resumed = Run(path).train(range(4)), Run(path, seed=1).train(range(4))
        dcp.save(
            {"model": run.model.state_dict(), "optim": run.optimizer.state_dict()}, checkpoint_id=folder / "d"
        )
        dicts = {"model": resumed.model.state_dict(), "optim": resumed.optimizer.state_dict()}
        dcp.load(dicts, checkpoint_id=folder / "d")
        resumed.optimizer.load_state_dict(dicts["optim"])
        assert_identical(resumed.train(range(4, 6)).outcome(), expected)


@pytest.mark.slow
def test_the_optimizer_or_its_state_dict_may_go_to_dcp_directly(ranks, tmp_path):
    ranks(2, without_get_state_dict, tmp_path)


def whole_state_dicts():
    expected = Run("zero-1").train(range(6)).outcome()
    for on_first in (False, True):
        options = StateDictOptions(full_state_dict=True, cpu_offload=on_first)
        dicts = reloaded(Run("zero-1").train(range(3)).torchs_dicts(options))
        if rank() == 0 or not on_first:
            assert dicts["optim"]["state"]["0"]["exp_avg"].shape == SHAPES[0]
        options = StateDictOptions(full_state_dict=True, broadcast_from_rank0=on_first)
        assert_identical(
            Run("zero-1", seed=1).set_torchs_dicts(dicts, options).train(range(3, 6)).outcome(), expected
        )


def test_a_full_state_dict_is_whole(ranks):
    ranks(2, whole_state_dicts)


def test_the_loss_scale_survives_and_no_stage_sees_the_step_on_zeros():
    def build():
        stages = [LossScale(1024), ClipAdaptive(ZClip())]
        return (model := weights(1)), ComposedOptimizer(model, optim.SGD, stages=stages, lr=1)

    (model, optimizer), (other, resumed) = build(), build()
    for _ in range(2):
        give(model, [torch.inf])
        optimizer.step()
    set_optimizer_state_dict(other, resumed, get_optimizer_state_dict(model, optimizer))
    assert optimizer.stages[0].value == resumed.stages[0].value == 256
    assert_identical(*map(without_text, (resumed.stages[1].state_dict(), ZClip().state_dict())))
    with pytest.warns(UserWarning, match="state of the stages"):
        resumed.load_state_dict({key: optimizer.state_dict()[key] for key in ("state", "param_groups")})


def asked_in_the_middle_of_a_step():
    for kind in (FusedAdamW, optim.Rprop, optim.NAdam, Counting):
        results = []
        for asks in (False, True):
            GradBuffers(model := weights(3), shard="dp", split="tensors", overlap=False)
            optimizer = ComposedOptimizer(model, kind, lr=0.25)
            give(model, [2.0])
            if asks and rank():  # it owns nothing, and asks alone
                with record_collectives() as calls:
                    get_state_dict(model, optimizer)
                assert not calls
            if asks:
                get_state_dict(model, optimizer)
            optimizer.step()
            results.append((model[0].data, without_text(optimizer.consolidate_state_dict())))
        assert_identical(*results)
        assert (model[0] < 1).all()


def test_asking_changes_nothing_and_needs_no_other_rank(ranks):
    ranks(2, asked_in_the_middle_of_a_step)


def own_state(folder):
    optimizer = functools.partial(with_every_kind_of_state, rules=(Lean, Counting))
    build = functools.partial(Run, "zero-1", dtype=torch.float32, optimizer=optimizer)
    expected = build().train(range(6)).outcome()
    dcp.save(build().train(range(3)).torchs_dicts(FLAT), checkpoint_id=folder)
    run = build(seed=1).load_torchs_checkpoint(folder, FLAT)
    assert_identical(run.train(range(3, 6)).outcome(), expected)

    shard = run.optimizer.shard_state_dict()
    dist.all_gather_object(theirs := [None, None], {key: shard[key] for key in ("state", "param_groups")})
    with pytest.raises(GradkitError, match="updates another one"):
        run.optimizer.load_state_dict(theirs[1 - rank()])

    GradBuffers(model := weights(300), shard="dp")
    with pytest.raises(CheckpointException, match="belongs to each rank's own shard"):
        dcp.save(
            get_optimizer_state_dict(model, ComposedOptimizer(model, Lean, table=True)), checkpoint_id=folder
        )


def test_another_optimizers_state_resumes_or_is_refused_at_the_save(ranks, tmp_path):
    ranks(2, own_state, tmp_path)


@pytest.mark.parametrize("stages", [[], [SkipNonFinite()]])
def test_a_checkpoint_of_torchs_adamw_loads(stages, tmp_path):
    """It has the keys that gradkit's own first release gave to get_state_dict."""
    model, other = weights(3), weights(3)
    plain, composed = (
        optim.AdamW(model.parameters(), lr=0.5),
        ComposedOptimizer(other.parameters(), stages=stages),
    )
    give(model, [1.0])
    plain.step()
    dcp.save(get_optimizer_state_dict(model, plain), checkpoint_id=tmp_path)
    planner = dcp.DefaultLoadPlanner(allow_partial_load=bool(stages))
    dcp.load(saved := get_optimizer_state_dict(other, composed), checkpoint_id=tmp_path, planner=planner)
    set_optimizer_state_dict(other, composed, saved)
    assert_identical(composed.state[other[0]], plain.state[model[0]])
    assert composed.param_groups[0]["lr"] == 0.5


def test_fused_adamw_alone_starts_at_its_first_step():
    optimizer = FusedAdamW((model := weights(3)).parameters())
    assert get_optimizer_state_dict(model, optimizer)["state"]["0"]["step"] == 0


def test_an_option_whose_state_dcp_did_not_read_is_refused(tmp_path):
    def loaded(**options):
        optimizer = ComposedOptimizer(model, **options)
        dcp.load(state := get_optimizer_state_dict(model, optimizer), checkpoint_id=tmp_path)
        set_optimizer_state_dict(model, optimizer, state)
        return optimizer.state[model[0]]["max_exp_avg_sq"]

    saving = ComposedOptimizer(model := weights(3), amsgrad=True)
    give(model, [2.0])
    saving.step()
    dcp.save(get_optimizer_state_dict(model, saving), checkpoint_id=tmp_path)
    with pytest.raises(GradkitError, match="amsgrad"):
        loaded()
    assert torch.equal(loaded(amsgrad=True), saving.state[model[0]]["max_exp_avg_sq"])
