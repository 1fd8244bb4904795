"""The workloads of `gradkit bench` on one rank, with device time and Python time apart."""

from functools import partial
from typing import Any

import torch

from examples.own_rules import Adam, Lion
from gpu_checks.checks import offload
from gpu_checks.trial import Check, Trial
from gradkit.tools.bench.harness.timing import measure_apart
from gradkit.tools.bench.harness.workload import OURS, Workload
from gradkit.tools.bench.own.rule_check import Formats
from gradkit.tools.bench.own.rule_contest import RuleContest
from gradkit.tools.bench.workloads import overhead
from gradkit.tools.bench.workloads.case import Case
from gradkit.tools.bench.workloads.kernels import BENCHMARKS
from gradkit.tools.bench.workloads.state import formats
from gradkit.tools.bench.workloads.step import whole_step
from gradkit.tools.shapes import layers_of

FLAT, MODEL, TOY = "128M", "distilgpt2", "tiny"
WITHOUT_PEERS = ("pack-int8", "unpack-int8")


def kernel(name: str, size: str, trial: Trial, *, compile: bool = False) -> None:
    _measure(BENCHMARKS[name].build(_case(size, torch.bfloat16, trial, compile)), trial)


def own_rule(rule: Any, size: str, trial: Trial, *, compile: bool = False) -> None:
    _measure(RuleContest(rule, _case(size, torch.bfloat16, trial, compile), {}, Formats()).workload(), trial)


def fp32_step(name: str, size: str, trial: Trial, *, compile: bool = False) -> None:
    _measure(overhead.WORKLOADS[name](_case(size, torch.float32, trial, compile)), trial)


def lean_state(size: str, trial: Trial) -> None:
    _measure(formats(_case(size, torch.bfloat16, trial, compile=False), with_peers=False), trial)


def bf16_step(size: str, trial: Trial) -> None:
    _measure(whole_step(TOY if trial.short else size, 1, ["flat", "ddp"], trial.device), trial)


def four_microbatches(size: str, trial: Trial) -> None:
    _measure(whole_step(TOY if trial.short else size, 4, ["compact", "flat"], trial.device), trial)


def _case(size: str, dtype: torch.dtype, trial: Trial, compile: bool) -> Case:
    if compile:
        torch.compiler.reset()  # or a function that it has seen at another size would get dynamic shapes
    if size == FLAT:
        return Case(
            "4K" if trial.short else size, [(2**12 if trial.short else 2**27,)], dtype, trial.device, compile
        )
    size = TOY if trial.short else size
    return Case(size, [shape for layer in layers_of(size) for shape in layer], dtype, trial.device, compile)


def _measure(workload: Workload, trial: Trial) -> None:
    trial.timings += measure_apart(workload, trial.device, repeats=2 if trial.short else 15)
    # The contenders were checked before they were timed. This is gradkit's result after all those runs.
    ours = next(name for name in workload.contenders if name.startswith(OURS))
    trial.at_most(workload.name, workload.error_of(ours), workload.tolerance)


def of_kernels(ranks: int) -> list[Check]:
    return [
        Check(f"{name}, {size}", partial(kernel, name, size))
        for name, benchmark in BENCHMARKS.items()
        for size in ([FLAT, MODEL] if benchmark.takes_many else [FLAT])
    ]


def of_the_step(ranks: int) -> list[Check]:
    sizes = [MODEL, "blocks-10x-parameters", "blocks-10x-tensors"]
    return [
        *(
            Check(f"{name} in fp32, {size}", partial(fp32_step, name, size))
            for name in ("step", "backward-and-step")
            for size in sizes
        ),
        Check(f"backward-and-step in bf16, {MODEL}", partial(bf16_step, MODEL)),
        Check(f"four microbatches, also in compact sums, {MODEL}", partial(four_microbatches, MODEL)),
        Check(f"each format of AdamW's state, {MODEL}", partial(lean_state, MODEL)),
        *(
            Check(f"the rule {rule.__name__}, {MODEL}", partial(own_rule, rule, MODEL))
            for rule in (Lion, Adam)
        ),
        *(Check(f"offloaded {name} state", partial(offload.overlap, name)) for name in offload.FORMATS),
    ]


def beside_compiled_peers(ranks: int) -> list[Check]:
    """A part of its own, and the last, since compiling takes most of its time."""
    return [
        Check(f"step in fp32, {MODEL}", partial(fp32_step, "step", MODEL, compile=True)),
        Check(f"the rule Lion, {FLAT}", partial(own_rule, Lion, FLAT, compile=True)),
        *(
            Check(f"{name}, {FLAT}", partial(kernel, name, FLAT, compile=True))
            for name in BENCHMARKS
            if name not in WITHOUT_PEERS
        ),
    ]
