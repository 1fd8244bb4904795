"""What all commands share: help, and one line for a mistake of usage, endless input or full output."""

import socket
import subprocess
import sys

import pytest

from testing.command import GRADKIT, SMALL_FLAGS, gradkit, started

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="uses Linux's devices")

TRAIN = " ".join(["train --ranks=1 --steps=1", *SMALL_FLAGS])
KERNELS = "bench kernels --device=cpu --size=8 --only=scale --repeats=2"
HUGE = 10**30


@pytest.mark.parametrize(
    ("command", "message"),
    [
        (f"{TRAIN} --text=/dev/zero", "NUL bytes"),
        (f"{TRAIN} --text=/dev/urandom --encoding=utf-8", "not utf-8"),
        (f"{TRAIN} --text=/dev/zero --encoding=hex", "Unknown encoding"),
        (f"{TRAIN} --text=/", "Is a directory"),
        (f"{TRAIN} --metrics=/dev/full", "No space left"),
        (f"{TRAIN} --context={10**10}", "smaller --context"),
        (f"{TRAIN} --context={HUGE}", "smaller --context"),
        (f"{TRAIN} --batch={HUGE}", "smaller --batch"),
        (f"{TRAIN} --encoding=cp1252", "Pass --text"),
        (f"{TRAIN} --lr=inf", "finite --lr"),
        (f"{TRAIN} --ranks={10**9}", "fewer --ranks"),
        (f"{KERNELS} --json=/dev/full", "No space left"),
        (f"{KERNELS} --json=/proc/out.json", "Cannot write"),
        (f"{KERNELS} --json={'x' * 300}", "too long"),
        (f"{KERNELS} --size={10**15}x1", "out of memory"),
        (f"{KERNELS} --size={10**17}G", "out of memory"),
        (f"{KERNELS} --size={HUGE}", "Cannot read the size"),
        ("bench collectives --json=/dev/full", "No space left"),
        ("bench step --ranks=1 --model=tiny --model=huge", "Unknown model"),
        ("bench checkpoint --ranks=1 --model=tiny --model=huge", "Unknown model"),
        (f"{KERNELS} --backend=builtins:range", "takes no arguments"),
        ("plan --device-memory=1e308", "finite"),
        ("plan --frozen=a{99999999999}", "not a regular expression"),
        ("plan --frozen=[[:digit:]]", "not a regular expression"),
        ("bench step --json=/dev/full", "No space left"),
        ("bench checkpoint --folder=/dev/full", "another --folder"),
        ("bench checkpoint --ranks=1 --model=llama3-70b", "out of memory"),
        ("bench overhead --model=tiny --json=/dev/full", "No space left"),
        (f"bench overhead --tensors={HUGE}", "out of memory"),
        (f"bench overhead --elements={HUGE}", "out of memory"),
    ],
    ids=lambda text: text[-40:],
)
def test_one_line_and_no_results(command, message):
    status, output, errors = gradkit(*command.split())
    assert (status, errors.count("\n")) == (1, 1), errors
    assert message in errors
    assert "spread" not in output
    assert "step 1" not in output


@pytest.mark.parametrize(
    "command",
    ["train --steps", "bench kernels --threads", "bench step --microbatches", "bench overhead --as-rank-of"],
)
def test_counts_have_a_largest_value(command):
    status, _, errors = gradkit(*command.split(), HUGE)
    assert (status, "Invalid value" in errors) == (2, True)


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("plan --modle=tiny", "--modle"),
        ("plan --model", "--model"),
        ("plan --backend=mpi", "gloo"),
        ("train --lr=-1", "--lr"),
        ("train --steps=1.5", "--steps"),
        ("bench kernels --repeats=1", "--repeats"),
        ("bench everything", "everything"),
        ("doctor now", "now"),
    ],
)
def test_a_mistake_of_usage_gets_one_line(command, cause):
    status, output, errors = gradkit(*command.split())
    assert (status, output, errors.count("\n")) == (2, "", 1)
    assert (cause in errors, "--help" in errors) == (True, True)


@pytest.mark.parametrize("command", ["", "bench", "--help"])
def test_help_is_still_whole(command):
    _, output, errors = gradkit(*command.split())
    assert ("Usage" in output, errors.strip()) == (True, "")


@pytest.mark.parametrize("flag", ["--text", "--resume", "--model", "--wire"])
def test_a_name_cannot_break_the_line(flag):
    errors = gradkit(*TRAIN.split(), flag, "[bold]a\nb\x1b[2J\u2028\udcff")[2]
    assert errors.removesuffix("\n").isprintable()
    assert "[bold]a" in errors


def test_a_link_to_nowhere_is_found_before_the_work(tmp_path):
    (tmp_path / "link").symlink_to(tmp_path / "gone/out.json")
    status, output, errors = gradkit(*KERNELS.split(), "--json", tmp_path / "link")
    assert (status, output, errors.count("\n")) == (1, "", 1)


@pytest.mark.slow
@pytest.mark.parametrize("flag", ["--stpes=1", "--metrics=/dev/full"], ids=["on every rank", "on the first"])
def test_under_torchrun_the_line_comes_once(tmp_path, flag):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    torchrun = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--nproc-per-node=2",
        "--master-addr=127.0.0.1",
    ]
    torchrun += [f"--master-port={port}", f"--log-dir={tmp_path}", "--redirects=2", "-m", "gradkit.tools"]
    with started([*torchrun, "train", *SMALL_FLAGS, flag]) as process:
        process.communicate(timeout=120)
    errors = "".join(log.read_text() for log in tmp_path.rglob("stderr.log"))
    assert (process.returncode, errors.count("gradkit: "), "Traceback" in errors) == (1, 1, False), errors


@pytest.mark.slow
def test_output_to_a_full_disk():
    with open("/dev/full", "w") as full:
        done = subprocess.run(
            [*GRADKIT, "plan", "--model=tiny"], stdout=full, stderr=subprocess.PIPE, text=True
        )
    assert (done.returncode, done.stderr.count("\n")) == (1, 1), done.stderr
    assert "No space left" in done.stderr


@pytest.mark.slow
def test_help_and_importing_the_parts_stay_light():
    packages = "gradkit.clip, gradkit.comm_hooks, gradkit.step"
    script = "import sys, gradkit.tools.cli\nassert 'torch' not in sys.modules\n"
    script += f"import {packages}\nprint(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout
    assert not {"numba", "triton", "transformers", "lightning"} & set(loaded.split())
