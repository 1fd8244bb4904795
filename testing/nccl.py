"""Worlds with NCCL alone, whose hosts meet through a TCP store, as under torchrun."""

import os
import socket
from datetime import timedelta

import torch
import torch.distributed as dist

# An import may touch a real driver, which does not survive a fork. On the stand-ins, a fork saves seconds.
START_METHOD = "forkserver" if "CUDA_STAND_INS" in os.environ else "spawn"

LOOPBACK = "127.0.0.1"
# Longer than a run, so that a hang ends with each rank's stacks, and not with the watchdog's abort.
_TIMEOUT = timedelta(hours=1)


def serve() -> dist.TCPStore:
    listener = socket.create_server((LOOPBACK, 0), backlog=4096)  # torch's own would listen everywhere
    port = listener.getsockname()[1]
    return dist.TCPStore(LOOPBACK, port, is_master=True, master_listen_fd=listener.detach())


def placement(rank: int, ranks: int, gpus: int) -> tuple[int, dict[str, str]]:
    """A rank's GPU, and the environment that NCCL needs."""
    environment = {"NCCL_SOCKET_IFNAME": "lo", "NCCL_DEBUG": os.environ.get("NCCL_DEBUG", "WARN")}
    if ranks > gpus:
        # NCCL refuses two ranks of one node on one GPU, so each poses as a node, and they talk over sockets.
        environment |= {"NCCL_HOSTID": f"gpu-check-{rank}", "NCCL_NET": "Socket"}
    return rank % gpus, environment


def join_nccl(port: int, rank: int, ranks: int, name: str) -> None:
    """With its port given, a `Join` of `RankPools`."""
    index, environment = placement(rank, ranks, torch.cuda.device_count())
    os.environ.update(environment, RANK=str(rank), WORLD_SIZE=str(ranks), LOCAL_RANK=str(index))
    os.environ.update(MASTER_ADDR=LOOPBACK, MASTER_PORT=str(port))
    torch.cuda.set_device(index)
    join_through_tcp("nccl", port, rank, ranks, name)


def join_through_tcp(backend: str, port: int, rank: int, ranks: int, name: str) -> None:
    """`name` tells this world from others on the same server."""
    store = dist.PrefixStore(name, dist.TCPStore(LOOPBACK, port, timeout=_TIMEOUT))
    dist.init_process_group(backend, store=store, timeout=_TIMEOUT, world_size=ranks, rank=rank)
