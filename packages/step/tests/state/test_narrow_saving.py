"""Narrow state through state dicts, gradkit's checkpoints and torch's: small, exact, and in any format."""

import functools
import io
import itertools
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.api import CheckpointException
from torch.distributed.checkpoint.state_dict import StateDictOptions

from gradkit.core import GradkitError
from gradkit.step import async_save_checkpoint, load_checkpoint, save_checkpoint
from testing.buffers import world_size
from testing.checkpoints import assert_identical, reloaded
from testing.marks import slow_except
from testing.narrow import BF16, FP16, FP32, INT8, INT16
from testing.resumable import FLAT, narrow_run

FIXTURES = Path(__file__).parents[1] / "fixtures"
FORMATS = [(FP32, FP32), (INT16, BF16), (INT8, INT8), (None, INT8)]
FIRST, REST = range(3), range(3, 5)
FULL = StateDictOptions(full_state_dict=True)


def through_checkpoint(run, folder):
    async_save_checkpoint(folder, run.model, run.optimizer).result()
    return lambda other: load_checkpoint(folder, other.model, other.optimizer)


def through_dict(run, saved):
    model, saved = dict(zip(run.model.state_dict(), run.weights(), strict=True)), reloaded(saved)

    def load(other):
        torch.distributed.checkpoint.state_dict.set_model_state_dict(other.model, dict(model), options=FULL)
        other.optimizer.load_state_dict(saved)

    return load


def through_whole_dict(run, folder):
    return through_dict(run, run.saved())


def through_own_dict(run, folder):
    return through_dict(run, getattr(run.optimizer, "shard_state_dict", run.optimizer.state_dict)())


def through_torch(run, folder, options=None):
    dcp.save(run.torchs_dicts(options), checkpoint_id=folder)

    def load(other):
        dcp.load(dicts := other.torchs_dicts(options), checkpoint_id=folder)
        other.set_torchs_dicts(dicts, options)

    return load


def through_torch_flat(run, folder):
    return through_torch(run, folder, FLAT)


def through_torch_full(run, folder):
    dicts = reloaded(run.torchs_dicts(FULL))
    return lambda other: other.set_torchs_dicts(reloaded(dicts), FULL)


RESHARDING = [through_checkpoint, through_whole_dict, through_torch, through_torch_flat, through_torch_full]


def loaded(load, *arguments, **options):
    load(run := narrow_run(*arguments, seed=1, **options))
    return run


def resumes(paths, formats, folder):
    for path, route in itertools.product(paths, [through_own_dict, *RESHARDING]):
        run = narrow_run(path, *formats).train(FIRST)
        again = loaded(route(run, folder / f"{path} {route.__name__}"), path, *formats)
        assert_identical(again.train(REST).numbers(), run.train(REST).numbers(), (path, route))


