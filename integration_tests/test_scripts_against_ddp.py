"""Random scripts that use `.grad`, under real DDP and again after `compose`.

GRADKIT_LONG=1 runs many more seeds. To repeat the one that a failure names, here seed 7 on 2 ranks:

    GRADKIT_SCRIPT=2,7 pytest integration_tests/test_scripts_against_ddp.py -k one_seed
"""

import math
import os
import types

import pytest
import torch
from torch.utils._pytree import tree_map_only

from testing.device import simulated_device
from testing.machine.scripts import player
from testing.machine.scripts.runs import Mismatch, run
from testing.machine.scripts.set_ups import AXES, NAMES, set_up_of
from testing.machine.scripts.trainers import OtherDDP
from testing.machine.scripts.writer import MAX_NORMS, ZEROINGS, Line, script_of
from testing.marks import slow_except
from testing.ranks import RankFailure

LONG = os.environ.get("GRADKIT_LONG") == "1"
USUAL = [(size, seed) for size, count in {1: 6, 2: 24, 4: 10}.items() for seed in range(count)]
SEEDS = [(size, seed) for size in (1, 2, 4) for seed in range(300)] if LONG else USUAL
SIMULATED = [(size, seed) for size in (2, 4) for seed in range(30)] if LONG else [(2, 0), (2, 1), (2, 2)]


@pytest.mark.parametrize(
    ("size", "seed"), slow_except(SEEDS, (1, 0), (1, 1), (2, 0), (2, 1), (2, 2), (2, 3), (4, 0))
)
def test_a_composed_script_reads_and_trains_as_under_ddp(ranks, size, seed):
    run(ranks, size, seed)


@pytest.mark.slow
@pytest.mark.parametrize(("size", "seed"), SIMULATED)
def test_a_composed_script_has_no_race_on_the_simulated_device(ranks, size, seed):
    run(ranks, size, seed, simulated=True)


@pytest.mark.parametrize(("size", "seed"), slow_except(SEEDS if LONG else USUAL[::3], (1, 0), (2, 0)))
def test_so_it_does_with_compact_sums(ranks, size, seed):
    run(ranks, size, seed, compact_sums=True)


@pytest.mark.skipif("GRADKIT_SCRIPT" not in os.environ, reason="set GRADKIT_SCRIPT=size,seed[,simulated]")
def test_one_seed(ranks):
    size, seed, *flags = os.environ["GRADKIT_SCRIPT"].split(",")
    run(ranks, int(size), int(seed), simulated="simulated" in flags)


@pytest.mark.parametrize(("size", "seed"), slow_except(SEEDS if LONG else USUAL[::2], (2, 0)))
def test_ddp_agrees_with_another_ddp(ranks, size, seed):
    run(ranks, size, seed, OtherDDP)


@pytest.mark.slow
@pytest.mark.parametrize(("size", "seed"), SIMULATED if LONG else SIMULATED[:1])
def test_ddp_agrees_with_another_ddp_on_the_simulated_device(ranks, size, seed):
    run(ranks, size, seed, OtherDDP, simulated=True)


def test_the_usual_seeds_reach_every_action_and_set_up():
    set_ups = {(size, seed): set_up_of(seed, size) for size, seed in USUAL if size > 1}
    for axis, values in AXES.items():
        assert {set_up[axis] for set_up in set_ups.values()} == set(values), axis

    lines = [line for (size, seed), set_up in set_ups.items() for line in script_of(seed, size, set_up)]
    assert {line.action for line in lines} == {name for name in vars(player.Player) if name[0] != "_"}
    for (action, argument), values in {
        ("backward", "how"): ["sending", "no_sync"],
        ("backward", "hooks"): [None, True],
        ("step", "how"): ["plain", "scaler"],
        ("zero_grad", "how"): ZEROINGS,
        ("zero_grad", "optimizer"): [None, 0, 1],
        ("read", "how"): player.READS,
        ("read", "fp32"): [None, True],
        ("read_jointly", "how"): player.JOINT_READS,
        ("write", "how"): player.WRITES,
        ("write", "by_rank"): [None, False, True],
        ("assign", "how"): player.ASSIGNMENTS,
        ("assign", "by_rank"): [None, False, True],
        ("clip_norm", "how"): ["torch", "gradkit"],
        ("clip_norm", "norm_type"): MAX_NORMS,
        ("clip_norm", "foreach"): [None, False],
        ("clip_value", "how"): ["torch", "gradkit"],
        ("gradkits_norm", "how"): ["grad_norm", "total_norm"],
        ("keep", "how"): player.ALIASES,
        ("stash", "how"): ["clone", "itself"],
    }.items():
        reached = {line.arguments.get(argument) for line in lines if line.action == action}
        assert reached == set(values), (action, argument)
    alone = {line.action for line in lines if line.rank is not None}
    assert alone >= {"read", "write", "assign", "zero_grad", "clip_norm"}
    backwards = [line.arguments for line in lines if line.action == "backward"]
    assert {each["how"] for each in backwards if len(set(each["used"])) > 1} == {"sending", "no_sync"}
    assert {each.get("scaled") for each in backwards if each.get("inf")} == {None, True}


