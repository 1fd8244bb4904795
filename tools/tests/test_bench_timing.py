"""The figures of `gradkit bench`, on clocks whose readings are known."""

from types import SimpleNamespace

import pytest
import torch

from gradkit.tools.bench.harness import timing
from gradkit.tools.bench.harness.workload import Workload
from gradkit.tools.errors import CommandError


def test_a_ratio_is_the_median_of_a_peers_time_over_gradkits(monkeypatch):
    """On a clock that reads what each run returns. The first two rounds warm up."""
    monkeypatch.setattr(timing, "elapsed", lambda run, flush: run())
    seconds = {"gradkit": [50, 50, 1, 2, 4], "slow": [1, 1, 3, 20, 8], "fast": [1, 1, 0.5, 1, 2]}
    contenders = {name: iter(times).__next__ for name, times in seconds.items()}
    workload = Workload("a job", contenders, lambda _: 0.0, 0.0, nbytes=8 * 10**9, yardstick=lambda: 1)
    results = timing.measure(workload, torch.device("cpu"), 3)
    assert [(r.seconds, r.ratio, r.gigabytes_per_second, r.share_of_memory_limit) for r in results] == [
        (2, 1, 4, 0.5),
        (8, 3, 1, 0.125),
        (1, 0.5, 8, 1),
    ]


def test_a_gpus_time_and_pythons_are_read_apart(monkeypatch):
    """On a model of a stream, in which a launch takes the host 3 ms and the device 2."""
    now = SimpleNamespace(host=0.0, device=0.0)

    def launch(seconds, python=0.0):
        now.host += python
        now.device = max(now.device, now.host) + seconds

    class Event:
        def __init__(self, enable_timing):
            self.at = None

        def record(self):
            self.at = max(now.device, now.host)

        def query(self):
            return self.at <= now.host

        def synchronize(self):
            now.host = max(now.host, self.at)

        def elapsed_time(self, end):
            return (end.at - self.at) * 1000

    def waits():
        launch(0.002, python=0.003)
        now.host = now.device

    monkeypatch.setattr(torch.cuda, "Event", Event)
    monkeypatch.setattr(timing, "keep_gpu_busy", launch)
    monkeypatch.setattr(timing, "cache_flusher", lambda _: torch.empty(1))
    monkeypatch.setattr(timing, "time", SimpleNamespace(perf_counter=lambda: now.host))
    contenders = {"gradkit": lambda: launch(0.002, python=0.003), "waits": waits}
    workload = Workload("a job", contenders, lambda _: 0.0, 0.0, yardstick=lambda: launch(0.001))
    ours, theirs = timing.measure_apart(workload, torch.device("cuda"), 3)
    times = ours.device_seconds, ours.python_seconds, ours.seconds, ours.share_of_memory_limit
    assert times == pytest.approx((0.002, 0.003, 0.005, 0.5))
    assert (ours.is_apart, theirs.is_apart) == (True, False)

    workload.error_of = lambda _: 1.0
    with pytest.raises(CommandError, match="not timed"):
        timing.measure_apart(workload, torch.device("cuda"), 3)
