"""Muon as a rule, and as an optimizer of its own."""

import functools
from collections.abc import Sequence
from contextlib import nullcontext

import torch
from torch import Tensor

from gradkit.core import ArgumentError
from gradkit.core.internal import is_dtensor, layout_of
from gradkit.kernels.internal import PreparedMuon, refuse_capture
from gradkit.step.rules.muon import schedule
from gradkit.step.rules.muon.exchange import Exchange
from gradkit.step.rules.muon.holdings import check_cuts, everyones_holdings, teams_of
from gradkit.step.rules.muon.matrices import matrices_of
from gradkit.step.rules.muon.newton_schulz import arithmetic, fastest_dtype, orthogonalise_
from gradkit.step.rules.muon.options import MATMUL_DTYPE, RATE_FACTORS, check_options, cutting_of, steps_of
from gradkit.step.rules.muon.passes import MOMENTUM, STEP, Calls, Passes
from gradkit.step.rules.rule import FactorAndSkip, Options, Rule, Update, Work
from gradkit.step.shards.description import (
    FORMAT_OPTIONS,
    Description,
    Entry,
    Extent,
    State,
    check_formats,
    check_state,
    coded_moments,
    formats_of,
    is_lean,
    master_entries,
    moment_entries,
    rule_entries,
)
from gradkit.step.shards.replicas import in_agreed_order
from gradkit.step.shards.shard import Shard


class MuonRule(Rule):
    name = "Muon"
    on_device = True
    piecewise = False
    unsaved_options = (*FORMAT_OPTIONS, MATMUL_DTYPE)

    def __init__(self) -> None:
        # They outlive a plan, since building them takes all ranks.
        self._exchanges: list[tuple[list[int], Exchange]] = []
        self._built_for: object = None
        self._calls = Calls(PreparedMuon)

    def declare(self, options: Options, dtype: torch.dtype) -> Description:
        master_dtype, moment_dtype = formats_of(options)
        counted = {STEP: Entry(Extent.TENSOR, torch.float32)} if is_lean(options, dtype) else {}
        momentum = moment_entries(MOMENTUM, dtype, moment_dtype, is_signed=True)
        return {**counted, **momentum, **master_entries(dtype, master_dtype)}

    def check(self, options: Options, parameters: Sequence[Tensor]) -> None:
        check_options(options)
        check_formats(options, {parameter.dtype for parameter in parameters})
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
                matrices_of(name, parameter.shape, cutting_of(options))

    def accept_saved(self, shard: Shard, options: Options, saved: State) -> State:
        names = {*rule_entries(saved), *coded_moments(saved)} - {STEP}
        if (names and MOMENTUM not in names) or getattr(saved.get(MOMENTUM), "dtype", None) == torch.int8:
            raise ArgumentError(
                f"The saved state of {shard.name}, {sorted(saved)}, is not Muon's. "
                "Use the class that saved it."
            )
        return saved

    def prepare(self, shards: Sequence[Shard]) -> Update:
        return functools.partial(self._update, in_agreed_order(shards))

    def _update(self, shards: Sequence[Shard], options: Options, work: Work, pending: FactorAndSkip) -> None:
        check_options(options)
        used = {shard: at for at, shard in enumerate(work.shards)}
        for shard, state in zip(work.shards, work.states, strict=True):
            dtype = shard.parameter.dtype
            check_state(shard.name, state, self.declare(options, dtype), MOMENTUM, dtype)
        # Whatever ranks may disagree about stays in, and sends zeros if it has no gradient.
        shards = [s for s in shards if s.place is not None or s.parameter.requires_grad or s in used]
        steps, factor_of = steps_of(options), RATE_FACTORS[options["adjust_lr_fn"]]

        def orthogonalise(stack: Tensor) -> None:
            with nullcontext() if stack.is_meta else torch.autocast(stack.device.type, enabled=False):
                orthogonalise_(stack, steps, options["eps"])
                stack.mul_(factor_of(*stack.shape[1:]))

        for members, exchange in self._exchanges_for(shards, options):
            positions = [used.get(shards[index]) for index in members]
            passes = Passes(self, options, work, positions, pending, self._calls)
            exchange.run(passes.push, orthogonalise, passes.descend)

    def _exchanges_for(self, shards: Sequence[Shard], options: Options) -> list[tuple[list[int], Exchange]]:
        cutting, chosen = cutting_of(options), options[MATMUL_DTYPE]
        wanted = (
            cutting,
            chosen,
            [(id(s.parameter), s.buffers, s.weight.shape, s.weight.device) for s in shards],
        )
        if wanted == self._built_for:
            return self._exchanges
        self._calls.clear()
        self._exchanges, self._built_for, places = [], None, {shard: at for at, shard in enumerate(shards)}
        for device in dict.fromkeys(shard.weight.device for shard in shards):
            refuse_capture("Muon has yet to lay out its work. Run one step first.")
            like = torch.empty(0, dtype=chosen or fastest_dtype(device), device=device)
            limit = schedule.CPU_OWNED_ELEMENTS if device.type == "cpu" else schedule.DEVICE_OWNED_ELEMENTS
            cost = functools.partial(arithmetic, steps=max(1, options["ns_steps"]), dtype=like.dtype)
            for team, members in teams_of([s for s in shards if s.weight.device == device]).items():
                holdings = everyones_holdings(team, members, (cutting, like.dtype, options["ns_steps"]))
                parameters = [
                    schedule.Parameter(
                        matrices_of(shard.name, own[0].region.shape, cutting),
                        own,
                        shard.is_cut_by_buffers,
                        layout_of(shard.parameter).tied is not None,
                    )
                    for shard, own in zip(members, holdings, strict=True)
                ]
                if parameters:
                    batches = list(schedule.batches_of(parameters, cost, limit))
                    self._exchanges.append(
                        ([places[s] for s in members], Exchange(team, parameters, batches, like))
                    )
        self._built_for = wanted
        return self._exchanges
