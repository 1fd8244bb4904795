import re
import subprocess
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from gradkit.step import async_save_checkpoint, load_checkpoint
from gradkit.tools.choices import MasterName, MomentName, OptimizerName, ReductionPath, WireName
from gradkit.tools.errors import CommandError
from gradkit.tools.train import loop, saving
from gradkit.tools.train.byte_gpt import ByteGPT
from gradkit.tools.train.corpus import Corpus
from gradkit.tools.train.options import Options
from gradkit.tools.train.run import train
from testing.command import GRADKIT, SMALL, SMALL_FLAGS, gradkit, logged, slow, train_on_rank

TEXT = "Déjà vu, all over again.\n" * 20


def held_out_losses(output):
    return tuple(map(float, re.search(r"Held-out loss: (\S+) before, (\S+) after", output).groups()))


@pytest.mark.slow
def test_two_ranks_learn_on_the_numba_back_end():
    done = subprocess.run([*GRADKIT, "train", "--steps=30", *SMALL_FLAGS], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "2 ranks on cpu (gloo), zero1 path, bf16 wire. Master: fp32. Moments: fp32." in done.stdout
    assert "Kernel back end: cpu (Numba)" in done.stdout
    assert re.search(r"step 30/30 +loss \S+ +gradient norm \S+", done.stdout)
    before, after = held_out_losses(done.stdout)
    assert after < before - 1.5
    assert 0 < int(re.search(r"Optimizer side .*: (\d+)% of the time", done.stdout)[1]) < 100


def test_every_path_and_wire_follows_one_rank(ranks, tmp_path):
    ranks(1, train_on_rank, steps=6, microbatches=1, metrics=tmp_path / "one")
    expected = [record["loss"] for record in logged(tmp_path / "one").values()]
    for path, wire in zip(ReductionPath, WireName, strict=True):
        log, shards = tmp_path / path.value, 2 if path is ReductionPath.hsdp else None
        ranks(4, train_on_rank, steps=6, microbatches=1, path=path, shards=shards, wire=wire, metrics=log)
        found = [record["loss"] for record in logged(log).values()]
        assert found == pytest.approx(expected, abs=0.03 if wire is WireName.int8 else 0.005), path


@pytest.mark.slow
def test_narrow_state_follows_fp32_state_and_resumes_from_it(ranks, tmp_path):
    narrow = {"master_dtype": MasterName.int8, "moment_dtype": MomentName.int8}
    ranks(2, train_on_rank, steps=6, metrics=tmp_path / "wide")
    ranks(2, train_on_rank, steps=2, metrics=tmp_path / "narrow", save=tmp_path / "first")
    ranks(
        2,
        train_on_rank,
        steps=6,
        metrics=tmp_path / "narrow",
        resume=tmp_path / "first",
        save=tmp_path / "last",
        **narrow,
    )
    wide, found = (
        [record["loss"] for record in logged(tmp_path / name).values()] for name in ("wide", "narrow")
    )
    assert found == pytest.approx(wide, abs=0.005)
    first, last = (
        sum(each.stat().st_size for each in (tmp_path / name).rglob("*")) for name in ("first", "last")
    )
    assert last < 0.5 * first


@pytest.mark.slow
def test_compact_sums_and_offloaded_state_reach_the_library_and_follow_the_defaults(tmp_path):
    def losses(*flags):
        log = tmp_path / str(len(flags))
        status, _, errors = gradkit("train", "--ranks=1", "--steps=4", *SMALL_FLAGS, "--metrics", log, *flags)
        assert status == 0, errors
        return [record["loss"] for record in logged(log).values()]

    expected = losses()
    with (
        mock.patch.object(loop, "GradBuffers", wraps=loop.GradBuffers) as buffers,
        mock.patch.object(loop, "ComposedOptimizer", wraps=loop.ComposedOptimizer) as optimizer,
    ):
        assert losses("--compact-sums", "--offload-state") == pytest.approx(expected, abs=0.005)
    assert buffers.call_args.kwargs["compact_sums"]
    assert optimizer.call_args.kwargs["offload_state"]


@pytest.mark.slow
def test_muon_learns_alike_on_any_number_of_ranks(ranks, tmp_path):
    for size, optimizer in [(1, OptimizerName.muon), (2, OptimizerName.muon), (1, OptimizerName.adamw)]:
        ranks(
            size, train_on_rank, steps=12, optimizer=optimizer, metrics=tmp_path / f"{optimizer.value} {size}"
        )
    one, two, adamw = (
        [each["loss"] for each in logged(tmp_path / name).values()]
        for name in ("muon 1", "muon 2", "adamw 1")
    )
    assert two == pytest.approx(one, abs=0.01)
    assert two != pytest.approx(adamw, abs=0.03)
    assert two[-1] < two[0] - 0.5


def test_a_resumed_run_repeats_the_undisturbed_one(ranks, tmp_path):
    ranks(2, train_on_rank, steps=6, metrics=tmp_path / "whole")
    both = {
        "save": tmp_path / "checkpoint",
        "resume": tmp_path / "checkpoint",
        "metrics": tmp_path / "halves",
    }
    assert "starts afresh" in ranks(2, train_on_rank, steps=3, **both)[0]
    assert "Resuming after step 3" in ranks(2, train_on_rank, steps=6, **both)[0]
    assert logged(tmp_path / "halves") == logged(tmp_path / "whole")


@pytest.mark.slow
def test_a_resume_names_changed_flags_and_saves_even_with_no_steps_left(ranks, tmp_path):
    first, second = tmp_path / "first", tmp_path / "second"
    ranks(2, train_on_rank, steps=2, save=first)
    assert "with --seed 0, so" in ranks(2, train_on_rank, steps=1, resume=first, save=second, seed=1)[0]
    output = ranks(2, train_on_rank, steps=3, resume=second)[0]
    assert "Resuming after step 2" in output
    assert "will differ" not in output


def train_on_a_text_of_its_own():
    with pytest.raises(CommandError, match="Ranks 0 and 1 differ in --text"):
        train(Options(steps=1, **SMALL), TEXT + str(dist.get_rank()), torch.device("cpu"))


def test_ranks_that_read_different_texts_are_refused(ranks):
    ranks(2, train_on_a_text_of_its_own)


@pytest.mark.parametrize(
    ("content", "flags", "message"),
    [
        (None, [], "No such file"),
        (b"", [], "is empty"),
        (b" \r\n", [], "is empty"),
        (b"short", [], "too short: it has 5 tokens"),
        (TEXT.encode("cp1252"), [], "line 1 has the byte 0xe9"),
        (b"abc\0" * 500, [], "--encoding"),
        (TEXT.encode(), ["--encoding=klingon"], "Unknown encoding"),
        (TEXT.encode(), ["--microbatches=7"], "larger --batch"),
        (TEXT.encode(), ["--save-every=2"], "Pass --save"),
        (TEXT.encode(), ["--path=hsdp", "--shards=2"], "--shards"),
        (TEXT.encode(), ["--resume=no-such-checkpoint"], "no-such-checkpoint. Pass --resume"),
        (TEXT.encode(), ["--shards=2"], "--path hsdp"),
        (TEXT.encode(), ["--metrics=no/such/folder"], "Cannot write"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_input_gets_one_line(tmp_path, content, flags, message):
    if content is not None:
        (tmp_path / "text").write_bytes(content)
    status, _, errors = gradkit("train", "--ranks=1", *SMALL_FLAGS, "--text", tmp_path / "text", *flags)
    assert (status, errors.count("\n")) == (1, 1)
    assert message in errors


@pytest.mark.parametrize("name", [".", "notes", "notes/checkpoint"])
def test_a_folder_that_cannot_take_the_checkpoint_is_refused_before_training(tmp_path, name):
    (tmp_path / "notes").write_text("mine")
    status, output, errors = gradkit(
        "train", "--ranks=1", "--steps=1", *SMALL_FLAGS, "--save", tmp_path / name
    )
    assert (status, errors.count("\n"), "step 1/1" in output) == (1, 1, False)
    assert ("Could not save" in errors, "Check --save" in errors) == (True, True)


@pytest.mark.slow
def test_what_every_rank_refuses_is_said_once(tmp_path):
    (tmp_path / "text").write_text("short")
    done = subprocess.run(
        [*GRADKIT, "train", "--device=cpu", "--text", tmp_path / "text"], capture_output=True, text=True
    )
    assert (done.returncode, done.stderr.count("\n")) == (1, 1)
    assert "too short" in done.stderr


def test_held_out_tokens_are_never_trained_on():
    corpus = Corpus(torch.arange(90), context=8, seed=0)
    assert corpus.batch(1, 2000).max() == 80
    assert corpus.held_out.tolist() == [list(range(81, 90))]
    with pytest.raises(CommandError, match="too short"):
        Corpus(torch.arange(89), context=8, seed=0)


@pytest.mark.slow
def test_the_metrics_may_lie_in_the_checkpoints_folder(ranks, tmp_path):
    run = tmp_path / "run"
    flags = {"save": run, "resume": run, "metrics": run / "m.jsonl", "save_every": 1}
    ranks(2, train_on_rank, steps=4, **flags)
    assert "Resuming after step 4" in ranks(2, train_on_rank, steps=5, **flags)[0]
    ranks(2, train_on_rank, steps=5, metrics=tmp_path / "undisturbed")
    assert logged(run / "m.jsonl") == logged(tmp_path / "undisturbed")


@pytest.mark.parametrize("steps", [100, slow(5)], ids=["early", "the last"])
def test_a_save_that_fails_in_the_background_ends_the_run_with_one_line(tmp_path, monkeypatch, steps):
    def save_then_block_the_folder(path, *arguments, extra):
        if extra["step"] > 2:
            path.rename(tmp_path / "earlier")
            path.write_text("in the way")
        return async_save_checkpoint(path, *arguments, extra=extra)

    monkeypatch.setattr(saving, "async_save_checkpoint", save_then_block_the_folder)
    flags = ["--ranks=1", f"--steps={steps}", "--save-every=2", "--save", tmp_path / "run"]
    status, _, errors = gradkit("train", *SMALL_FLAGS, *flags)
    assert (status, errors.count("\n"), "That is a file" in errors) == (1, 1, True)
    assert load_checkpoint(tmp_path / "earlier", ByteGPT(SMALL["context"]), None)["step"] == 2
