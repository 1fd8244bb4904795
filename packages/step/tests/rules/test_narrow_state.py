"""Narrow masters and moments in the step: one answer on every path, and next to fp64's."""

import functools
import itertools

import pytest
import torch

from gradkit.core import GradkitError, Mesh, set_layout
from gradkit.grad_buffers import GradBuffers
from gradkit.kernels import use_backend
from gradkit.step import ClipUnitwise, ComposedOptimizer, FusedAdamW
from testing.buffers import give, weights, world_size
from testing.checkpoints import assert_identical, rank
from testing.narrow import BF16, FP16, FP32, INT8, INT16
from testing.resumable import narrow_run
from testing.user_backend import StrictBackend

PAIRINGS = list(itertools.product([FP32, INT16, INT8, None], [FP32, BF16, INT8]))
SOME = [(INT16, BF16), (INT8, INT8), (None, INT8)]
STEPS = range(6)


@functools.cache
def exact(dtype=BF16):
    run = narrow_run("torch", dtype=dtype)
    first = run.weights()
    run.model.double()
    return first, run.train(STEPS).numbers()


def assert_follows_fp64(run, master, moment, dtype=BF16):
    start, expected = (each for each in exact(dtype))
    found = run.numbers()

    def error(name):
        ours, theirs = (torch.cat([each[name].flatten() for each in side]) for side in (found, expected))
        origin = torch.cat([weight.flatten() for weight in start]) if name == "weight" else 0
        if name == "weight" and master is None:  # it is noisy, but must go the right way on average
            return abs(torch.dot(ours - origin, theirs - origin) / (theirs - origin).square().sum() - 1)
        return (ours - theirs).norm() / (theirs - origin).norm()

    for_moments = {FP32: 2e-7, BF16: 6e-3, INT8: 2e-2}[moment]
    assert error("exp_avg") < for_moments
    assert error("exp_avg_sq") < for_moments
    assert error("weight") < for_moments + {None: 0.15, INT8: 0.03}.get(master, 2e-4)
    assert error("step") == 0


@pytest.mark.parametrize(("master", "moment"), PAIRINGS, ids=str)
def test_every_pairing_follows_fp64_in_its_bytes(master, moment):
    with use_backend("cpu" if (master, moment) in SOME else "reference"):
        run = narrow_run("alone", master, moment).train(STEPS)
    assert_follows_fp64(run, master, moment)
    stored = sum(each.untyped_storage().nbytes() for each in run.optimizer.state[run.model[4]].values())
    assert stored == 4 + 1280 * (
        (master.itemsize if master else 0) + 2 * moment.itemsize + (moment == INT8) / 8
    )


@pytest.mark.parametrize(
    ("dtype", "master", "moment"), [(FP16, INT8, INT8), (FP16, None, BF16), (FP32, INT16, INT8)]
)
def test_fp16_and_fp32_weights(dtype, master, moment):
    with use_backend("reference"):
        run = narrow_run("alone", master, moment, dtype=dtype).train(STEPS)
    assert_follows_fp64(run, master, moment, dtype)
    assert any("master" in name for name, _ in run.formats()) == (master == INT8)


@pytest.mark.slow
def test_an_int16_master_is_the_fp32_one_bit_for_bit():
    with use_backend("reference"):
        ours, theirs = (
            narrow_run("alone", master, FP32).train(range(30)).numbers() for master in (INT16, FP32)
        )
    assert_identical(ours, theirs)


def on_every_path(master, moment):
    expected = narrow_run("alone", master, moment).train([0, 1, 3]).numbers()
    for path in ["no buffers", "all-reduce", "zero-1", "zero-2", "tensors", *["hsdp"] * (world_size() == 4)]:
        run = narrow_run(path, master, moment).train([0, 1, 2, 3], poisoned=[2])
        assert_identical(run.numbers(), expected, path)
    for path in ["fsdp", *["tp columns"] * (world_size() == 4)]:
        assert_follows_fp64(narrow_run(path, master, moment).train(STEPS), master, moment)


