"""Random sequences of everything that a training script does, against one fp64 process.

`testing/machine/` has the tables of set-ups and of actions. GRADKIT_LONG=1 runs many more seeds, and
`run(ranks, size, seed)` repeats the one that a failure names.
"""

import itertools
import os

import pytest

from testing.device import simulated_device
from testing.machine.actions import ACTIONS
from testing.machine.machine import Mismatch
from testing.machine.oracle import Oracle
from testing.machine.runs import run, run_on_rank
from testing.machine.set_ups import AXES, LAYOUT, choices, set_up_of
from testing.marks import slow_except
from testing.ranks import RankFailure

LONG = os.environ.get("GRADKIT_LONG") == "1"
SIZES = [1, 2, 3, 4]
USUAL_SEEDS = range(14)
LONG_BATCHES = list(itertools.product(SIZES, range(len(USUAL_SEEDS), 400, 32)))


@pytest.mark.parametrize(("size", "seed"), [(1, 14), (2, 14)])
def test_a_few_seeds_follow_the_oracle(ranks, size, seed):
    assert run(ranks, size, seed)[-1].action == "consolidate"


@pytest.mark.slow
@pytest.mark.parametrize("size", SIZES)
def test_the_usual_seeds_follow_the_oracle_through_every_action_and_set_up(ranks, size):
    events = [event for seed in USUAL_SEEDS for event in run(ranks, size, seed)]
    assert {event.action for event in events} == set(ACTIONS)
    stepped = [event.set_up for event in events if event.action == "step"]
    sharded = [set_up for set_up in stepped if "shard" in (AXES["path"][set_up["path"]] or {})]
    for axis in AXES.keys() - {"formats", "sums"}:
        # Some values mean nothing without shards, so only steps on shards count.
        reached = {set_up[axis] for set_up in (sharded if axis in LAYOUT and axis != "path" else stepped)}
        assert reached == set(choices(axis, size)), axis


@pytest.mark.slow
@pytest.mark.parametrize("size", SIZES if LONG else [2])
def test_narrow_state_follows_the_oracle_too(ranks, size):
    events = [event for seed in range(60 if LONG else 6) for event in run(ranks, size, seed, lean=True)]
    assert {event.set_up["formats"] for event in events} == set(AXES["formats"]) - {"fp32"}
    both = {(event.set_up["sums"], event.set_up["offload_state"]) for event in events}
    assert both == set(itertools.product(AXES["sums"], AXES["offload_state"]))


@pytest.mark.slow
@pytest.mark.parametrize("size", SIZES if LONG else [1, 2, 4])
def test_compact_sums_follow_the_oracle_too(ranks, size):
    for seed in range(60 if LONG else 3):
        assert run(ranks, size, seed, sums="compact")[-1].action == "consolidate"


@pytest.mark.slow
@pytest.mark.parametrize("size", SIZES if LONG else [2])
def test_muon_follows_the_oracle_too(ranks, size):
    for seed in range(60 if LONG else 3):
        assert run(ranks, size, seed, rules="Muon, fused")[-1].action == "consolidate"


def test_some_number_of_ranks_takes_each_value():
    for axis, values in AXES.items():
        assert {name for size in SIZES for name in choices(axis, size)} == set(values)


@pytest.mark.slow
@pytest.mark.skipif(not LONG, reason="set GRADKIT_LONG=1")
@pytest.mark.parametrize(("size", "first"), LONG_BATCHES if LONG else LONG_BATCHES[:1])
def test_many_more_seeds_follow_the_oracle(ranks, size, first):
    for seed in range(first, first + 32):
        assert run(ranks, size, seed)[-1].action == "consolidate"


def on_the_simulated_device(seed, set_up, folder):
    with simulated_device():
        return run_on_rank(seed, set_up, folder, sends_block=True)[-1].action


@pytest.mark.slow
@pytest.mark.parametrize(
    ("size", "seed"), [*itertools.product([2, 4], range(12))] if LONG else [(2, 1), (2, 2)]
)
def test_random_sequences_have_no_race_on_the_simulated_device(ranks, tmp_path, size, seed):
    set_up = set_up_of(seed, size)
    if seed % 3 == 2:  # or few seeds would have both the option and a rule that takes it
        set_up |= {"offload_state": "on", "rules": "fused, amsgrad", "sums": "compact"}
    assert ranks(size, on_the_simulated_device, seed, set_up, tmp_path, timeout=600)[0] == "consolidate"


class OmitsTheClip(Oracle):
    def clip_norm(self, *arguments, **options):
        pass


class KeepsDiscardedGradients(Oracle):
    def zero_grad(self):
        pass


class MissesNewWeights(Oracle):
    def set_weight(self, name, value):
        pass


class KeepsClearedState(Oracle):
    def forget(self, name):
        pass


class StepsSlightlyTooFar(Oracle):
    """By less than bf16 weights can show, so only their masters do."""

    def add_group(self, weights, rule):
        super().add_group(weights, rule._replace(options={**rule.options, "lr": rule.options["lr"] * 1.0005}))


SCRIPT = [
    *["backward", "zero_grad", "backward", "backward", "step", "write_weights_in_place"],
    *["clear_all_state", "backward", "backward", "step", "consolidate"],
]
PLAIN = {"path": "zero-1", "rules": "fused", "clip": "norm", "dtype": "bf16"}


def faults_noticed(wire, folder):
    set_up = {**set_up_of(0, 2), **PLAIN, "wire": wire}
    run_on_rank(0, set_up, folder, SCRIPT)
    faults = [OmitsTheClip, KeepsDiscardedGradients, MissesNewWeights, KeepsClearedState]
    for fault in faults if wire == "int8" else [*faults, StepsSlightlyTooFar]:
        with pytest.raises(Mismatch):
            run_on_rank(0, set_up, folder, SCRIPT, fault)


@pytest.mark.parametrize("wire", slow_except(AXES["wire"], "full"))
def test_planted_faults_are_noticed_on_every_wire(ranks, tmp_path, wire):
    ranks(2, faults_noticed, wire, tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("wire", AXES["wire"])
def test_exceptions_and_discards_leave_no_trace_on_any_wire(ranks, wire):
    script = ["spikes_are_dropped_in_every_way", "one_rank_fails_before_backward", "backward", "discard_some"]
    for size, path in ((2, "all-reduce"), (2, "zero-2"), (4, "hsdp-1")):
        events = run(ranks, size, size, [*script, "step", "consolidate"], wire=wire, path=path, clip="none")
        assert events[-1].action == "consolidate"


def test_the_oracle_clips_units_by_the_weights_of_a_step_that_it_has_not_watched(ranks):
    script = ["backward", "step_unwatched", "spike_is_dropped", "consolidate"]
    assert run(ranks, 1, 1, script, clip="unitwise", dtype="fp32", wire="full")[-1].action == "consolidate"


def test_a_failure_tells_the_seed_the_set_up_and_the_history(ranks):
    with pytest.raises(RankFailure, match=r"(?s)Mismatch.*Seed 5 on 1 ranks.*'zero-1'") as failure:
        run(ranks, 1, 5, ["backward", "zero_grad", "backward", "step", "consolidate"], OmitsTheClip, **PLAIN)
    assert str(failure.value).endswith("0: backward\n1: zero_grad\n2: backward\n3: step\n")
