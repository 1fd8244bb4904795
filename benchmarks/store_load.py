"""What a job with NCCL alone asks of its one TCPStore, at set-up and in a warm step, for Llama 3 70B.

The store is a real one, in a process of its own. The ranks are threads that run the real exchanges, each over
its own connections. From the repository's root: python -m benchmarks.store_load
"""

import argparse
import multiprocessing
import pickle
import random
import resource
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch

from gradkit.core import StateError
from gradkit.core.internal import Team, as_wire, gather_objects
from gradkit.core.transport.transport import check_ranks_agree, ranks_by_node
from gradkit.grad_buffers import GradBuffers
from gradkit.grad_buffers.buffers import store_behind
from gradkit.grad_buffers.layout.startup import all_or_none, first_difference
from gradkit.grad_buffers.reduce import agreement
from gradkit.grad_buffers.reduce.agreement import HostAgreement, Purpose
from gradkit.grad_buffers.reduce.progress import Phase, Progress
from gradkit.step.rules.muon import holdings
from gradkit.step.shards.shard import Shard
from gradkit.tools.shapes import layers_of
from testing.fake_world import fake_world
from testing.stores import Crowd, largest, serve

COLUMNS = "Requests a rank", "Most of one rank", "Bytes a rank", "Largest value", "Store's CPU time"


class Model:
    """Real ZeRO-1 buffers on the meta device, which give the messages their real contents."""

    def __init__(self, ranks: int) -> None:
        shapes = [shape for layer in layers_of("llama3-70b") for shape in layer]
        self.parameters = [torch.empty(shape, device="meta", requires_grad=True) for shape in shapes]
        with fake_world(ranks):
            store = store_behind(GradBuffers(self.parameters, shard="dp", hosts=8))
            self.buckets = len(store.buckets)
            self.matrices = [Shard(p, "a matrix") for p in self.parameters[1:-1] if p.dim() == 2]

    def muons_messages(self, team: Team) -> list[bytes]:
        """Recorded, since one process cannot also work out everyone's holdings once for each rank."""
        messages = []
        for shard in self.matrices:
            shard.team = team

        def record(_: Team, value: object) -> list[object]:
            messages.append(pickle.dumps(value))
            if len(messages) == 2:  # the last
                raise StopIteration
            return [value] * team.size

        with mock.patch.object(holdings, "gather_objects", record), suppress(StopIteration):
            holdings.everyones_holdings(team, self.matrices, None)
        return messages


class Rank:
    """The host's part of one rank's buffers."""

    def __init__(self, team: Team, model: Model) -> None:
        with all_or_none(team, []):
            pass
        with all_or_none(team, []):
            first_difference(team, [("a parameter", str(p.shape)) for p in model.parameters])
        check_ranks_agree(team, as_wire(None, torch.float32), None, ranks_by_node(team, None))
        self._progress = Progress(len(model.parameters))
        buckets: Any = [SimpleNamespace(has_unsent=False)] * model.buckets
        settings: Any = SimpleNamespace(reducing_team=team, sends_in_backward=True)
        order: Any = SimpleNamespace(matters=True, places=list, check=lambda ranks_differ: None)
        self._agreement = HostAgreement(buckets, self._progress, settings, order)

    def step(self, is_used: Callable[[int], bool], rounds: int) -> None:
        progress, hosts = self._progress, self._agreement
        assert hosts.usage is not None
        for number in range(rounds):
            if number:
                hosts.announce_round()
            progress.phase, progress.used = Phase.SENT, list(map(is_used, range(len(progress.used))))
            hosts.usage.post(progress.used)
        hosts.settle(Purpose.STEPPING, None, lambda: None)
        progress.note_settled()


STEPS: dict[str, tuple[Callable[[int], bool], int]] = {
    "A step": (lambda _: True, 1),
    "A step, one parameter never used": (bool, 1),
    "A step, each rank with a random half of the parameters": (lambda _: random.random() < 0.5, 1),
    "A step, ZeRO-2 with 4 microbatches": (lambda _: True, 4),
}


def _serve(pipe: Connection) -> None:
    store = serve()
    pipe.send(store.port)
    while pipe.recv():
        pipe.send(time.process_time())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, default=1024)
    parser.add_argument("--steps", type=int, default=5, help="how many warm ones each row averages")
    parser.add_argument("--timeout", type=float, default=300, help="in seconds, of each wait")
    arguments = parser.parse_args()
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(most_files, 3 * arguments.ranks + 256), most_files))
    sys.setswitchinterval(10)  # or each thread that waits for its turn wakes 200 times a second
    agreement.POLL_SECONDS = arguments.timeout  # likewise. These ranks would ask the store nothing on waking.
    context = multiprocessing.get_context("spawn")
    pipe, theirs = context.Pipe()
    (server := context.Process(target=_serve, args=(theirs,), daemon=True)).start()

    def cpu_seconds() -> Any:
        pipe.send(True)
        return pipe.recv()

    def measure(name: str, action: Callable[[Team], Any], times: int = 1) -> list[Any]:
        start = cpu_seconds()
        try:
            results = crowd.run(lambda team: [action(team) for _ in range(times)][-1])
        except (StateError, torch.distributed.DistError):
            print(f"| {name} | fails, with a value of {largest(crowd.requests):,} bytes |", flush=True)
            return []
        seconds, requests = (cpu_seconds() - start) / times, crowd.requests
        most = max(len(client.requests) for client in crowd.clients) / times
        each = sum(request.sent + request.received for request in requests) / times / crowd.size
        cells = f"{len(requests) / times / crowd.size:.1f} | {most:.1f} | {each:,.0f} | {largest(requests):,}"
        print(f"| {name} | {cells} | {1000 * seconds:.0f} ms |", flush=True)
        return results

    model = Model(arguments.ranks)
    with Crowd(arguments.ranks, pipe.recv(), arguments.timeout) as crowd:
        print(f"| {crowd.size:,} ranks | {' | '.join(COLUMNS)} |\n|---|{'---:|' * len(COLUMNS)}")
        ranks = measure("Set-up of the buffers", lambda team: Rank(team, model))
        for name, (is_used, rounds) in STEPS.items():

            def step(team: Team, is_used: Any = is_used, rounds: int = rounds) -> None:
                ranks[team.index].step(is_used, rounds)

            crowd.run(step)
            measure(name, step, arguments.steps)
        messages = [model.muons_messages(team) for team in crowd.run(lambda team: team)]
        measure("Set-up of Muon", lambda team: [len(gather_objects(team, m)) for m in messages[team.index]])
    pipe.send(False)
    server.join()


if __name__ == "__main__":
    main()