@pytest.mark.parametrize(
    ("size", "formats"),
    [
        (2, SOME[0]),
        pytest.param(3, SOME[1], marks=pytest.mark.slow),
        pytest.param(4, SOME[1], marks=pytest.mark.slow),
        pytest.param(2, SOME[2], marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_every_buffer_path_has_one_processs_bits_and_a_skip_leaves_no_trace(ranks, size, formats):
    narrow_run("alone", *formats).train([0])  # compiled once, for all ranks
    ranks(size, on_every_path, *formats)


def test_equal_parameters_round_apart_and_a_rerun_repeats():
    def run():
        twins = weights(4096, 4096, dtype=BF16)
        optimizer = FusedAdamW(twins, 2**-9, weight_decay=0.0, master_dtype=None, moment_dtype=INT8)
        give(twins, [1.0, 1.0])
        optimizer.step()
        return torch.stack(list(twins)).detach() < 1

    moved = run()
    assert torch.corrcoef(moved.double())[0, 1].abs() < 0.06
    assert torch.equal(run(), moved)


def replicas_in_other_places():
    """Beside other numbers of experts, listed in another order, and tied between pipeline stages."""
    mesh = Mesh.create({"dp": 2})
    dense, experts, (tied,) = (
        weights(512, 512, dtype=BF16),
        weights(*[512] * (1 + rank()), dtype=BF16),
        weights(512, dtype=BF16),
    )
    for expert in experts:
        set_layout(expert, mesh, sharded="dp")
    set_layout(tied, mesh, tied="dp")
    buffers = GradBuffers(dense)
    listed = [tied, *experts, *dense] if rank() else [*reversed(dense), *experts, tied]
    optimizer = ComposedOptimizer(listed, mesh=mesh, lr=2**-9, master_dtype=None, moment_dtype=INT8)
    give([*dense, *experts, tied], [1.0] * len(listed))
    optimizer.step()
    buffers.close()
    return [weight.detach() for weight in (*dense, tied)]


def test_replicas_agree_wherever_they_stand_in_the_optimizer(ranks):
    first, second = ranks(2, replicas_in_other_places)
    assert_identical(first, second)
    assert all(len(weight.unique()) > 1 for weight in first)


def test_each_group_has_its_own_formats():
    model = weights(128, 128, 128, dtype=BF16)
    groups = [{"params": [model[0]]}, {"params": [model[1]], "master_dtype": None}]
    groups.append({"params": [model[2]], "optimizer_class": torch.optim.SGD})
    optimizer = ComposedOptimizer(groups, master_dtype=INT8, moment_dtype=INT8)
    give(model, [1.0] * 3)
    optimizer.step()
    masters = [[name for name in optimizer.state[weight] if "master" in name] for weight in model]
    assert masters == [["master.int8"], [], ["master"]]


@pytest.mark.parametrize("formats", SOME, ids=str)
def test_weights_set_from_outside_are_adopted(formats):
    run = narrow_run("no buffers", *formats, weight_decay=0.0).train(range(3))
    values = [torch.randn(weight.shape).to(BF16) * (torch.rand(weight.shape) < 0.5) for weight in run.model]
    for weight, new in zip(run.model, values, strict=True):
        weight.data.copy_(new)
    run.optimizer.param_groups[0]["lr"] = 0.0
    assert_identical(run.train([3]).weights(), values)


class Nudge:
    """Adds far less than a weight's last bit."""

    def after_update(self, shards):
        for shard in shards:
            assert shard.rule_state["exp_avg"].is_floating_point()
            shard.weight += 2**-13


def nudged(master, moment):
    with use_backend("reference"):
        run = narrow_run(
            "zero-1", master, moment, stages=[ClipUnitwise(), Nudge()], lr=0.0, shapes=[(64, 64)]
        )
        run.model[0].data.fill_(1.0)
        return run.train(range(65), poisoned=[7]).numbers()


@pytest.mark.slow
@pytest.mark.parametrize("formats", SOME, ids=str)
def test_a_stages_small_writes_add_up_on_any_number_of_ranks(ranks, formats):
    found = nudged(*formats)
    assert (found[0]["weight"].mean().item() - 1) * 2**7 == pytest.approx(
        1, abs=0.05 if formats[0] is None else 0
    )
    assert_identical(ranks(2, nudged, *formats)[1], found)


def test_a_users_back_end_is_never_given_narrow_state():
    with use_backend(StrictBackend()):
        found = narrow_run("alone").train(STEPS).numbers()
    assert_identical(found, narrow_run("alone").train(STEPS).numbers())


@pytest.mark.parametrize("build", [FusedAdamW, ComposedOptimizer])
@pytest.mark.parametrize(
    ("dtype", "options", "message"),
    [
        (FP16, {"master_dtype": INT16}, r"use torch\.int8 or torch\.float32"),
        (BF16, {"master_dtype": BF16}, "master_dtype must be one of"),
        (BF16, {"moment_dtype": "int8"}, "moment_dtype must be one of"),
        (BF16, {"moment_dtype": None}, "moment_dtype must be one of"),
        (torch.float64, {"moment_dtype": BF16}, "cannot have narrow state"),
        (torch.complex64, {"moment_dtype": INT8}, "cannot have narrow state"),
    ],
)
def test_a_pairing_that_cannot_work_is_refused(build, dtype, options, message):
    with pytest.raises(GradkitError, match=message):
        build(list(weights(3, dtype=dtype)), **options)
    optimizer = build(list(weights(3)))
    with pytest.raises(GradkitError, match=message):
        optimizer.add_param_group({"params": list(weights(3, dtype=dtype)), **options})
    assert len(optimizer.param_groups) == 1


def test_other_optimizers_refuse_formats_that_they_would_ignore():
    class Own(FusedAdamW):
        pass

    model = weights(3, dtype=BF16)
    for groups, kind, options in [
        (model, torch.optim.AdamW, {"master_dtype": INT8}),
        ([{"params": model, "moment_dtype": INT8}], torch.optim.AdamW, {}),
        (model, Own, {"master_dtype": INT8}),
        (model, lambda params, **given: FusedAdamW(params, **given), {"master_dtype": None}),
    ]:
        with pytest.raises(GradkitError, match=r"m\w+_dtype"):
            ComposedOptimizer(groups, kind, **options)


def changes_a_format(path, name, dtype):
    with use_backend("reference"):
        run = narrow_run(path).train([0])
        run.optimizer.param_groups[0][name], before = dtype, run.weights()
        if path == "alone":
            with pytest.raises(GradkitError, match=r"load_state_dict\(optimizer.state_dict\(\)\)"):
                run.train([1])
        assert_identical(run.weights(), before)
        run.optimizer.load_state_dict(run.optimizer.state_dict())
        assert_follows_fp64(run.train(STEPS[1:]), None if dtype is None else INT8, INT8)


@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        pytest.param("master_dtype", None, marks=pytest.mark.slow),
        pytest.param("moment_dtype", BF16, marks=pytest.mark.slow),
        ("moment_dtype", FP32),
    ],
)
def test_changing_a_format_under_existing_state_names_the_way_that_works(ranks, name, dtype):
    changes_a_format("alone", name, dtype)
    for path in ("zero-1", "tensors"):
        ranks(2, changes_a_format, path, name, dtype)