class ClipsNothing(OtherDDP):
    """The norm that it returns is right."""

    torchs_clips = types.SimpleNamespace(
        clip_grad_norm_=lambda parameters, _, *arguments, **options: torch.nn.utils.clip_grad_norm_(
            parameters, math.inf, *arguments, **options
        ),
        clip_grad_value_=torch.nn.utils.clip_grad_value_,
    )


class IgnoresTheModelsZeroGrad(OtherDDP):
    def __init__(self, set_up):
        super().__init__(set_up)
        self.model.zero_grad = lambda set_to_none: None


class KeepsSpentGradients(OtherDDP):
    def forget_spent(self, names):
        pass


class LeavesModuleBuffersApart(OtherDDP):
    def __init__(self, set_up):
        super().__init__(set_up)
        self.model.will_sync_module_buffers = lambda: False


class StepsSlightlyTooFar(OtherDDP):
    def __init__(self, set_up):
        super().__init__(set_up)
        self.optimizers[0].inner.param_groups[0]["lr"] *= 1.0005


class CannotClip(OtherDDP):
    torchs_clips = None


def notices(ranks, fault, seed, dtype):
    try:
        run(ranks, 2, seed, fault, dtype=dtype, broadcast_buffers="on")
    except Mismatch:
        return True
    return False


GROSS_FAULTS = [ClipsNothing, IgnoresTheModelsZeroGrad, KeepsSpentGradients, LeavesModuleBuffersApart]


@pytest.mark.parametrize(
    ("fault", "dtype"),
    [(StepsSlightlyTooFar, "fp32"), *((fault, dtype) for fault in GROSS_FAULTS for dtype in AXES["dtype"])],
)
def test_a_few_seeds_notice_a_planted_fault(ranks, fault, dtype):
    assert any(notices(ranks, fault, seed, dtype) for seed in range(6))


@pytest.mark.parametrize(
    ("fault", "error", "last"), [(ClipsNothing, Mismatch, 2), (CannotClip, RankFailure, 1)]
)
def test_a_failure_tells_the_seed_the_set_up_and_the_history(ranks, fault, error, last):
    script = [
        Line("backward", {"how": "sending", "used": [NAMES], "data": 1}),
        Line("clip_norm", {"how": "torch", "names": NAMES, "max_norm": 1.0, "norm_type": 2.0}),
        Line("read", {"how": "clone", "names": "a"}),
        Line("step", {"how": "plain", "optimizer": 0}),
    ]
    with pytest.raises(error, match=r"Seed 5 on 1 ranks, \{'path': 'zero-1'.*\n0: backward\(") as failure:
        run(ranks, 1, 5, fault, script=script, path="zero-1")
    assert str(failure.value).endswith(f"\n{last}: {script[last]}")


class Wrapper(torch.Tensor):
    @staticmethod
    def __new__(cls, inner):
        wrapper = torch.Tensor._make_wrapper_subclass(cls, inner.shape, dtype=inner.dtype)
        wrapper.inner = inner
        return wrapper

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        return func(*tree_map_only(cls, lambda wrapper: wrapper.inner, args), **(kwargs or {}))


def test_the_simulation_sees_what_a_wrapper_does_to_the_tensor_inside():
    inner = torch.ones(3)
    with simulated_device() as device:
        Wrapper(inner).mul_(2)
        assert any(wrote for *_, wrote in device.memory.allocation_of(inner).accesses)
