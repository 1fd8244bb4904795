"""Running the machine from a seed, on real ranks."""

import tempfile
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import torch.distributed as dist

from gradkit.core.transport import memory
from gradkit.step.engine import plan
from testing.machine import actions
from testing.machine.machine import Machine
from testing.machine.oracle import Oracle
from testing.machine.set_ups import AXES, set_up_of
from testing.offload import streaming_on_the_cpu
from testing.ranks import RankFailure

LENGTH = 50


class Event(NamedTuple):
    action: str
    set_up: dict  # after the action
    digest: str  # of all that was compared so far


def random_actions(machine, seed):
    """Each seed favours a few actions, so that rare ones also meet each other. A step ends the run."""
    names = list(actions.ACTIONS)
    favoured = {*machine.some(names, 0.1), *names[seed % 8 :: 8]}
    for _ in range(LENGTH):
        allowed = {name: each.weight for name, each in actions.ACTIONS.items() if each.allowed(machine)}
        weights = [max(weight, 3) if name in favoured else weight for name, weight in allowed.items()]
        yield from machine.random.choices(list(allowed), weights)
    yield from ["backward"] * actions.idle(machine)
    yield from ["step", "consolidate"]


@mock.patch.object(memory, "PATIENCE_SECONDS", 0.5)  # waited out whenever one rank fails before its backward
def run_on_rank(seed, set_up, folder, script=None, oracle_class=Oracle, sends_block=False):
    # A file, since a rank that hangs or dies can tell nothing.
    batches = mock.patch.object(plan, "CPU_BATCH_ELEMENTS", AXES["batch_elements"][set_up["batch_elements"]])
    with (
        batches,
        streaming_on_the_cpu(),
        AXES["sizes"][set_up["sizes"]](),
        open(folder / f"history-{dist.get_rank()}", "w") as journal,
    ):
        machine, events = Machine(seed, set_up, folder, journal, oracle_class, sends_block), []
        try:
            machine.compare_weights()
            for number, name in enumerate(script or random_actions(machine, seed)):
                print(f"{number}: {name}", file=journal, flush=True)
                machine.watched = True
                actions.ACTIONS[name].run(machine)
                if machine.watched:
                    machine.compare_weights()
                events.append(Event(name, dict(machine.trainer.set_up), machine.digest.hexdigest()))
        finally:
            machine.trainer.close()
    return events


def run(ranks, size, seed, script=None, oracle_class=Oracle, lean=False, **fixed):
    """Returns the events. `script` names the actions to take, and `fixed` the values of some axes."""
    set_up = {**set_up_of(seed, size, lean), **fixed}
    with tempfile.TemporaryDirectory() as folder:
        try:
            first, *others = ranks(size, run_on_rank, seed, set_up, Path(folder), script, oracle_class)
            for number, event in enumerate(first):
                if any(events[number] != event for events in others):
                    raise RankFailure(f"The ranks differ in their bits after action {number}.")
        except RankFailure as failure:
            history = min((path.read_text() for path in Path(folder).glob("history-*")), key=len, default="")
            raise RankFailure(f"{failure}\nSeed {seed} on {size} ranks, {set_up}:\n{history}") from None
    return first
