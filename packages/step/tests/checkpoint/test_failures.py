"""Whatever goes wrong, every rank hears why, and checkpoint, model and optimizer stay as they were."""

import contextlib
import hashlib
import json
import os
import pickle
import resource
import shutil
import signal
import sys
import zlib
from pathlib import Path

import pytest
import torch
from torch import nn, optim

from gradkit.core import GradkitError
from gradkit.step import CheckpointError, ComposedOptimizer, LossScale, load_checkpoint, save_checkpoint
from testing.checkpoints import assert_identical, files_limited_to, rank
from testing.ranks import RankFailure
from testing.resumable import net_run

POINTER = "gradkit-checkpoint.json"


def save(path, steps=2):
    run = net_run("zero-1").train(range(steps))
    save_checkpoint(path, run.model, run.optimizer, extra=steps)
    return run.outcome()


def assert_loads(path, steps, expected):
    run = net_run(seed=1)
    assert load_checkpoint(path, run.model, run.optimizer) == steps
    assert_identical(run.outcome(), expected)


def assert_refused(path, run, match, *, is_absent=False):
    before = run.outcome()
    with pytest.raises(CheckpointError, match=match) as raised:
        load_checkpoint(path, run.model, run.optimizer)
    assert isinstance(raised.value, GradkitError)
    assert isinstance(raised.value, FileNotFoundError) == is_absent
    assert_identical(run.outcome(), before, match)


def refuses_each(cases):
    run = net_run("zero-1", seed=1).train([7])
    for path, match in cases:
        assert_refused(path, run, match)
    assert_refused(path.parent / "never saved", run, "There is no checkpoint", is_absent=True)
    run.train([8])


