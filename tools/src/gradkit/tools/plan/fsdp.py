"""What one rank stores and sends under FSDP2, with a unit for each layer and bf16 shards."""

from collections.abc import Sequence

from gradkit.tools.choices import WireName
from gradkit.tools.plan.costs import WEIGHT_BYTES, Cost, Setting, communicator_bytes, sent_bytes
from gradkit.tools.plan.model import Layer, Parameter

PATH = "fsdp2"
WIRES = {WireName.full: 4, WireName.bf16: 2}  # the bytes of its `reduce_dtype`


def fsdp_cost(setting: Setting, layers: Sequence[Layer], wire: WireName) -> Cost:
    team, wire_bytes = setting.data_parallel, WIRES[wire]

    def padded(p: Parameter) -> int:
        """torch pads the rows. Experts are sharded along another dimension if there are too few of them."""
        rows = p.numel if p.experts else p.shape[0]
        return -(-rows // team.ranks) * team.ranks * (p.numel // max(rows, 1))

    held = [sum(map(padded, layer)) for layer in layers]
    trained = [sum(padded(p) for p in layer if p.is_trained) for layer in layers]
    shard, trained_shard = sum(held) // team.ranks, sum(trained) // team.ranks
    # Each microbatch gathers for its forward and again for its backward, and reduces once.
    nbytes = setting.microbatches * (2 * WEIGHT_BYTES * sum(held) + wire_bytes * sum(trained))
    inside, between = sent_bytes("native", team, nbytes)
    # The unit that runs is there twice, as it arrived and as tensors, while the next one arrives.
    largest, second, *_ = [*sorted(held, reverse=True), 0]
    staging = WEIGHT_BYTES * (2 * largest + second) + (WEIGHT_BYTES + wire_bytes) * max(trained)
    return Cost(
        path=PATH,
        wire=wire.value,
        algorithm="native",
        buckets=len(layers),
        padding=sum(held) / sum(p.numel for layer in layers for p in layer) - 1,
        weights=WEIGHT_BYTES * shard,
        gradients=WEIGHT_BYTES * trained_shard,
        optimizer=round(setting.state_bytes * trained_shard),
        staging=staging,
        communicators=communicator_bytes(setting.backend, "native", team),
        sent_inside_hosts=round(inside),
        sent_between_hosts=round(between),
    )
