"""The transport works beside the model: neither the host nor the model's stream waits for it."""

from dataclasses import replace
from functools import partial

import torch

from gpu_checks import cuda
from gpu_checks.set_ups import ERRORS, WIRES
from gpu_checks.trial import Check, Trial
from gradkit.core import Transport
from gradkit.core.transport.lanes import lane_for

LENGTH = 5000


def keeps_its_inputs(trial: Trial) -> None:
    device = trial.device
    lane, out, values = lane_for(device), torch.zeros(2**20, device=device), torch.ones(2**20, device=device)
    cuda.finish(device)
    with cuda.blocker(device) as block:
        lane.submit(block)
        pending = lane.submit(partial(out.copy_, values), [values])
        del values
        torch.full((2**20,), 7.0, device=device)  # the allocator would give it that memory
        cuda.finish_current_stream(device)
        trial.holds("the lane is still busy when the model's stream is done", not pending.ends_within(0))
    trial.near("the copy", pending.as_future(out).wait(), torch.ones(2**20), 0)


def reduces_behind_a_busy_lane(wire: str, algorithm: str, trial: Trial) -> None:
    device, ranks = trial.device, trial.ranks
    rows = torch.rand(ranks, LENGTH * ranks, generator=torch.Generator().manual_seed(0))
    exact, allowed = rows.double().sum(0), ERRORS[WIRES[wire]]
    transport = Transport(None, device, wire=WIRES[wire], algorithm=algorithm, hosts=2)
    for warm in (False, True):
        tensor, out = rows[trial.rank].to(device, copy=True), torch.zeros(LENGTH, device=device)
        cuda.finish(device)
        with cuda.blocker(device) as block:
            if warm:
                transport.channel.submit(block)
            with cuda.no_host_waits(trial, when=warm):
                transport.reduce_scatter(out, tensor)
                pending = transport.all_reduce(tensor)
            cuda.finish_current_stream(device)
            if warm:
                trial.holds(
                    "the lane is still busy when the model's stream is done", not pending.ends_within(0)
                )
        pending.wait()
        trial.near("the all-reduce", tensor, exact, allowed)
        trial.near("the reduce-scatter", out, exact.chunk(ranks)[trial.rank], allowed)
    cuda.finish(device)
    transport.close()


def notices_a_host_wait(trial: Trial) -> None:
    """Otherwise every check that the host does not wait would pass for no reason."""
    control = replace(trial, comparisons=[])
    with cuda.no_host_waits(control):
        torch.ones((), device=trial.device).item()
    trial.holds("item() counts as a wait", [each.holds for each in control.comparisons] == [False])


def checks(ranks: int) -> list[Check]:
    if ranks == 1:
        return [
            Check("a lane keeps its inputs", keeps_its_inputs),
            Check("a wait of the host is noticed", notices_a_host_wait, needs_gpu=True),
        ]
    if ranks == 2:
        routes = [("full", "native"), ("full", "direct"), ("bf16", "direct")]
    else:
        routes = [("full", "native"), ("int8", "two_level")]
    return [
        Check(f"{algorithm}, {wire} wire", partial(reduces_behind_a_busy_lane, wire, algorithm))
        for wire, algorithm in routes
    ]
