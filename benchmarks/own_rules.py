"""What a rule of your own costs: beside FusedAdamW, beside its library, and beside torch's class unfused.

From the repository's root: PYTHONPATH=.venv/libraries python -m benchmarks.own_rules
`make test-libraries` puts lion-pytorch there. In each table, ratios are to the first row, which is the rule.
"""

import argparse
import functools
import importlib.util
import sys

import torch
from torch import nn

from examples.own_rules import Adam, Lion
from gradkit.step import ComposedOptimizer, FusedAdamW, compose
from gradkit.tools.bench.harness import report
from gradkit.tools.bench.harness.memory_limit import memory_yardstick
from gradkit.tools.bench.harness.timing import measure
from gradkit.tools.bench.harness.workload import OURS, Workload, relative_error
from gradkit.tools.bench.own.contest import already_checked
from gradkit.tools.bench.own.rule_check import Formats, PlainRule, RuleCheck
from gradkit.tools.bench.own.rule_contest import TIMED_STEPS, traffic_of, weights_for
from gradkit.tools.bench.suites import shapes_of
from gradkit.tools.bench.workloads.case import Case
from gradkit.tools.bench.workloads.state import FORMATS
from gradkit.tools.choices import Device
from gradkit.tools.launch import device_type

# An update far above bf16's rounding, so that the weights alone show a wrong one.
TORCH_OPTIONS = {
    torch.optim.Adam: {"lr": 0.5, "eps": 0.1},
    torch.optim.SGD: {"lr": 0.5, "momentum": 0.9},
}
TORCH_STEPS, TORCH_TOLERANCE = 3, 0.02
OVERHEAD_ROUNDS = 201


def checked_against(rule, name, builds, case, formats, with_limit=True):
    """Each of `builds` makes an optimizer of a list of weights, and must agree with the rule in fp64."""
    contenders = {}
    for contender, build in builds.items():
        weights = weights_for(case, case.shapes)
        check = RuleCheck(rule, contender, formats)
        contenders[contender] = check.run(functools.partial(build, weights), weights, TIMED_STEPS).step
    workload = Workload(f"{name}, {case.label}", contenders, already_checked, tolerance=0.0)
    if with_limit:
        traffic = traffic_of(len(rule.moments), case.dtype, formats)
        workload.nbytes = round(case.numel * traffic.total)
        workload.yardstick = memory_yardstick(case.numel, traffic, case.device)
    return workload


def adam(name, case, formats, with_limit=True):
    rule = PlainRule(Adam, {})
    options = {**rule.options, **formats._asdict()}
    builds = {
        f"{OURS}, the Adam rule": functools.partial(Adam, **options),
        "FusedAdamW": functools.partial(FusedAdamW, **{"weight_decay": 0.0, **options}),
    }
    return checked_against(rule, name, builds, case, formats, with_limit)


class LibraryLion:
    """lion-pytorch on fp32 masters. The gradients are widened into tensors that it keeps."""

    def __init__(self, weights, options, compile=False):
        from lion_pytorch import Lion

        self.weights, self.masters = weights, [weight.detach().float() for weight in weights]
        self.inner = Lion(self.masters, **options)
        self.state = {}
        for weight, master in zip(weights, self.masters, strict=True):
            master.grad = torch.empty_like(master)
            self.inner.state[master]["exp_avg"] = exp_avg = torch.zeros_like(master)
            self.state[weight] = {"master": master, "exp_avg": exp_avg}
        self.step = torch.compile(self.traceable, dynamic=False, fullgraph=True) if compile else self.eager

    @torch.no_grad()
    def eager(self):
        for weight, master in zip(self.weights, self.masters, strict=True):
            master.grad.copy_(weight.grad)
        self.inner.step()
        for weight, master in zip(self.weights, self.masters, strict=True):
            weight.copy_(master)

    @torch.no_grad()
    def traceable(self):
        """The library's own update in one graph, so that the wide gradient is never stored.

        torch breaks the graph around an optimizer's `step`, which would make three passes of it.
        """
        options = self.inner.defaults
        for weight, state in self.state.items():
            tensors = state["master"], weight.grad.float(), state["exp_avg"]
            self.inner.update_fn(*tensors, options["lr"], options["weight_decay"], *options["betas"])
            weight.copy_(state["master"])


