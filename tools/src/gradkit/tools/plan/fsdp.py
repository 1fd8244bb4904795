"""What one rank stores and sends under FSDP2, with a unit for each layer and bf16 shards."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise
from typing import NamedTuple

from gradkit.tools.choices import WireName
from gradkit.tools.plan.backward import tied_bytes
from gradkit.tools.plan.cost import Cost
from gradkit.tools.plan.job import WEIGHT_BYTES, Job, SetUp
from gradkit.tools.plan.model import Layer, Parameter
from gradkit.tools.plan.network import communicator_bytes, sent_bytes
from gradkit.tools.plan.state import largest_batch, state_cost

WIRES = {WireName.full: 4, WireName.bf16: 2}  # the bytes of its `reduce_dtype`


class _Unit(NamedTuple):
    """Whole, in bytes."""

    weights: int
    gradients: int


def fsdp_cost(job: Job, set_up: SetUp) -> Cost:
    team, widening = job.data_parallel, WIRES[set_up.wire] // WEIGHT_BYTES

    def padded(p: Parameter) -> int:
        """torch pads the rows. Experts are sharded along another dimension if there are too few of them."""
        rows = p.numel if p.experts else p.shape[0]
        return -(-rows // team.ranks) * team.ranks * (p.numel // max(rows, 1))

    def unit_of(layer: Layer) -> _Unit:
        trained = [p for p in layer if p.is_trained]
        return _Unit(WEIGHT_BYTES * sum(map(padded, layer)), WEIGHT_BYTES * sum(map(padded, trained)))

    whole = unit_of(job.parameters)
    root = unit_of([p for layer in job.layers if _stays_with_root(layer) for p in layer])
    units = [unit_of(layer) for layer in job.layers if not _stays_with_root(layer)]
    # Each microbatch gathers for its forward and again for its backward, and reduces once.
    nbytes = job.microbatches * (2 * whole.weights + widening * whole.gradients)
    inside, between = sent_bytes("native", team, nbytes)
    weights, gradients = whole.weights // team.ranks, whole.gradients // team.ranks
    communicators = communicator_bytes(job.backend, "native", team)
    shards = [padded(p) // team.ranks for p in job.trained]
    batch = largest_batch(p.numel for p in job.trained) // team.ranks
    state = state_cost(job, set_up, sum(shards), max(shards), batch) if shards else Cost()
    in_flight = _in_flight(job, root, units, widening)  # which is gone before the update
    return replace(state, update=max(0, state.update - in_flight)) + Cost(
        algorithm="native",
        buckets=len(job.layers),
        padding=whole.weights / (WEIGHT_BYTES * sum(p.numel for p in job.parameters)) - 1,
        weights=weights,
        gradients=gradients,
        staging=in_flight,
        communicators=communicators,
        set_up=weights + communicators,
        freed=gradients + in_flight,
        sent_inside_hosts=round(inside),
        sent_between_hosts=round(between),
    )


def _stays_with_root(layer: Layer) -> bool:
    """Two units cannot share a weight, and a lone norm is not worth one."""
    return any(p.is_tied for p in layer) or all(len(p.shape) == 1 for p in layer)


def _in_flight(job: Job, root: _Unit, units: Sequence[_Unit], widening: int) -> int:
    """The most that backward holds beside the shards. A forward holds less.

    The root's weights stay gathered. A unit's are gathered while the one after it runs, and its gradients'
    copy for the wire stays until the one before it has run.
    """
    ranks, (waiting, summing) = job.data_parallel.ranks, tied_bytes(job.trained)
    # A step's first backward is still making the shards of the gradients.
    missing = (root.gradients + sum(unit.gradients for unit in units)) // ranks * (job.microbatches == 1)
    reduced_copies = 2 if job.backend == "gloo" else 1  # gloo all-reduces a clone to scatter it
    peak = sending = 0
    for unit, before in pairwise([*reversed(units), _Unit(0, 0)]):
        copying_out = 2 * unit.weights + sending
        computing = unit.weights + unit.gradients + before.weights + sending
        sending = widening * unit.gradients
        packing = unit.gradients + sending + before.weights
        reducing = sending * reduced_copies + sending // ranks + before.weights
        peak = max(peak, max(copying_out, computing, packing, reducing) + root.weights + waiting - missing)
        missing -= unit.gradients // ranks * (job.microbatches == 1)
    at_the_end = max(root.weights + waiting + summing + sending, (1 + widening) * root.gradients)
    return max(peak, at_the_end - missing)
