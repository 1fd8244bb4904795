"""What a rank sends, and what NCCL keeps for that."""

from gradkit.core import Wire
from gradkit.core.internal import ALGORITHMS, default_algorithm
from gradkit.tools.plan.job import RankGroup

# NCCL is reported to take 3.3 GB on each of 8 H100s for an all-to-all, with 32 channels to each of 7 peers.
# A ring is taken to need as much as one such peer, and a peer on another node 2 channels.
NCCL_PEER_BYTES = 3_300_000_000 // 7
NCCL_REMOTE_PEER_BYTES = NCCL_PEER_BYTES // 16


def algorithm_of(backend: str, wire: Wire, group: RankGroup) -> str:
    return default_algorithm(backend, wire, [group.per_node] * group.nodes)


def sent_bytes(algorithm: str, group: RankGroup, nbytes: int) -> tuple[float, float]:
    """Bytes inside and between nodes for one reduce-scatter or gather of a whole tensor of `nbytes`."""
    between = ALGORITHMS[algorithm].bytes_between_nodes(nbytes, group.nodes, group.per_node)
    return nbytes * (group.ranks - 1) / group.ranks - between, between


def communicator_bytes(backend: str, algorithm: str, group: RankGroup) -> int:
    if backend != "nccl" or group.ranks == 1:
        return 0
    peers = ALGORITHMS[algorithm].connections(group.nodes, group.per_node)
    return sum((1 + near) * NCCL_PEER_BYTES + far * NCCL_REMOTE_PEER_BYTES for near, far in peers)
