"""Whether the ranks' collectives could deadlock. NCCL promises progress only in the order of the launches."""

from collections import deque
from typing import NamedTuple


class Launch(NamedTuple):
    group: str
    ranks: tuple[int, ...]
    operation: str
    nbytes: int
    place: str


def deadlock_in(launches_by_rank):
    """Runs each collective once it is next on all of its ranks. Returns what is stuck, if anything."""
    queues = [deque(launches) for launches in launches_by_rank]

    def is_ready(launch):
        return all(queues[rank] and queues[rank][0].group == launch.group for rank in launch.ranks)

    while ready := next((queue[0] for queue in queues if queue and is_ready(queue[0])), None):
        for rank in ready.ranks:
            queues[rank].popleft()
    return "; ".join(f"rank {rank} is in {queue[0].place}" for rank, queue in enumerate(queues) if queue)
