"""Makes two hosts out of network namespaces and a veth pair, and runs torchrun with two ranks on each.

It checks that HSDP training there matches one host, and counts on the link what each reduce-scatter sends.
Then it times each wire and algorithm, also with the link's rate limited, if the kernel has tbf or netem.
It needs Linux, iproute2 and root. The namespaces have no route to anywhere else, and are removed at the end.
"""

import argparse
import contextlib
import functools
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path

LINK = "link0"
ADDRESSES = ("10.77.0.1", "10.77.0.2")
CANNOT_RUN = 77  # the status that test harnesses take for "skipped"
TWO_LEVEL_LIMIT = 0.55
JOB_SECONDS = 600
# Enough to queue what TCP has in flight, so that the limit delays packets and drops none.
LIMITERS = {"tbf": "tbf rate {}mbit burst 256kb limit 64mb", "netem": "netem rate {}mbit limit 100000"}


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


def limit_link(limiter: str, megabits: int, host: str | None = None) -> bool:
    """Limits what leaves `host`, or this process's own. Says whether the kernel could. 0 lifts the limit."""
    change = ["replace", "dev", LINK, "root", *LIMITERS[limiter].format(megabits).split()]
    command = [
        "tc",
        *(["-n", host] if host else []),
        "qdisc",
        *(change if megabits else ["del", "dev", LINK, "root"]),
    ]
    return subprocess.run(command, capture_output=True).returncode == 0


def find_limiter(host: str) -> str | None:
    for limiter in LIMITERS if shutil.which("tc") else ():
        if limit_link(limiter, 1000, host) and limit_link(limiter, 0, host):
            return limiter
    return None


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


def measure_link(hosts: list[str], megabytes: int, rates: list[int], repeats: int, folder: Path) -> None:
    flags = [f"--megabytes={megabytes}", f"--repeats={repeats}", f"--measure-into={folder / 'link.json'}"]
    if limiter := find_limiter(hosts[0]):
        flags += [f"--limiter={limiter}", *(f"--rate={rate}" for rate in rates)]
    torchrun(hosts, 29603, __file__, *flags)
    measured = json.loads((folder / "link.json").read_text())
    check_traffic(measured["sent"], megabytes)
    print_times(measured["times"])
    if limiter:
        print(f"The rates are each way, limited by {limiter}.")
    else:
        print("No limited rate was timed: that needs `tc`, and a kernel with tbf or netem.")


def print_times(times: dict[str, list[dict]]) -> None:
    print("Its median time, and how many times as fast as flat fp32 that is:")
    print(" " * 18 + "".join(f"{link:>22}" for link in times))
    for row in zip(*times.values(), strict=True):
        cells = (f"{cell['seconds'] * 1e3:11.1f} ms {1 / cell['ratio']:6.2f}x" for cell in row)
        print(f"  {row[0]['contender']:16}{''.join(cells)}")


def check_traffic(sent: dict[str, int], megabytes: int) -> None:
    print(f"Bytes on the link, both ways, for a reduce-scatter of {megabytes} MiB of fp32 on each rank:")
    for name, count in sent.items():
        print(f"  {name:16} {count / 2**20:8.2f} MiB  {count / sent['flat bf16']:.3f} of flat bf16")
    if sent["two-level bf16"] > TWO_LEVEL_LIMIT * sent["flat bf16"]:
        sys.exit(f"two_hosts: two levels should send at most {TWO_LEVEL_LIMIT} of the flat exchange.")


def measure_on_rank(arguments: argparse.Namespace) -> None:
    import torch
    import torch.distributed as dist

    from gradkit.core import Transport
    from gradkit.tools.bench.harness.timing import measure
    from gradkit.tools.bench.harness.workload import Workload, relative_error

    def on_link() -> int:
        dist.barrier()
        count = sum(
            int(Path(f"/sys/class/net/{LINK}/statistics/{way}_bytes").read_text()) for way in ("rx", "tx")
        )
        dist.barrier()
        return count

    def reduce_scatter(transport: Transport) -> None:
        transport.reduce_scatter(shard, values).wait()

    def error_of(name: str) -> float:
        shard.zero_()
        runs[name]()
        return relative_error([shard], [10 * pattern.chunk(4)[dist.get_rank()].double()])

    dist.init_process_group("gloo")
    pattern = torch.rand(arguments.megabytes << 18, generator=torch.Generator().manual_seed(0))
    values, shard = pattern * (dist.get_rank() + 1), torch.zeros(len(pattern) // 4)
    wires = {"fp32": None, "bf16": torch.bfloat16, "fp16": torch.float16, "int8": torch.int8}
    ways = {f"flat {name}": (wire, "direct") for name, wire in wires.items()}
    ways |= {f"two-level {name}": (wire, "two_level") for name, wire in wires.items()}
    ways["two-level bf16"] = torch.bfloat16, None  # the default has to find the hosts itself
    ways["native fp32"] = None, "native"
    runs, sent = {}, {}
    for name, (wire, algorithm) in ways.items():
        runs[name] = functools.partial(reduce_scatter, Transport(None, "cpu", wire=wire, algorithm=algorithm))
        before = on_link()
        runs[name]()
        sent[name] = on_link() - before
    lossy = {name: 0.012 for name in runs if "fp32" not in name}  # up to three roundings of 1 in 256
    workload, times = Workload("reduce-scatter", runs, error_of, 1e-6, peer_tolerance=1e-6, lossy=lossy), {}
    for rate in [0, *arguments.rate]:
        if rate and os.environ["LOCAL_RANK"] == "0" and not limit_link(arguments.limiter, rate):
            sys.exit(f"two_hosts: {arguments.limiter} refuses {rate} Mbit/s. Pass another --rate.")
        results = measure(workload, torch.device("cpu"), arguments.repeats)
        times[f"{rate} Mbit/s" if rate else "unlimited"] = list(map(asdict, results))
    if dist.get_rank() == 0:
        arguments.measure_into.write_text(json.dumps({"sent": sent, "times": times}))
    dist.destroy_process_group()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=20, help="of training; 0 leaves that check out")
    parser.add_argument("--megabytes", type=int, default=64)
    parser.add_argument(
        "--rate",
        type=int,
        action="append",
        default=[],
        help="Mbit/s, 10000 and 1000 by default; may be repeated",
    )
    parser.add_argument("--repeats", type=int, default=5, help="timed rounds")
    parser.add_argument("--limiter", help=argparse.SUPPRESS)
    parser.add_argument("--measure-into", type=Path, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.repeats < 2 or min([arguments.megabytes, *arguments.rate]) < 1:
        parser.error("--repeats must be at least 2, and --megabytes and --rate at least 1")
    if arguments.measure_into:
        measure_on_rank(arguments)
        return
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))  # so that the clean-up runs
    with two_hosts() as hosts, tempfile.TemporaryDirectory() as folder:
        if arguments.steps:
            check_training(hosts, arguments.steps, Path(folder))
        measure_link(
            hosts, arguments.megabytes, arguments.rate or [10000, 1000], arguments.repeats, Path(folder)
        )


if __name__ == "__main__":
    main()