def lion(case, compile):
    rule = PlainRule(Lion, {"weight_decay": 0.1})
    builds = {
        f"{OURS}, the Lion rule": functools.partial(Lion, **rule.options),
        "lion-pytorch": functools.partial(LibraryLion, options=rule.options),
    }
    if compile:
        builds["torch.compile of it"] = functools.partial(LibraryLion, options=rule.options, compile=True)
    return checked_against(rule, "Lion on bf16", builds, case, Formats())


class TorchClass:
    """One of torch's optimizers under gradkit. Its gradients come through autograd, untimed."""

    def __init__(self, case, optimizer_class, is_fused):
        self.make = functools.partial(optimizer_class, **TORCH_OPTIONS[optimizer_class])
        self.model, self.grads = nn.ParameterList(case.random(case.dtype)), case.random(case.dtype)
        self.weights = list(self.model)
        if is_fused:
            self.optimizer = compose(self.model, self.make(self.weights))
        else:
            self.optimizer = ComposedOptimizer(self.weights, optimizer_class, **self.make.keywords)

    def backward(self):
        self.optimizer.zero_grad()
        torch.autograd.backward(self.weights, [grad.clone() for grad in self.grads])

    def error(self):
        """Of the first steps, as a share of the largest change."""
        start, exact = ([weight.detach().double() for weight in self.weights] for _ in range(2))
        oracle = self.make(exact)
        for _ in range(TORCH_STEPS):
            for twin, grad in zip(exact, self.grads, strict=True):
                twin.grad = grad.uniform_(-1, 1).double()
            oracle.step()
            self.backward()
            self.optimizer.step()
        found = [weight.detach() - before for weight, before in zip(self.weights, start, strict=True)]
        return relative_error(found, [after - before for after, before in zip(exact, start, strict=True)])


def torch_class(case, optimizer_class):
    jobs = {
        f"{OURS}, compose": TorchClass(case, optimizer_class, is_fused=True),
        "ComposedOptimizer, unfused": TorchClass(case, optimizer_class, is_fused=False),
    }
    return Workload(
        f"torch.optim.{optimizer_class.__name__} on bf16, {case.label}",
        {name: job.optimizer.step for name, job in jobs.items()},
        lambda name: jobs[name].error(),
        TORCH_TOLERANCE,
        prepare={name: job.backward for name, job in jobs.items()},
    )


def main(arguments):
    device = torch.device(device_type(arguments.device))
    case = Case(arguments.size, shapes_of(arguments.size, device), torch.bfloat16, device)
    if "lion" in arguments.only and importlib.util.find_spec("lion_pytorch") is None:
        sys.exit("lion-pytorch is missing. Put its folder on PYTHONPATH, or leave lion out of --only.")

    def show(workload, repeats=arguments.repeats):
        report.print_results(measure(workload, device, repeats))

    torch.manual_seed(0)
    torch.set_num_threads(arguments.threads)
    print(f"device: {device}, threads: {arguments.threads}, torch: {torch.__version__}")
    if "formats" in arguments.only:
        for master, moment in FORMATS:
            name = f"Adam on bf16, {master.value} master, {moment.value} moments"
            show(adam(name, case, Formats(master.dtype, moment.dtype)))
    if "lion" in arguments.only:
        show(lion(case, arguments.compile))
    if "overhead" in arguments.only:
        tiny = Case("600x64", [(64,)] * 600, torch.bfloat16, device)
        show(adam("Python a tensor: Adam on bf16", tiny, Formats(), with_limit=False), OVERHEAD_ROUNDS)
    if "compose" in arguments.only:
        for optimizer_class in TORCH_OPTIONS:
            show(torch_class(case, optimizer_class))


if __name__ == "__main__":
    parts = ["formats", "lion", "overhead", "compose"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", default="32M", help="elements (32M), tensors (2000x1K) or a model")
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    parser.add_argument("--device", type=Device, default=Device.auto, metavar="auto|cpu|cuda")
    parser.add_argument("--repeats", type=int, default=11)
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    parser.add_argument("--compile", action=argparse.BooleanOptionalAction, default=True)
    main(parser.parse_args())
