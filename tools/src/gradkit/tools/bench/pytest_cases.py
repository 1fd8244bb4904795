"""The cases of a `speed_test`, and their lines in pytest's summary."""

from collections.abc import Callable, Mapping
from enum import Enum
from typing import Any, TypeVar

import pytest
import torch

from gradkit.tools.bench.harness.timing import WARM_UP_RUNS, YARDSTICK, Result, cache_flusher, measure
from gradkit.tools.bench.harness.workload import Workload
from gradkit.tools.bench.own.contest import Contest, left_out
from gradkit.tools.bench.own.failures import FailedCheck
from gradkit.tools.bench.own.kernel import Kernel
from gradkit.tools.bench.own.kernel_contest import KernelContest
from gradkit.tools.bench.own.rule_check import Formats
from gradkit.tools.bench.own.rule_contest import RuleContest
from gradkit.tools.bench.suites import cases_of
from gradkit.tools.choices import Device, MasterName, MomentName
from gradkit.tools.errors import CommandError
from gradkit.tools.launch import device_type

E = TypeVar("E", bound=Enum)

_PLUGIN = "gradkit-memory-limit"


def contest_of(
    target: Any,
    size: str,
    dtype: str,
    options: Mapping[str, Any],
    master: str,
    moment: str,
    compile: bool,
    device: str,
) -> Contest:
    where = torch.device(device_type(_choice(Device, "device", device)))
    [case] = cases_of([str(size)], [dtype], where, compile)
    formats = Formats(
        _choice(MasterName, "master_dtype", master).dtype, _choice(MomentName, "moment_dtype", moment).dtype
    )
    if not isinstance(target, Kernel):
        return RuleContest(target, case, options, formats)
    if formats != Formats():
        raise CommandError("A Kernel has no optimizer state. Leave master_dtype and moment_dtype out.")
    name = getattr(target.run, "__name__", "")
    return KernelContest(target, name if name.isidentifier() else "kernel", case, options)


def as_test(contest: Contest, repeats: int) -> Callable[..., None]:
    if repeats < 2:
        raise CommandError(f"A median and a spread take more than {repeats} rounds. Pass repeats=2 or more.")

    def test(benchmark: Any, request: pytest.FixtureRequest, contender: str) -> None:
        workload = _checked(contest, contender)
        # Two tests may differ in nothing that the workload's name shows.
        benchmark.group = f"{request.node.originalname}: {workload.name}"
        _time(benchmark, workload, contender, contest.case.device, repeats)
        if benchmark.enabled:
            # The share compares each round with the yardstick's next to it, which the fixture cannot do.
            [result] = measure(workload, contest.case.device, repeats)
            benchmark.extra_info["share_of_memory_limit"] = result.share_of_memory_limit
            benchmark.extra_info["gigabytes_per_second"] = result.gigabytes_per_second
            _summary_of(request.config).results[request.node.nodeid] = result

    with_cases: Callable[..., None] = pytest.mark.parametrize("contender", contest.contenders)(test)
    return with_cases


def _checked(contest: Contest, contender: str) -> Workload:
    try:
        return contest.workload(only=contender)
    except FailedCheck as error:
        if contender != contest.first:
            pytest.skip(left_out(contender, error))
        if error.__cause__:  # a crash, whose traceback leads into the user's code
            raise
        message = str(error)
    pytest.fail(message, pytrace=False)


def _time(benchmark: Any, workload: Workload, contender: str, device: torch.device, repeats: int) -> None:
    run, flush = workload.contenders[contender], cache_flusher(device)

    def prepare() -> None:
        workload.prepare[YARDSTICK]()
        if flush is not None:
            flush.zero_()
            torch.cuda.synchronize(device)

    def run_to_the_end() -> None:
        run()
        if flush is not None:
            torch.cuda.synchronize(device)

    benchmark.pedantic(run_to_the_end, setup=prepare, rounds=repeats, warmup_rounds=WARM_UP_RUNS)


class _Summary:
    """A plugin of pytest's, since pytest-benchmark's table has no place for `extra_info`."""

    def __init__(self) -> None:
        self.results: dict[str, Result] = {}

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        terminalreporter.section("share of the memory limit", sep="-")
        width = max(map(len, self.results))
        for name, result in self.results.items():
            speeds = f"{result.gigabytes_per_second:7.1f} GB/s  {result.share_of_memory_limit:4.0%} of limit"
            terminalreporter.line(f"{name:{width}}  {speeds}")


def _summary_of(config: pytest.Config) -> _Summary:
    summary = config.pluginmanager.get_plugin(_PLUGIN)
    if not isinstance(summary, _Summary):
        summary = _Summary()
        config.pluginmanager.register(summary, _PLUGIN)
    return summary


def _choice(choices: type[E], name: str, value: Any) -> E:
    known = [choice.value for choice in choices]
    if value not in known:
        raise CommandError(f"Unknown {name} {value!r}. Choose from {', '.join(map(repr, known))}.")
    return choices(value)