@pytest.mark.parametrize(
    ("size", "paths", "formats"),
    [
        (1, ["alone", "no buffers"], FORMATS[2]),
        pytest.param(2, ["zero-2", "fsdp"], FORMATS[1], marks=pytest.mark.slow),
        pytest.param(3, ["zero-1", "tensors", "fsdp"], FORMATS[2], marks=pytest.mark.slow),
        pytest.param(4, ["hsdp", "tp columns"], FORMATS[3], marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_every_route_resumes_bit_for_bit(ranks, tmp_path, size, paths, formats):
    ranks(size, resumes, paths, formats, tmp_path)


def reshards(folder):
    expected = narrow_run("alone").train([*FIRST, *REST]).numbers()
    for route, (old, new) in itertools.product(RESHARDING, [("zero-1", "tensors"), ("all-reduce", "zero-2")]):
        load = route(narrow_run(old).train(FIRST), folder / f"{old} {route.__name__}")
        assert_identical(loaded(load, new).train(REST).numbers(), expected, (old, route))
    for route, (old, new) in itertools.product(RESHARDING[:2], [("zero-1", "fsdp"), ("fsdp", "zero-2")]):
        run = narrow_run(old).train(FIRST)
        assert_converted(
            loaded(route(run, folder / "sliced"), new).numbers(), run.numbers(), INT8, INT8, exact=[4]
        )
    for route in RESHARDING[2:]:  # which need the same memory order on both sides
        run = narrow_run("fsdp", shapes=[(130,), (9, 40), (5, 256)]).train(FIRST)
        again = loaded(route(run, folder / route.__name__), "zero-1", shapes=[(130,), (9, 40), (5, 256)])
        assert_converted(again.numbers(), run.numbers(), INT8, INT8, exact=[2])


@pytest.mark.slow
def test_buffer_paths_reshard_bit_for_bit_and_slices_to_the_nearest_code(ranks, tmp_path):
    ranks(3, reshards, tmp_path)


def saves(path, folder):
    run = narrow_run(path).train(FIRST)
    through_checkpoint(run, folder / "ours"), through_torch(run, folder / "torch")
    return run.numbers()


def loads(path, folder):
    ours, theirs = narrow_run(path, seed=1), narrow_run(path, seed=1)
    load_checkpoint(folder / "ours", ours.model, ours.optimizer)
    dcp.load(dicts := theirs.torchs_dicts(), checkpoint_id=folder / "torch")
    return ours.numbers(), theirs.set_torchs_dicts(dicts).numbers()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("old", "new", "exact"),
    [("zero-1", "zero-2", range(6)), ("fsdp", "fsdp", [4]), ("tp columns", "fsdp", [4])],
)
def test_other_numbers_of_ranks(ranks, tmp_path, old, new, exact):
    expected = ranks(4, saves, old, tmp_path)[0]
    for found in ranks(3, loads, new, tmp_path)[0]:
        assert_converted(found, expected, INT8, INT8, exact)


def assert_converted(found, expected, master, moment, exact=()):
    """To within half of the new format's last place."""
    for index, (ours, theirs) in enumerate(zip(found, expected, strict=True)):
        for name, values in theirs.items():
            share = {FP32: 2**-23, INT16: 2**-23, INT8: 2**-15, None: 2**-8}[master]
            room = share * values.abs() * (name == "weight")
            if name.startswith("exp"):
                room = {FP32: 1e-7, BF16: 2**-8, INT8: 0.008}[moment] * (
                    values.abs().max() if moment == INT8 else values.abs()
                )
            assert ((ours[name] - values).abs() <= room * (index not in exact)).all(), (index, name)


def converts(path, folder):
    for old, route in itertools.product(FORMATS, RESHARDING[:2]):
        run = narrow_run(path, *old).train(FIRST)
        load, expected = route(run, folder), run.numbers()
        for new in FORMATS:
            again = loaded(load, path, *new)
            assert_converted(again.numbers(), expected, *new)
            assert_identical(again.weights(), run.weights())
            group, fresh = again.optimizer.param_groups[0], narrow_run(path, *new).train([0])
            assert (group["master_dtype"], group["moment_dtype"]) == new
            assert again.formats() <= fresh.formats() == again.train([3]).formats()


@pytest.mark.parametrize(("size", "path"), [(1, "alone"), pytest.param(2, "zero-1", marks=pytest.mark.slow)])
def test_any_format_loads_into_any_other_which_keeps_its_own(ranks, tmp_path, size, path):
    ranks(size, converts, path, tmp_path)


def exchanges_with_torch(path, folder):
    for formats, route in itertools.product(FORMATS[1:3], RESHARDING[:2]):
        run = narrow_run(path, *formats).train(FIRST)
        torchs = loaded(route(run, folder), "torch", dtype=FP32)
        assert not torchs.optimizer.param_groups[0].keys() & {"master_dtype", "moment_dtype"}
        has_masters = route is through_checkpoint  # a state dict gives torch only the moments
        found = [
            {**each, "weight": weight.double()}
            for each, weight in zip(torchs.numbers(), torchs.weights(), strict=True)
        ]
        assert_converted(found, run.numbers(), FP32 if has_masters else None, FP32)
        torchs.train(REST)
        expected = [
            {**each, "weight": weight.double()}
            for each, weight in zip(torchs.numbers(), torchs.weights(), strict=True)
        ]
        back = loaded(route(torchs, folder), path, *formats)
        assert_converted(back.numbers(), expected, formats[0] if has_masters else None, formats[1])


@pytest.mark.parametrize(("size", "path"), [(1, "alone"), pytest.param(2, "zero-1", marks=pytest.mark.slow)])
def test_it_goes_into_torchs_adamw_and_back(ranks, tmp_path, size, path):
    ranks(size, exchanges_with_torch, path, tmp_path)


def test_a_checkpoint_for_weights_of_another_dtype_keeps_the_remainder(tmp_path):
    run = narrow_run("alone", INT16, BF16).train(FIRST)
    again = loaded(through_checkpoint(run, tmp_path), "alone", INT8, BF16, dtype=FP16)
    assert_converted(again.numbers(), run.numbers(), INT8, BF16)


def sizes(path, shape, folder):
    run = narrow_run(path, shapes=[shape]).train([0])
    through_checkpoint(run, folder / "ours"), through_torch(run, folder / "torch")
    torch.save(run.optimizer.shard_state_dict(), file := io.BytesIO())
    on_disk = [sum(each.stat().st_size for each in (folder / name).rglob("*")) for name in ("ours", "torch")]
    return [size / (shape[0] * shape[1]) for size in (file.tell() * world_size(), *on_disk)]


@pytest.mark.parametrize(
    ("path", "shape"), [("zero-1", (1001, 1024)), ("fsdp", (1001, 1024)), ("fsdp", (1001, 999))]
)
def test_what_is_saved_is_as_small_as_the_state(ranks, tmp_path, path, shape):
    own, ours, torchs = ranks(2, sizes, path, shape, tmp_path)[0]
    assert own < 3.2
    assert ours < 5.2  # with the weights
    assert torchs < (5.2 if shape[1] % 64 == 0 else 13.2)


def misuses_torchs_route(path, folder):
    run, group = narrow_run(path).train(FIRST), torch.distributed.new_group()
    staged = functools.partial(dcp.async_save, process_group=group)
    for save in (dcp.save, lambda *a, **k: staged(*a, **k).result()):
        # A writer is also a stager, of another kind than the default.
        for where in (
            {"checkpoint_id": folder / "raw"},
            {"storage_writer": dcp.FileSystemWriter(folder / "raw")},
        ):
            with pytest.raises((CheckpointException, GradkitError), match="get_state_dict"):
                save({"optim": run.optimizer.state_dict()}, **where)
    dcp.async_save(run.torchs_dicts(), checkpoint_id=folder / "lean", process_group=group).result()
    dcp.load(dicts := (again := narrow_run(path, seed=1)).torchs_dicts(), checkpoint_id=folder / "lean")
    assert_identical(again.set_torchs_dicts(dicts).numbers(), run.numbers())
    with pytest.raises(CheckpointException, match="Missing key"):
        dcp.load(narrow_run(path, INT8, FP32).torchs_dicts(), checkpoint_id=folder / "lean")


@pytest.mark.parametrize("path", slow_except(["no buffers", "zero-1", "fsdp"], "zero-1"))
def test_torchs_route_never_takes_codes_for_values(ranks, tmp_path, path):
    ranks(2, misuses_torchs_route, path, tmp_path)


def test_damaged_state_is_refused_with_nothing_changed():
    run = narrow_run("alone").train(FIRST)
    before = run.numbers()
    for damage in (
        lambda own: own.pop("exp_avg.scales"),
        lambda own: own.update({"exp_avg.scales": torch.ones(2)}),
    ):
        damage((saved := reloaded(run.saved()))["state"][4])
        with pytest.raises(GradkitError, match="scales"):
            run.optimizer.load_state_dict(saved)
    assert_identical(run.numbers(), before)


def fixture_run(path, seed=0):
    return narrow_run(path, shapes=[(2, 5, 3, 3), (130,)], seed=seed)


def write(folder):
    """How the fixtures were made, on 2 ranks. Never rewrite one: add one for each new format."""
    run = fixture_run("zero-1").train(FIRST)
    save_checkpoint(folder / "checkpoint-v2-int8", run.model, run.optimizer)
    stored = {"model": run.model.state_dict(), "optimizer": run.saved(), "numbers": run.numbers()}
    if torch.distributed.get_rank() == 0:
        torch.save(stored, folder / "composed-v2-int8.pt")


def test_stored_bits_keep_their_meaning():
    stored, first, second = (
        torch.load(FIXTURES / "composed-v2-int8.pt"),
        *(fixture_run("no buffers", 1) for _ in range(2)),
    )
    load_checkpoint(FIXTURES / "checkpoint-v2-int8", first.model, first.optimizer)
    second.model.load_state_dict(stored["model"])
    second.optimizer.load_state_dict(stored["optimizer"])
    assert_identical([first.numbers(), second.numbers()], [stored["numbers"]] * 2)
