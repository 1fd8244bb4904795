"""Muon as a rule: a pass over each shard before its matrices are orthogonalised, and one after."""

import functools
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradkit.core import ArgumentError
from gradkit.core.internal import is_dtensor, layout_of
from gradkit.kernels.internal import (
    Formula,
    Momenta,
    PreparedMomenta,
    PreparedUpdate,
    checked_option,
    refuse_capture,
    traced_kernel,
)
from gradkit.step.rules.muon import schedule
from gradkit.step.rules.muon.exchange import Directions, Exchange
from gradkit.step.rules.muon.holdings import check_cuts, everyones_holdings, teams_of
from gradkit.step.rules.muon.newton_schulz import Coefficients, arithmetic, fastest_dtype, orthogonalise_
from gradkit.step.rules.muon.options import MATMUL_DTYPE, RATE_FACTORS, Cutting, checked_options
from gradkit.step.rules.rule import (
    STEP,
    FactorAndSkip,
    KernelRule,
    Load,
    Options,
    Stream,
    StreamedUpdate,
    Update,
    Work,
)
from gradkit.step.rules.traced import update_tensors
from gradkit.step.shards.description import CODES, MASTERS, SCALES, is_lean
from gradkit.step.shards.replicas import in_agreed_order
from gradkit.step.shards.shard import Shard

_MOMENTUM = "momentum_buffer"
_OF_MOMENTUM = _MOMENTUM, _MOMENTUM + CODES, _MOMENTUM + SCALES

_Columns = dict[str, list[Tensor]]  # each entry of some shards' state
_Calls = dict[object, Any]  # the prepared ones
_Pass = Callable[[_Calls, Work, _Columns, list[Tensor]], None]  # the last are their directions


def descend(weight: Tensor, direction: Tensor, *, lr: float, weight_decay: float) -> Tensor:
    return weight * (1 - lr * weight_decay) - direction * lr


DESCENT = Formula(descend, [], takes_factor=False)  # which is in the momentum already


class MuonRule(KernelRule):
    name = "Muon"
    piecewise = False
    unsaved_options = (*KernelRule.unsaved_options, MATMUL_DTYPE)

    def __init__(self) -> None:
        # They outlive a plan, since building them takes all ranks.
        self._exchanges: list[Exchange] = []
        self._built_for: object = None
        self.calls: defaultdict[object, _Calls] = defaultdict(dict)

    def moments(self, options: Options) -> Mapping[str, bool]:
        return {_MOMENTUM: True}

    def could_have_saved(self, options: Options, names: set[str]) -> bool:
        return _MOMENTUM in names or names <= {STEP}

    def check(self, options: Options, parameters: Sequence[Tensor]) -> None:
        cutting, _ = checked_options(options)
        super().check(options, parameters)
        names = options.get("param_names") or [f"the parameter of shape {tuple(p.shape)}" for p in parameters]
        for name, parameter in zip(names, parameters, strict=True):
            if parameter.dim() < 2 or parameter.is_complex():
                raise ArgumentError(
                    f"Muon orthogonalises real matrices, and {name} is none. Put it in a group with "
                    "optimizer_class=FusedAdamW, as muon_groups(model) does."
                )
            check_cuts(name, parameter)
            # The logical shape of a plain slice is not known yet, and empty stand-ins have no matrices.
            if parameter.numel() and (is_dtensor(parameter) or not layout_of(parameter).cuts):
                cutting.matrices_of(name, parameter.shape)

    def prepare(self, shards: Sequence[Shard]) -> Update:
        return functools.partial(self._update, in_agreed_order(shards))

    def prepare_streamed(self, shards: Sequence[Shard]) -> StreamedUpdate:
        """Both passes are elementwise. Momenta travel for the first, and masters for the second."""
        return functools.partial(self._update, in_agreed_order(shards))

    def _update(
        self,
        shards: Sequence[Shard],
        options: Options,
        work: Work,
        pending: FactorAndSkip,
        stream: Stream | None = None,
    ) -> None:
        cutting, steps = checked_options(options)
        self.check_states(options, work)
        used = {shard: at for at, shard in enumerate(work.shards)}
        # Whatever ranks may disagree about stays in, and sends zeros if it has no gradient.
        shards = [s for s in shards if s.place is not None or s.parameter.requires_grad or s in used]
        chosen = options[MATMUL_DTYPE]
        wanted = (
            cutting,
            chosen,
            [(id(s.parameter), s.buffers, s.weight.shape, s.weight.device) for s in shards],
        )
        if wanted != self._built_for:
            self.calls.clear()
            self._exchanges, self._built_for = [], None  # frees the old memory first
            self._exchanges, self._built_for = list(_exchanges(shards, options, cutting)), wanted
        passes = _Passes(self, options, steps, work, list(map(used.get, shards)), pending, stream)
        for exchange in self._exchanges:
            exchange.run(passes.push, passes.orthogonalise, passes.descend)


