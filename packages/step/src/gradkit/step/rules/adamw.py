"""AdamW in one pass over each weight."""

from collections.abc import Callable, Iterable, Sequence
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor

from gradkit import kernels
from gradkit.core import ArgumentError
from gradkit.kernels.internal import LeanTensors, PreparedAdamW
from gradkit.step.rules.rule import Decided, Options, Rule, Update, Work
from gradkit.step.rules.standalone import RuleOptimizer
from gradkit.step.shard import Shard, real_view
from gradkit.step.state.description import MASTERS, Description, Entry, Extent, State, rule_entries
from gradkit.step.state.formats import (
    CODES,
    FORMAT_OPTIONS,
    MASTER_DTYPE,
    MOMENT_DTYPE,
    SCALES,
    check_formats,
    check_state,
    coded_moments,
    formats_of,
    is_lean,
    master_entries,
    moment_entries,
)

_MEAN, _VARIANCE, _PEAK, _STEP = "exp_avg", "exp_avg_sq", "max_exp_avg_sq", "step"
_MOMENTS = _MEAN, _VARIANCE, _PEAK
_DTYPE, _ORIGIN = attrgetter("dtype"), attrgetter("origin")


class AdamW(Rule):
    name = "AdamW"
    on_device = True
    unsaved_options = FORMAT_OPTIONS

    def check(self, options: Options, parameters: Sequence[Tensor]) -> None:
        check_formats(options, {parameter.dtype for parameter in parameters})

    def declare(self, options: Options, dtype: torch.dtype) -> Description:
        master_dtype, moment_dtype = formats_of(options)
        entries = {_STEP: Entry(Extent.TENSOR, torch.float32)}
        for name in _MOMENTS[: 3 if options.get("amsgrad") else 2]:
            entries |= moment_entries(name, dtype, moment_dtype, is_signed=name == _MEAN)
        return {**entries, **master_entries(dtype, master_dtype)}

    def accept_saved(self, shard: Shard, options: Options, saved: State) -> State:
        names = {*rule_entries(saved), *coded_moments(saved)}
        coupled = options.get("weight_decay") and not options.get("decoupled_weight_decay", True)
        are_integers = getattr(saved.get(_MEAN), "dtype", None) == torch.int8  # codes without their scales
        if coupled or are_integers or (names and not {_STEP, _MEAN, _VARIANCE} <= names):
            raise ArgumentError(
                f"The saved state of {shard.name}, {sorted(saved)}, is not AdamW's. "
                "Use the class that saved it."
            )
        return saved

    def prepare(self, shards: Sequence[Shard]) -> Update:
        calls: dict[object, PreparedAdamW] = {}

        def update(options: Options, work: Work, decided: Decided) -> None:
            # Most steps are as the last, which the kernel's own check finds sooner than sorting would.
            formats = formats_of(options)
            call = calls.get((None, formats, work.weights[0].dtype) if work.shards else None)
            if call and self._launch(call.repeat, options, work, decided, Work.stored):
                return
            for kind, alike in _by_kind(work).items():
                check_formats(options, [dtype := alike.weights[0].dtype])
                declared = self.declare(options, dtype)
                for shard, state in zip(alike.shards, alike.states, strict=True):
                    check_state(shard.name, state, declared, _MEAN, dtype)
                call = calls.setdefault((kind, formats, dtype), PreparedAdamW(lean=is_lean(options, dtype)))
                self._launch(call, options, alike, decided, Work.column)

        return update

    def _launch(
        self,
        call: Callable[..., Any],
        options: Options,
        work: Work,
        decided: Decided,
        read: Callable[[Work, str, Entry], list[Tensor]],
    ) -> Any:
        dtype, device = work.weights[0].dtype, work.weights[0].device
        state = {name: read(work, name, entry) for name, entry in self.declare(options, dtype).items()}
        steps, weights, grads = state.pop(_STEP), work.weights, work.grads
        if dtype.is_complex and read is Work.column:
            weights, grads = list(map(real_view, weights)), list(map(real_view, grads))
            state = {name: list(map(real_view, column)) for name, column in state.items()}
        lr, (beta1, beta2) = options["lr"], map(float, options["betas"])
        lr = lr.to(device) if isinstance(lr, Tensor) and not lr.is_cpu else lr
        means, variances, peaks = (state.get(name) or state.get(name + CODES) for name in _MOMENTS)
        masters = next((state[name] for name in MASTERS.values() if name in state), None)
        columns: Any = weights, grads, means, variances, steps, masters, peaks
        tensors = kernels.AdamWTensors(*columns)
        if is_lean(options, dtype):
            origins, scales = list(map(_ORIGIN, work.shards)), [state.get(name + SCALES) for name in _MOMENTS]
            tensors = LeanTensors(**vars(tensors), origins=origins, scales=scales)
        return call(
            tensors,
            kernels.AdamWSettings(
                lr, beta1, beta2, options["eps"], options["weight_decay"], options["maximize"]
            ),
            decided.on(device),
        )