def flip_a_bit(file):
    content = bytearray(file.read_bytes())
    content[len(content) // 2] ^= 1
    file.write_bytes(content)


def truncate(file):
    os.truncate(file, file.stat().st_size // 2)


def test_damage_to_any_file_is_named_on_every_rank(ranks, tmp_path):
    good = tmp_path / "good"
    ranks(2, save, good)
    files = [file.relative_to(good) for file in good.rglob("*") if file.is_file()]
    assert len(files) == 5
    cases = []
    for file in files:
        for damage, cause in ((Path.unlink, "missing"), (truncate, "truncated"), (flip_a_bit, "corrupted")):
            copy = shutil.copytree(good, tmp_path / str(len(cases)))
            damage(copy / file)
            is_either = file.name == POINTER and damage is flip_a_bit  # it may spoil the index's checksum
            cases.append((copy, "damaged" if is_either else f"damaged: .*{file.name} is .*{cause}"))
    ranks(2, refuses_each, cases)


def test_a_newer_format_is_neither_loaded_nor_overwritten(tmp_path):
    save(tmp_path)
    (tmp_path / POINTER).write_text('{"format": 3}')
    assert_refused(tmp_path, net_run(), "newer format 3.*Upgrade")
    with pytest.raises(CheckpointError, match="newer format 3"):
        save(tmp_path)
    assert len(list(tmp_path.glob("*/index.json"))) == 1


def test_a_damaged_checkpoint_can_be_saved_over(tmp_path):
    save(tmp_path)
    truncate(tmp_path / POINTER)
    assert_loads(tmp_path, 3, save(tmp_path, 3))
    assert len(list(tmp_path.iterdir())) == 2


def changed(change):
    run = net_run(seed=1).train([7])
    change(run.net)
    return run


def test_a_mismatch_is_named(tmp_path):
    save(tmp_path)

    def with_stages(groups):
        return ComposedOptimizer(groups, stages=net_run().optimizer.stages)

    cases = {
        r"lacks model\.new": changed(lambda net: net.register_buffer("new", torch.ones(1))),
        r"No rank's model has model\.counter\.total": changed(lambda net: delattr(net.counter, "total")),
        r"model\.counter\.total has shape \(\) in the checkpoint and \(2,\)": changed(
            lambda net: net.counter.register_buffer("total", torch.ones(2))
        ),
        "trained with AdamW, not SGD": net_run(optimizer=optim.SGD),
        r"stages LossScale\.0, SkipNonFinite\.0": net_run(optimizer=ComposedOptimizer),
        r"No rank's optimizer takes .*conv\.bias": net_run(optimizer=lambda groups: with_stages(groups[:1])),
        "groups with different options": net_run(
            optimizer=lambda gs: with_stages(gs[0]["params"] + gs[1]["params"])
        ),
        "not in the model's state_dict": net_run(
            optimizer=lambda groups: with_stages([*groups, {"params": stray}])
        ),
    }
    for match, run in cases.items():
        assert_refused(tmp_path, run, match)
    unfrozen = net_run()
    unfrozen.optimizer.add_param_group({"params": unfrozen.net.module.bias.requires_grad_(), "initial_lr": 1})
    assert_refused(tmp_path, unfrozen, r"no state .* for model\.module\.bias")


stray = nn.Parameter(torch.ones(1))


def test_weights_that_differ_do_not_load_into_a_tied_one(tmp_path):
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    save_checkpoint(tmp_path, model, None)
    model[1].weight = model[0].weight
    with pytest.raises(CheckpointError, match=r"0\.weight and model\.1\.weight are one tensor here"):
        load_checkpoint(tmp_path, model, None)


def refuse_once(target, method):
    def refuse(*_):
        delattr(target, method)
        raise ValueError("not this one")

    setattr(target, method, refuse)


def one_rank_refuses(path):
    save(path)
    run = net_run("zero-1", seed=1).train([7])
    assert isinstance(run.optimizer.stages[0], LossScale)
    for target, method in (
        (run.net.counter, "set_extra_state"),
        (run.optimizer.stages[0], "load_state_dict"),
    ):
        if rank() == 1:
            refuse_once(target, method)
        assert_refused(path, run, r"\(rank 1\).*not this one")
    assert_identical(run.train([8]).outcome(), net_run("zero-1", seed=1).train([7, 8]).outcome())


def test_when_users_code_refuses_on_one_rank_all_put_back_what_they_had(ranks, tmp_path):
    ranks(2, one_rank_refuses, tmp_path)


class MakesFolder:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def bad_saves(path):
    run, is_last = net_run(), rank() == 1
    calls = {
        "`extra` could not be loaded without running code": (
            path,
            run.net,
            None,
            {"x": net_run if is_last else 1},
        ),
        "model takes one Module": (path, run.net.state_dict() if is_last else run.net, None, None),
        "optimizer takes one Optimizer": (path, run.net, run.scheduler if is_last else None, None),
        "no memory yet": (path, nn.Linear(1, 1, device="meta" if is_last else "cpu"), None, None),
        "Make the same call on all": (path / str(rank()), run.net, None, None),
        "Pass the path of a folder": ("s3://bucket/run", run.net, None, None),
    }
    for match, (*arguments, extra) in calls.items():
        with pytest.raises(CheckpointError, match=match):
            save_checkpoint(*arguments, extra=extra)


def test_bad_arguments_on_one_rank_raise_on_all_before_anything_is_written(ranks, tmp_path):
    ranks(2, bad_saves, tmp_path / "new")
    assert not list(tmp_path.iterdir())


def test_loading_runs_no_code(tmp_path):
    path, proof, model = tmp_path / "checkpoint", tmp_path / "ran", nn.Linear(1, 1)
    with torch.serialization.safe_globals([Position]):
        save_checkpoint(path, model, None, extra=Position())
        assert isinstance(load_checkpoint(path, model, None), Position)
    with pytest.raises(CheckpointError, match="Loading extra would run code"):
        load_checkpoint(path, model, None)

    save_checkpoint(path, model, None, extra=5)
    replace_dcp_metadata(path, pickle.dumps(MakesFolder(proof)))
    assert load_checkpoint(path, model, None) == 5
    assert not proof.exists()


class Position:
    pass


def replace_dcp_metadata(path, content):
    """With checksums to match."""
    pointer = json.loads((path / POINTER).read_text())
    folder = path / pointer["generation"]
    index = json.loads((folder / "index.json").read_text())
    index["blobs"][".metadata"] = [".metadata", 0, len(content), zlib.crc32(content)]
    (folder / ".metadata").write_bytes(content)
    (folder / "index.json").write_text(json.dumps(index))
    pointer["index_sha256"] = hashlib.sha256((folder / "index.json").read_bytes()).hexdigest()
    (path / POINTER).write_text(json.dumps(pointer))


def test_what_is_not_ours_is_never_deleted(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    for path, match in (
        (tmp_path, "not a gradkit checkpoint, and not empty"),
        (tmp_path / "notes.txt", "a file"),
    ):
        with pytest.raises(CheckpointError, match=match):
            save(path)
        assert_refused(path, net_run(), match)
    path, elsewhere = tmp_path / "runs" / "checkpoint", tmp_path / "elsewhere"
    save(path)
    (old,) = path.glob("generation-*")
    shutil.copytree(old, elsewhere)
    (path / f"generation-{'0' * 16}").symlink_to(elsewhere)
    for folder in (path, old):
        (folder / "notes.txt").write_text("mine")
    assert_loads(path, 3, save(path, 3))
    assert [file.name for file in old.iterdir()] == ["notes.txt"]
    assert (path / "notes.txt").exists()
    assert (elsewhere / "index.json").exists()


def save_on_a_full_disk(path):
    run = net_run("zero-1").train(range(3))
    for full_rank, size in ((0, 0), (1, 1000), (1, 12_000)):
        limit = files_limited_to(size) if rank() == full_rank else contextlib.nullcontext()
        with pytest.raises(CheckpointError, match=rf"\(rank {full_rank}\).*File too large"), limit:
            save_checkpoint(path, run.model, run.optimizer, extra=3)


def test_a_failed_write_leaves_the_previous_checkpoint_and_no_debris(ranks, tmp_path):
    expected = ranks(2, save, tmp_path)[0]
    before = sorted(tmp_path.rglob("*"))
    ranks(2, save_on_a_full_disk, tmp_path)
    assert sorted(tmp_path.rglob("*")) == before
    assert_loads(tmp_path, 2, expected)


def die_while_writing(path):
    run = net_run("zero-1").train(range(3))
    if rank() == 1:  # the system kills it, with its file half written
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        resource.setrlimit(resource.RLIMIT_FSIZE, (5000, 5000))
        signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
    save_checkpoint(path, run.model, run.optimizer, extra=3)


def test_a_rank_that_is_killed_while_it_writes_leaves_the_previous_checkpoint(ranks, tmp_path):
    expected = ranks(2, save, tmp_path)[0]
    with pytest.raises(RankFailure, match=r"(?s)CheckpointError.*Another rank died.*rank 1 died"):
        ranks(2, die_while_writing, tmp_path)
    assert_loads(tmp_path, 2, expected)


def killed_at_each_file_operation(folder):
    """Forks, and sends the child SIGKILL before its first file operation, then its second, and so on."""
    model = nn.ParameterDict({"w": torch.zeros(3)})
    save_checkpoint(folder / "old", model, None, extra=0)
    seen = {}
    for start in ("old", "empty"):
        for count in range(1, 200):
            path = folder / f"{start} {count}"
            if start == "old":
                shutil.copytree(folder / "old", path)
            if (child := os.fork()) == 0:
                try:
                    sys.addaudithook(kill_at(count, path))
                    save_checkpoint(path, nn.ParameterDict({"w": torch.ones(3)}), None, extra=1)
                    os._exit(0)
                finally:
                    os._exit(1)
            status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
            assert status in (0, -signal.SIGKILL)
            try:
                extra = load_checkpoint(path, model, None)
                assert model["w"].tolist() == [extra] * 3
            except FileNotFoundError:
                extra = None
            seen.setdefault(start, []).append(extra)
            save_checkpoint(path, model, None)
            assert len(list(path.iterdir())) == 2  # the next save clears the debris
            if status == 0:
                break
    return seen


def kill_at(count, path):
    def hook(event, arguments):
        nonlocal count
        if event in ("open", "os.mkdir", "os.rename", "os.remove", "os.rmdir") and str(path) in str(
            arguments[0]
        ):
            count -= 1
            if count == 0:
                os.kill(os.getpid(), signal.SIGKILL)

    return hook


@pytest.mark.slow
def test_a_kill_at_any_moment_leaves_the_old_checkpoint_or_the_new(ranks, tmp_path):
    (seen,) = ranks(1, killed_at_each_file_operation, tmp_path)
    for extras, before in ((seen["old"], 0), (seen["empty"], None)):
        switch = extras.index(1)
        assert switch > 8
        assert extras == [before] * switch + [1] * (len(extras) - switch)
