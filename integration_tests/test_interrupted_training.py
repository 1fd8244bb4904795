"""`gradkit train` when a rank is killed or the user interrupts it."""

import os
import signal
import socket
import sys
from pathlib import Path

import pytest
import torch

from gradkit.step import load_checkpoint
from gradkit.tools.train.byte_gpt import ByteGPT
from testing.command import (
    GRADKIT,
    SMALL,
    SMALL_FLAGS,
    logged,
    ranks_of,
    started,
    train_on_rank,
    wait_for_step,
)

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(sys.platform != "linux", reason="it finds the ranks in /proc"),
]


def weights(model):
    return torch.cat([parameter.detach().flatten() for parameter in model.parameters()])


def saved_weights(path):
    model = ByteGPT(SMALL["context"]).bfloat16()
    load_checkpoint(path, model, None)
    return weights(model)


def test_torchrun_restarts_end_with_the_undisturbed_weights(ranks, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--max-restarts=1"]
    torchrun += ["--master-addr=127.0.0.1", f"--master-port={port}", "-m", "gradkit.tools"]
    log, folder = tmp_path / "log", tmp_path / "restarted"
    flags = ["--steps=30", "--save-every=5", f"--save={folder}", f"--resume={folder}", f"--metrics={log}"]
    with started([*torchrun, "train", *SMALL_FLAGS, *flags]) as process:
        wait_for_step(process, log, 7)
        os.kill(ranks_of(process)[-1], signal.SIGKILL)
        output, errors = process.communicate(timeout=240)
    assert (process.returncode, "Resuming after step" in output) == (0, True), errors
    ranks(2, train_on_rank, steps=30, save=tmp_path / "undisturbed")
    assert torch.equal(saved_weights(folder), saved_weights(tmp_path / "undisturbed"))


def test_a_run_killed_on_three_ranks_continues_on_two(ranks, tmp_path):
    folder, flags = tmp_path / "checkpoint", ["--ranks=3", "--steps=1000", "--save-every=10", *SMALL_FLAGS]
    with started(
        [*GRADKIT, "train", *flags, f"--save={folder}", f"--metrics={tmp_path / 'killed'}"]
    ) as process:
        wait_for_step(process, tmp_path / "killed", 12)
        os.kill(ranks_of(process)[1], signal.SIGKILL)
        errors = process.communicate(timeout=60)[1]
    assert (process.returncode, "failed" in errors) == (1, True), errors
    steps = max(logged(tmp_path / "killed")) + 10
    ranks(2, train_on_rank, steps=steps, resume=folder, metrics=tmp_path / "resumed")
    ranks(3, train_on_rank, steps=steps, metrics=tmp_path / "undisturbed")
    resumed, undisturbed = logged(tmp_path / "resumed"), logged(tmp_path / "undisturbed")
    assert min(resumed) in range(11, steps, 10)
    for step, record in resumed.items():
        assert record["loss"] == pytest.approx(undisturbed[step]["loss"], abs=0.01), step


KILLED_LAST = """
import os, signal, time
import torch.distributed as dist
from gradkit.core import StateError
from gradkit.tools.choices import Device
from gradkit.tools.launch import run_on_ranks

def main(device):
    signal.signal(signal.SIGTERM, lambda *_: os.kill(os.getpid(), signal.SIGKILL))
    dist.barrier()
    if dist.get_rank() == 0:
        raise StateError("Connection closed by peer")
    time.sleep(60)

if __name__ == "__main__":
    run_on_ranks(main, 2, Device.cpu)
"""


def test_a_killed_rank_is_named_even_if_another_exits_first(tmp_path):
    (tmp_path / "script.py").write_text(KILLED_LAST)
    with started([sys.executable, tmp_path / "script.py"]) as process:
        errors = process.communicate(timeout=60)[1]
    assert "Rank 1 failed: signal 9" in errors.splitlines()[-1], errors


def test_ctrl_c_ends_every_rank(tmp_path):
    with started(
        [*GRADKIT, "train", "--steps=100000", *SMALL_FLAGS, f"--metrics={tmp_path / 'log'}"]
    ) as process:
        wait_for_step(process, tmp_path / "log", 2)
        pids = ranks_of(process)
        process.send_signal(signal.SIGINT)
        errors = process.communicate(timeout=30)[1]
    assert (process.returncode, "Traceback" in errors) == (130, False), errors
    assert (len(pids), [pid for pid in pids if Path(f"/proc/{pid}").exists()]) == (2, [])