def _by_kind(work: Work) -> dict[object, Work]:
    """The shards that can share a launch."""
    traits: list[list[Any]] = [
        list(map(_DTYPE, work.weights)),
        list(map(_DTYPE, work.grads)),
        list(map(Tensor.get_device, work.weights)),
    ]
    if work.shards and all(trait.count(trait[0]) == len(trait) for trait in traits):
        return {None: work}
    kinds = list(zip(*traits, strict=True))
    return {kind: work.where([each == kind for each in kinds]) for kind in dict.fromkeys(kinds)}


class FusedAdamW(RuleOptimizer):
    """`torch.optim.AdamW`, with its arguments and results, in one kernel for many tensors.

    16-bit weights get fp32 moments and an fp32 master, which torch's do not. `foreach`, `capturable` and
    `fused` change nothing: it is always fused and never makes the host wait.

    Args:
        master_dtype: What a 16-bit weight keeps beside it. `torch.float32` is a whole copy, `torch.int16` the
            rest of the fp32 value, and `torch.int8` 8 more bits. With None, the weight rounds stochastically.
        moment_dtype: `torch.float32`, `torch.bfloat16`, or `torch.int8` in blocks. Like `master_dtype`, it is
            also an option of a group, and loading a state does not change it.

    >>> weight = torch.ones(1, requires_grad=True)
    >>> weight.grad = torch.ones(1)
    >>> FusedAdamW([weight], lr=0.1, weight_decay=0.0).step()
    >>> weight.detach()
    tensor([0.9000])
    """

    _rule_class = AdamW

    def __init__(
        self,
        params: Iterable[Any],
        lr: float | Tensor = 1e-3,
        betas: tuple[float | Tensor, float | Tensor] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        master_dtype: torch.dtype | None = torch.float32,
        moment_dtype: torch.dtype = torch.float32,
    ) -> None:
        if isinstance(lr, Tensor) and lr.numel() != 1:
            raise ArgumentError(f"A tensor lr must have one element, not {lr.numel()}.")
        for name, value in (("lr", lr), ("eps", eps), ("weight_decay", weight_decay)):
            if not (isinstance(value, Tensor) and not value.is_cpu) and not value >= 0:
                raise ArgumentError(f"{name} must be 0 or more, not {value}.")
        if len(betas) != 2 or not all(0 <= beta < 1 for beta in betas):
            raise ArgumentError(f"betas must be two numbers from 0 up to but not including 1, not {betas}.")
        if differentiable:
            raise ArgumentError("Autograd cannot see through FusedAdamW. Use torch.optim.AdamW for that.")
        update = {"lr": lr, "betas": tuple(map(float, betas)), "eps": eps, "weight_decay": weight_decay}
        variants = {"amsgrad": amsgrad, "maximize": maximize, "decoupled_weight_decay": True}
        ignored = {"foreach": foreach, "capturable": capturable, "differentiable": False, "fused": fused}
        check_formats(formats := {MASTER_DTYPE: master_dtype, MOMENT_DTYPE: moment_dtype})
        super().__init__(params, {**update, **variants, **ignored, **formats})
