"""Makes two hosts out of network namespaces and a veth pair, and runs torchrun with two ranks on each.

It checks that HSDP training there matches one host, and counts on the link what each reduce-scatter sends.
It needs Linux, iproute2 and root. The namespaces have no route to anywhere else, and are removed at the end.
"""

import argparse
import contextlib
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

LINK = "link0"
ADDRESSES = ("10.77.0.1", "10.77.0.2")
CANNOT_RUN = 77  # the status that test harnesses take for "skipped"
TWO_LEVEL_LIMIT = 0.55
JOB_SECONDS = 600


def ip(*arguments: str) -> None:
    subprocess.run(["ip", *arguments], check=True, capture_output=True, text=True)


def cannot_run(reason: str) -> None:
    print(f"two_hosts: cannot run: {reason}", file=sys.stderr)
    sys.exit(CANNOT_RUN)


@contextlib.contextmanager
def two_hosts() -> Iterator[list[str]]:
    if sys.platform != "linux" or shutil.which("ip") is None:
        cannot_run("it needs Linux with iproute2. Install that package.")
    names = [f"gradkit-{os.getpid()}-{index}" for index in range(2)]
    with contextlib.ExitStack() as made:
        try:
            for name in names:
                ip("netns", "add", name)
                made.callback(ip, "netns", "delete", name)  # which takes its end of the link along
            ip("-n", names[0], "link", "add", LINK, "type", "veth", "peer", "name", LINK, "netns", names[1])
            for name, address in zip(names, ADDRESSES, strict=True):
                ip("-n", name, "address", "add", f"{address}/24", "dev", LINK)
                ip("-n", name, "link", "set", LINK, "up")
                ip("-n", name, "link", "set", "lo", "up")
        except subprocess.CalledProcessError as error:
            cannot_run(
                f"`{' '.join(error.cmd)}` says: {error.stderr.strip()}. Run it as root, with veth available."
            )
        yield names


def torchrun(hosts: list[str], port: int, *program: str) -> None:
    """Two ranks on each of two hosts, or all four on one."""
    environment = {
        **os.environ,
        "GLOO_SOCKET_IFNAME": LINK,
        "OMP_NUM_THREADS": "1",
        "TORCH_CPP_LOG_LEVEL": "ERROR",
    }
    flags = [
        f"--nnodes={len(hosts)}",
        f"--nproc-per-node={4 // len(hosts)}",
        f"--master-addr={ADDRESSES[0]}",
        f"--master-port={port}",
    ]
    launcher = [sys.executable, "-m", "torch.distributed.run", *flags]
    agents = [
        subprocess.Popen(
            ["ip", "netns", "exec", host, *launcher, f"--node-rank={node}", *program], env=environment
        )
        for node, host in enumerate(hosts)
    ]
    try:
        if any(agent.wait(JOB_SECONDS) for agent in agents):
            sys.exit("two_hosts: a rank failed.")
    finally:
        for agent in agents:
            agent.terminate()  # torchrun then ends its ranks
            agent.wait()


def check_training(hosts: list[str], steps: int, folder: Path) -> None:
    curves = []
    for port, used in enumerate((hosts, hosts[:1]), 29601):
        log = folder / f"{port}.jsonl"
        flags = ["--device=cpu", "--path=hsdp", "--shards=2", f"--steps={steps}", f"--metrics={log}"]
        torchrun(used, port, "-m", "gradkit.tools", "train", *flags)
        curves.append([json.loads(line) for line in log.read_text().splitlines()])
    if len(curves[0]) != steps or curves[0] != curves[1]:
        sys.exit(f"two_hosts: training differs.\nTwo hosts: {curves[0]}\nOne host: {curves[1]}")
    print(f"HSDP on two hosts matches one host: {steps} losses and gradient norms are bit-identical.")


def check_traffic(hosts: list[str], megabytes: int, folder: Path) -> None:
    torchrun(hosts, 29603, __file__, f"--megabytes={megabytes}", f"--count-into={folder / 'sent.json'}")
    sent = json.loads((folder / "sent.json").read_text())
    print(f"Bytes on the link, both ways, for a reduce-scatter of {megabytes} MiB of fp32 on each rank:")
    for name, count in sent.items():
        print(f"  {name:16} {count / 2**20:8.2f} MiB  {count / sent['flat bf16']:.3f} of flat bf16")
    if sent["two-level bf16"] > TWO_LEVEL_LIMIT * sent["flat bf16"]:
        sys.exit(f"two_hosts: two levels should send at most {TWO_LEVEL_LIMIT} of the flat exchange.")


def count_on_rank(megabytes: int, out: Path) -> None:
    import torch
    import torch.distributed as dist

    from gradkit.core import Transport

    def on_link() -> int:
        dist.barrier()
        count = sum(
            int(Path(f"/sys/class/net/{LINK}/statistics/{way}_bytes").read_text()) for way in ("rx", "tx")
        )
        dist.barrier()
        return count

    dist.init_process_group("gloo")
    values, sent = torch.full((megabytes << 18,), dist.get_rank() + 1.0), {}
    for name, wire, algorithm in [
        ("native fp32", None, "native"),
        ("flat bf16", torch.bfloat16, "direct"),
        ("two-level bf16", torch.bfloat16, None),  # the default has to find the hosts itself
        ("two-level int8", torch.int8, None),
    ]:
        transport, shard = (
            Transport(None, "cpu", wire=wire, algorithm=algorithm),
            torch.zeros(len(values) // 4),
        )
        before = on_link()
        transport.reduce_scatter(shard, values).wait()
        sent[name] = on_link() - before
        torch.testing.assert_close(shard, torch.full_like(shard, 10.0))
    if dist.get_rank() == 0:
        out.write_text(json.dumps(sent))
    dist.destroy_process_group()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=20, help="of training; 0 leaves that check out")
    parser.add_argument("--megabytes", type=int, default=64)
    parser.add_argument("--count-into", type=Path, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.count_into:
        count_on_rank(arguments.megabytes, arguments.count_into)
        return
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))  # so that the clean-up runs
    with two_hosts() as hosts, tempfile.TemporaryDirectory() as folder:
        if arguments.steps:
            check_training(hosts, arguments.steps, Path(folder))
        check_traffic(hosts, arguments.megabytes, Path(folder))


if __name__ == "__main__":
    main()
