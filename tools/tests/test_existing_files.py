"""No command writes over work that it was not told to replace."""

import json

import pytest

from gradkit.tools import launch
from testing.command import SMALL_FLAGS, gradkit, logged

TRAIN = ["train", "--ranks=1", "--steps=1", *SMALL_FLAGS]
BENCH = ["bench", "kernels", "--device=cpu", "--size=8", "--only=scale", "--repeats=2"]


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def refusal(folder, *arguments):
    """Its one line, once it is clear that no file has changed."""

    def files():
        return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}

    before = files()
    status, output, errors = gradkit(*arguments)
    assert (status, output, errors.count("\n")) == (1, "", 1), errors
    assert files() == before
    return errors


def test_a_checkpoint_is_replaced_only_by_the_run_that_resumes_it(tmp_path):
    assert [gradkit(*TRAIN, "--save", name)[0] for name in ("run", "other")] == [0, 0]
    assert "--resume run" in refusal(tmp_path, *TRAIN, "--save=run", "--metrics=log")
    assert "--resume run" in refusal(tmp_path, *TRAIN, "--save=run", "--resume=other")
    (tmp_path / "latest").symlink_to("run")
    assert "Resuming after step 1" in gradkit(*TRAIN, "--save=run", "--resume=latest")[1]
    (tmp_path / "run/gradkit-checkpoint.json").write_text("{")
    assert "already holds" in refusal(tmp_path, *TRAIN, "--save=run")


@pytest.mark.slow
def test_a_resume_with_a_forgotten_flag_does_not_replace_the_checkpoint(tmp_path):
    (tmp_path / "book").write_text("Call me Ishmael. " * 20)
    in_place = [*TRAIN, "--save=run", "--resume=run"]
    assert gradkit(*in_place, "--text=book", "--lr=0.01")[0] == 0
    pointer = (tmp_path / "run/gradkit-checkpoint.json").read_bytes()
    status, _, errors = gradkit(*in_place, "--steps=2")
    assert (status, errors.count("\n"), "with another --text, --lr 0.01" in errors) == (1, 1, True)
    assert (tmp_path / "run/gradkit-checkpoint.json").read_bytes() == pointer


def test_two_runs_at_once_do_not_share_a_folder(tmp_path, monkeypatch):
    refusals = []
    monkeypatch.setattr(
        launch, "run_on_ranks", lambda *_: refusals.append(refusal(tmp_path, *TRAIN, "--save=run"))
    )
    assert gradkit(*TRAIN, "--save=run")[0] == 0
    assert "Another run is saving to run" in refusals[0]


@pytest.mark.slow
def test_a_run_that_never_saved_is_not_in_the_way(tmp_path):
    assert gradkit(*TRAIN, "--save=run", "--metrics=no/such/folder")[0] == 1
    assert any((tmp_path / "run").iterdir())
    assert gradkit(*TRAIN, "--save=run")[0] == 0


@pytest.mark.parametrize(("command", "flag"), [(TRAIN, "--metrics"), (BENCH, "--json")])
def test_a_file_of_another_kind_is_left_alone(tmp_path, command, flag):
    (tmp_path / "config.json").write_text('{"model_type": "llama"}')
    assert f"another file to {flag}" in refusal(tmp_path, *command, flag, "config.json")


@pytest.mark.slow
def test_metrics_go_on_in_a_line_of_their_own(tmp_path):
    (tmp_path / "log").write_text('{"step": 7}')
    assert gradkit(*TRAIN, "--metrics=log")[0] == 0
    assert list(logged(tmp_path / "log")) == [7, 1]


def test_results_replace_earlier_results_but_not_each_other(tmp_path):
    assert [gradkit(*BENCH, "--json=out.svg", f"--threads={count}")[0] for count in (2, 1)] == [0, 0]
    assert json.loads((tmp_path / "out.svg").read_text())["machine"]["threads"] == 1
    assert "a file of its own" in refusal(tmp_path, *BENCH, "--json=out.svg", "--plot=./out.svg")