def _exchanges(shards: Sequence[Shard], options: Options, cutting: Cutting) -> Iterator[Exchange]:
    """One for each device and team. They know a parameter by its index in `shards`."""
    indices = {shard: index for index, shard in enumerate(shards)}
    for device in dict.fromkeys(shard.weight.device for shard in shards):
        refuse_capture("Muon has yet to lay out its work. Run one step first.")
        like = torch.empty(0, dtype=options[MATMUL_DTYPE] or fastest_dtype(device), device=device)
        limit = schedule.CPU_OWNED_ELEMENTS if device.type == "cpu" else schedule.DEVICE_OWNED_ELEMENTS
        cost = functools.partial(arithmetic, steps=max(1, options["ns_steps"]), dtype=like.dtype)
        for team, members in teams_of([shard for shard in shards if shard.weight.device == device]).items():
            found = everyones_holdings(team, members, (cutting, like.dtype, options["ns_steps"]))
            holdings = {indices[shard]: each for shard, each in zip(members, found, strict=True)}
            yield Exchange(team, holdings, list(schedule.batches_of(holdings, cutting, cost, limit)), like)


class _Passes(NamedTuple):
    """The arithmetic of one update, which an exchange runs on each batch."""

    rule: MuonRule
    options: Options
    steps: Sequence[Coefficients]
    work: Work
    positions: Sequence[int | None]  # in `work`, of each parameter that has a gradient
    pending: FactorAndSkip
    stream: Stream | None  # if the state is offloaded

    def push(self, directions: Directions) -> None:
        for index, direction in directions.items():
            if self.positions[index] is None:
                direction.zero_()
        self._run(self._push, directions, without=MASTERS.values(), is_last=False)

    def orthogonalise(self, stack: Tensor) -> None:
        with nullcontext() if stack.is_meta else torch.autocast(stack.device.type, enabled=False):
            orthogonalise_(stack, self.steps, self.options["eps"])
            stack.mul_(RATE_FACTORS[self.options["adjust_lr_fn"]](*stack.shape[1:]))

    def descend(self, directions: Directions) -> None:
        self._run(self._descend, directions, without=_OF_MOMENTUM, is_last=True)

    def _push(self, calls: _Calls, work: Work, state: _Columns, own: list[Tensor]) -> None:
        momenta, scales = state.get(_MOMENTUM) or state[_MOMENTUM + CODES], state.get(_MOMENTUM + SCALES)
        random_offsets = [shard.random_offset for shard in work.shards]
        tensors = Momenta(work.grads, momenta, scales, own, state.get(STEP), random_offsets)
        momentum, scalars = float(self.options["momentum"]), self.pending.on(own[0].device)
        calls.setdefault(_MOMENTUM, PreparedMomenta())(tensors, momentum, self.options["nesterov"], scalars)

    def _descend(self, calls: _Calls, work: Work, state: _Columns, own: list[Tensor]) -> None:
        lean = is_lean(self.options, work.weights[0].dtype)
        random_offsets = [shard.random_offset for shard in work.shards] if lean else []
        lr = checked_option("lr", self.options["lr"], work.weights[0])
        kernel = traced_kernel(DESCENT, {"lr": lr, "weight_decay": float(self.options["weight_decay"])})
        tensors = update_tensors(work.weights, own, state, [], random_offsets)
        calls.setdefault(lean, PreparedUpdate([], lean=lean))(tensors, kernel, self.pending.on(own[0].device))

    def _run(self, one_pass: _Pass, directions: Directions, without: Collection[str], is_last: bool) -> None:
        """Runs a pass on the shards that can share a launch. It does not need the entries `without`."""

        def on_load(load: Load) -> None:
            one_pass(load.kept, load.work, self._columns(load.work), load.beside)

        work, kinds = self.work, dict[object, dict[int, Tensor]]()
        for index, direction in directions.items():
            if (at := self.positions[index]) is not None:
                kinds.setdefault((work.weights[at].dtype, work.grads[at].dtype), {})[at] = direction
        for kind, own in kinds.items():
            alike, key = Work._make([column[at] for at in own] for column in work), (id(directions), kind)
            beside = list(own.values())
            if self.stream is None:
                one_pass(self.rule.calls[key], alike, self._columns(alike), beside)
            else:
                self.stream((key, is_last), alike, on_load, beside=beside, without=without, is_last=is_last)

    def _columns(self, work: Work) -> _Columns:
        declared = self.rule.declare(self.options, work.weights[0].dtype)
        return {name: work.column(name, entry) for name, entry in declared.items()}
