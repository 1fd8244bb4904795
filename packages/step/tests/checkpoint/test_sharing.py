"""Jobs that share a folder, taking turns at every file operation in many orders."""

import errno
import fcntl
import json
import os
import random
import sys
import threading
from unittest import mock

import pytest
import torch
from torch import nn

from gradkit.step import CheckpointError, load_checkpoint, save_checkpoint

SEEDS = range(1500 if os.environ.get("GRADKIT_LONG") else 40)
OPERATIONS = {"open", "os.mkdir", "os.rename", "os.remove", "os.rmdir", "os.listdir", "fcntl.flock"}


class Job(threading.Thread):
    """Stops before each operation on the folder, until it is given a turn."""

    def __init__(self, path, function):
        super().__init__(daemon=True)
        self.path, self.function, self.has_ended = path, function, False
        self.turn, self.stopped = threading.Semaphore(0), threading.Semaphore(0)
        self.start()
        self.stopped.acquire()

    def run(self):
        try:
            self.outcome = self.function(self.path)
        except Exception as error:
            self.outcome = error
        self.has_ended = True
        self.stopped.release()

    def advance(self):
        self.turn.release()
        self.stopped.acquire()


def wait_for_a_turn(event, arguments):
    job = threading.current_thread()
    if event not in OPERATIONS or not isinstance(job, Job):
        return
    if event == "fcntl.flock" or str(job.path) in str(arguments[0]):
        job.stopped.release()
        job.turn.acquire()


def saves(value):
    return lambda path: save_checkpoint(
        path, nn.ParameterDict({"w": torch.full((3,), value)}), None, extra=value
    )


def load(path):
    model = nn.ParameterDict({"w": torch.zeros(3)})
    value = load_checkpoint(path, model, None)
    assert model["w"].tolist() == [value] * 3
    return value


def is_complete(path):
    pointer = path / "gradkit-checkpoint.json"
    generation = pointer.exists() and json.loads(pointer.read_text())["generation"]
    return bool(generation) and len(list((path / generation).glob("*"))) == 3


def races(folder, has_locks):
    sys.addaudithook(wait_for_a_turn)
    flock = fcntl.flock if has_locks else mock.Mock(side_effect=OSError(errno.ENOLCK, "No locks available"))
    with (
        mock.patch.object(fcntl, "flock", flock),
        mock.patch.object(os, "fsync"),
    ):  # syncs only cost time here
        return sum(race(folder / str(seed), random.Random(seed), seed % 2, has_locks) for seed in SEEDS)


def race(path, draws, is_saved, has_locks):
    if is_saved:
        saves(1.0)(path)
    jobs = [Job(path, function) for function in (saves(2.0), saves(3.0), load)]
    may_be_absent = not is_saved
    while running := [job for job in jobs if not job.has_ended]:
        job = draws.choice(running)
        for _ in range(draws.choice([1, 1, 2, 5, 20])):
            if not job.has_ended:
                job.advance()
                assert is_complete(path) or not is_saved
                is_saved = is_complete(path)
    *savers, loader = (job.outcome for job in jobs)
    assert loader in (1, 2, 3) or (may_be_absent and isinstance(loader, FileNotFoundError)), loader
    for error in filter(None, savers):
        assert not has_locks, error
        assert isinstance(error, CheckpointError)
        assert "Another job began a save" in str(error)
    if None in savers:
        assert savers[int(load(path)) - 2] is None
    saves(4.0)(path)
    assert len(list(path.iterdir())) == 2
    return savers.count(None)


@pytest.mark.slow
@pytest.mark.parametrize("has_locks", [True, False], ids=["locks", "no locks"])
def test_two_saves_and_a_load_always_leave_a_checkpoint(ranks, tmp_path, has_locks):
    try:
        (completed,) = ranks(1, races, tmp_path, has_locks, timeout=1200)
    finally:
        ranks.discard(1)  # an audit hook cannot be removed
    assert completed == 2 * len(SEEDS) if has_locks else len(SEEDS) <= completed < 2 * len(SEEDS)


class SavesWhenRead(nn.Module):
    """Plays a job that saves just after each time that the load has chosen a generation."""

    def __init__(self, path):
        super().__init__()
        self.w = nn.Parameter(torch.zeros(3))
        self.register_state_dict_post_hook(lambda *_: saves(2.0)(path))


def test_a_load_keeps_its_generation_or_says_that_it_cannot(tmp_path):
    saves(1.0)(tmp_path)
    assert load_checkpoint(tmp_path, SavesWhenRead(tmp_path), None) == 1
    no_locks = mock.patch.object(fcntl, "flock", side_effect=OSError(errno.ENOSYS, "Not implemented"))
    with no_locks, pytest.raises(CheckpointError, match="Another job replaced the checkpoint"):
        load_checkpoint(tmp_path, SavesWhenRead(tmp_path), None)
