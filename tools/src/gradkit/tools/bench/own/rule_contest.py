"""A user's `fused_optimizer` beside its function, in eager torch and under `torch.compile`."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from gradkit.kernels.internal import BLOCK
from gradkit.tools.bench.harness.memory_limit import Traffic
from gradkit.tools.bench.harness.workload import OURS, Run
from gradkit.tools.bench.own.contest import EAGER, RAGGED_LENGTHS, Contest, Entries
from gradkit.tools.bench.own.rule_check import Formats, PlainRule, RuleCheck, varied
from gradkit.tools.bench.own.rule_peers import CompiledRule, EagerRule
from gradkit.tools.bench.workloads.case import Case
from gradkit.tools.choices import MasterName, MomentName

# Short tensors take enough steps to pass a switch such as RAdam's, which comes at the sixth.
RAGGED_STEPS, TIMED_STEPS = 8, 2


class RuleContest(Contest):
    first = OURS

    def __init__(self, rule: Any, case: Case, options: Mapping[str, Any], formats: Formats) -> None:
        plain = PlainRule(rule, options)
        master = next(name for name in MasterName if name.dtype == formats.master_dtype)
        moment = next(name for name in MomentName if name.dtype == formats.moment_dtype)
        stored = f"{master.value} master, {moment.value} moments, "
        self.name = f"{plain.name} on {case.dtype_name}, {'' if formats == Formats() else stored}{case.label}"
        self.case, self._arguments = case, (rule, plain, case, formats)

    def entries(self) -> Entries:
        return _RuleEntries(*self._arguments)


class _RuleEntries(Entries):
    """Each contender has its own weights and state."""

    def __init__(self, rule: Any, plain: PlainRule, case: Case, formats: Formats) -> None:
        self._plain, self._case, self._formats = plain, case, formats
        self._build = partial(rule, **plain.options, **formats._asdict())
        self._lent: list[tuple[Tensor, Tensor]] = []  # gradients that the function may change, with copies

    def checked(self, contender: str) -> Run:
        weights = weights_for(self._case, self._case.shapes)
        if contender == OURS:
            check = RuleCheck(self._plain, self._plain.name, self._formats)
            ragged = weights_for(self._case, [(length,) for length in RAGGED_LENGTHS])
            check.run(partial(self._build, ragged), ragged, RAGGED_STEPS)
            return check.run(partial(self._build, weights), weights, TIMED_STEPS).step
        build = partial(EagerRule if contender == EAGER else CompiledRule, self._plain, weights)
        peer = RuleCheck(self._plain, contender).run(build, weights, TIMED_STEPS)
        if contender == EAGER and self._case.dtype == torch.float32:
            grads = [weight.grad for weight in weights if weight.grad is not None]
            self._lent = [(grad, grad.clone()) for grad in grads]
        return peer.step

    def restore(self) -> None:
        for grad, original in self._lent:
            grad.copy_(original)

    def traffic(self) -> tuple[float, Traffic]:
        return self._case.numel, traffic_of(len(self._plain.moments), self._case.dtype, self._formats)


def weights_for(case: Case, shapes: Sequence[tuple[int, ...]]) -> list[nn.Parameter]:
    weights = [nn.Parameter(varied(shape, case.dtype, case.device)) for shape in shapes]
    for weight in weights:
        weight.grad = torch.zeros_like(weight)
    return weights


def traffic_of(moments: int, dtype: torch.dtype, formats: Formats) -> Traffic:
    master, moment = formats
    size, scales = dtype.itemsize, 4 / BLOCK if moment == torch.int8 else 0
    state = [moment.itemsize + scales] * moments
    if dtype == torch.float32 or master is None:
        return Traffic([size], updated=[size, *state])
    if master == torch.float32:  # as for AdamW, the job needs the weight only as an output
        return Traffic([size], updated=[4, *state], written=[size])
    return Traffic([size], updated=[size, master.itemsize, *state])
