"""A record of the collectives and point-to-point calls that a process really makes."""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple
from unittest import mock

import torch
import torch.distributed as dist
from torch import Tensor

from gradkit.core.internal import Neighbours, world_cache
from gradkit.core.transport.algorithms import direct

# For each c10d operator: its name in a record, and the arguments that hold its input and its output.
OPERATORS = {
    "allreduce_": ("all_reduce", 0, 0),
    "allreduce_coalesced_": ("all_reduce", 0, 0),
    "allgather_": ("all_gather", 1, 0),
    "_allgather_base_": ("all_gather", 1, 0),
    "allgather_coalesced_": ("all_gather", 1, 0),
    "allgather_into_tensor_coalesced_": ("all_gather", 1, 0),
    "reduce_scatter_": ("reduce_scatter", 1, 0),
    "_reduce_scatter_base_": ("reduce_scatter", 1, 0),
    "reduce_scatter_tensor_coalesced_": ("reduce_scatter", 1, 0),
    "alltoall_": ("all_to_all", 1, 0),
    "alltoall_base_": ("all_to_all", 1, 0),
    "broadcast_": ("broadcast", 0, 0),
    "reduce_": ("reduce", 0, 0),
    "gather_": ("gather", 1, 0),
    "scatter_": ("scatter", 1, 0),
    "send": ("send", 0, None),
    "recv_": ("recv", None, 0),
    "recv_any_source_": ("recv", None, 0),
    "barrier": ("barrier", None, None),
}

# Every call passes this dispatch key, whichever thread makes it, from Python or from C++.
_KEY = "BackendSelect"
_BELOW = torch._C._dispatch_keyset_full_after(torch._C.DispatchKey.BackendSelect)


class Call(NamedTuple):
    name: str  # "all_reduce", "all_gather", "reduce_scatter", "all_to_all", "broadcast", "send", "recv", ...
    sent: int  # bytes of the input, a rank's own row included: not what the algorithm puts on the wire
    received: int  # bytes of the output
    ranks: tuple[int, ...]  # global ranks of the group
    peer: int | None  # the global rank at the other end of a send or recv
    dtype: torch.dtype | None
    device: torch.device | None
    thread: str


class Calls(list[Call]):
    @property
    def names(self) -> list[str]:
        return [call.name for call in self]

    @property
    def sent(self) -> int:
        return sum(call.sent for call in self)


@contextmanager
def record_collectives() -> Iterator[Calls]:
    """Lists what any thread of this process sends or receives, DDP's and DTensor's traffic included.

    The calls run as ever. Wait for background work before leaving the block, and do not nest blocks.

        with record_collectives() as calls:
            dist.all_reduce(torch.ones(4))
        assert calls.names == ["all_reduce"] and calls.sent == 16
    """
    calls = Calls()
    with torch.library._scoped_library("c10d", "IMPL") as library:
        for operator in OPERATORS:
            library.impl(operator, _spy(operator, calls), _KEY, with_keyset=True)
        yield calls


@contextmanager
def record_meetings() -> Iterator[list[bytes]]:
    """Lists what this process tells the other ranks of its node, which passes no process group."""
    messages, post = [], Neighbours.post
    with mock.patch.object(
        Neighbours, "post", lambda own, message=b"": messages.append(message) or post(own, message)
    ):
        yield messages


@contextmanager
def over_sockets():
    """Transports that are made inside send their rows through gloo, where the record sees them."""
    _forget_the_hooks_transports()
    with mock.patch.dict(os.environ, GRADKIT_SHARED_MEMORY="0"):
        yield
    _forget_the_hooks_transports()


def in_two_hops():
    """Small messages then travel as large ones do."""
    return mock.patch.object(direct, "ONE_HOP_BYTES", 0)


def _forget_the_hooks_transports():
    cache = world_cache()
    for key in [key for key in cache if key[0] == "hooks"]:
        del cache[key]


def _spy(operator, calls):
    name, source, target = OPERATORS[operator]
    overload = getattr(torch.ops.c10d, operator).default
    group_at = [argument.name for argument in overload._schema.arguments].index("process_group")

    def kernel(keys, *args, **kwargs):
        inputs, outputs = ([] if at is None else _tensors(args[at]) for at in (source, target))
        ranks = tuple(dist.get_process_group_ranks(dist.ProcessGroup.unbox(args[group_at])))
        peer = ranks[args[group_at + 1]] if operator in ("send", "recv_") else None
        dtype, device = next(((each.dtype, each.device) for each in inputs + outputs), (None, None))
        thread = threading.current_thread().name
        calls.append(Call(name, _bytes(inputs), _bytes(outputs), ranks, peer, dtype, device, thread))
        return overload.redispatch(keys & _BELOW, *args, **kwargs)

    return kernel


def _tensors(argument):
    return [argument] if isinstance(argument, Tensor) else [t for each in argument for t in _tensors(each)]


def _bytes(tensors):
    return sum((tensor._values() if tensor.is_sparse else tensor).nbytes for tensor in tensors)
