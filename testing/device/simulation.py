"""Running real code on gloo ranks, with the lanes, links and algorithms that a GPU and NCCL get."""

import inspect
import itertools
import sys
import threading
import traceback
from contextlib import ExitStack, contextmanager
from typing import NamedTuple
from unittest import mock

import torch
import torch.distributed as dist
from torch import Tensor
from torch._subclasses import FakeTensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from gradkit import kernels
from gradkit.core import streams
from gradkit.core.ranks import team
from gradkit.core.transport.channel import all_channels
from gradkit.core.transport.lanes import lane_for
from gradkit.step.shards import hosting
from testing.collectives import OPERATORS
from testing.device.faults import DeviceFault, place
from testing.device.memory import Memory
from testing.device.order import Launch, deadlock_in
from testing.device.streams import SimulatedStreams, Timeline

aten = torch.ops.aten
# Their results, or the shapes of those, have to reach the host.
_WAITING = {aten._local_scalar_dense, aten.equal, aten.is_nonzero, aten.masked_select, aten.nonzero}
_ONLY_ALLOCATING = {aten.empty, aten.empty_like, aten.empty_strided, aten.new_empty, aten.new_empty_strided}
_NOT_READING = {aten.new_zeros, aten.new_full, aten.new_ones, aten.zeros_like, aten.full_like, aten.ones_like}


class Transfer(NamedTuple):
    """A copy between pinned memory and the device."""

    is_upward: bool
    nbytes: int
    stream: object
    clock: dict  # the work that it waits for, with itself


class Simulation(TorchDispatchMode):
    """Every tensor counts as the device's, but for offloaded state.

    The world has NCCL alone, so hosts meet through the store.
    """

    def __init__(self, keeps_up):
        super().__init__()
        self.faults, self.launches, self._thread = {}, [], threading.current_thread()
        self.timeline = Timeline(self._fault, keeps_up)
        self.memory = Memory(self.timeline)
        self.streams = SimulatedStreams(self.timeline, self.memory)
        self.synchronize = self.timeline.synchronize
        self.groups_made = []  # their names
        self.transfers = []

    @contextmanager
    def never_waiting(self):
        self.timeline.may_wait = False
        try:
            yield
        finally:
            self.timeline.may_wait = True

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        # A fake tensor leaves its operations to its own mode, which lies below this one.
        if any(not _is_plain(kind) and kind is not FakeTensor for kind in types):
            return NotImplemented  # a wrapper, such as a DTensor, comes back as operations on what it holds
        given = [each for each in tree_leaves((args, kwargs)) if _has_memory(each)]
        is_traced = self.is_on_device() and (func.namespace == "c10d" or not _is_gloos_own())
        for tensor in given if is_traced else ():
            self.memory.allocation_of(tensor)
        result = func(*args, **(kwargs or {}))
        if is_traced and not func.is_view and torch.Tag.inplace_view not in func.tags:
            self._note(func, args, kwargs or {}, given, list(filter(_has_memory, tree_leaves(result))))
        return result

    def is_on_device(self):
        return threading.current_thread() is self._thread

    def reading(self, method):
        """For what reaches the host without an operation."""

        def read(tensor, *args, **kwargs):
            if self.is_on_device() and _has_memory(tensor):
                self._read_on_host(tensor)
            return method(tensor, *args, **kwargs)

        return read

    def _note(self, func, args, kwargs, given, results):
        for tensor in results:
            self.memory.allocation_of(tensor, is_new=True)
        if func.overloadpacket in _ONLY_ALLOCATING or not (given or results or func.namespace == "c10d"):
            return
        stream, where = self.timeline.launch(), place()
        named = dict(zip((argument.name for argument in func._schema.arguments), args, strict=False)) | kwargs
        if func.namespace == "c10d":
            group = dist.ProcessGroup.unbox(named["process_group"])
            ranks, (name, source, output) = (
                dist.get_process_group_ranks(group),
                OPERATORS[func.overloadpacket.__name__],
            )
            nbytes = 0 if source is None else sum(each.nbytes for each in tree_leaves(args[source]))
            self.launches.append(Launch(group.group_name, tuple(ranks), name, nbytes, where))
            written = [] if output is None else [args[output]]
        else:
            arguments = func._schema.arguments
            written = [
                results,
                *(named.get(a.name) for a in arguments if a.alias_info and a.alias_info.is_write),
            ]
        pinned = [each for each in given if self.memory.allocation_of(each).is_pinned]
        is_transfer = func is aten.copy_.default and named.get("non_blocking") and len(pinned) == 1
        if is_transfer:
            self.transfers.append(
                Transfer(pinned[0] is args[1], pinned[0].nbytes, stream, stream.clock.copy())
            )
        read = [] if func.overloadpacket in _NOT_READING else given
        for tensors, writes in ((read, False), (filter(_has_memory, tree_leaves(written)), True)):
            for tensor in tensors:
                if is_transfer or not any(tensor is each for each in pinned):
                    self.memory.access(tensor, writes, where)
                else:
                    self.memory.access_on_host(tensor, writes)
        if func.overloadpacket in _WAITING:
            self.timeline.host_waits(stream.clock)

    def _read_on_host(self, tensor):
        """What an event has shown to be over is a copy that has reached the host."""
        if self.memory.allocation_of(tensor).is_pinned:
            return self.memory.access_on_host(tensor, False)
        accesses, timeline = self.memory.allocation_of(tensor).accesses.items(), self.timeline
        if timeline.keeps_up or all(time <= timeline.over[key[0]] for key, (time, _) in accesses if key[3]):
            return
        timeline.launch()
        self.memory.access(tensor, False, place())
        timeline.host_waits(timeline.current.clock)

    def _fault(self, what):
        self.faults.setdefault(f"{what}: {place()}")


def _is_gloos_own():
    """Its reduce-scatter copies from memory of its own when it is waited for."""
    frames = itertools.islice(traceback.walk_stack(inspect.currentframe()), 6)
    return any(frame.f_globals.get("__name__") == dist.distributed_c10d.__name__ for frame, _ in frames)


def _is_plain(kind):
    return issubclass(kind, Tensor) and kind.__torch_dispatch__ is Tensor.__torch_dispatch__


def _has_memory(value):
    is_plain = _is_plain(type(value))
    return is_plain and value.layout is torch.strided and value.device.type == "cpu" and value.numel() > 0


@contextmanager
def simulated_device(*, keeps_up=False):
    """All ranks must enter it. On leaving, it raises a `DeviceFault` on all of them if any has found one.

    By default the host runs ahead without limit, so that no event is over until the host has waited for it.
    """
    device, backend, create_group = Simulation(keeps_up), team.Team.backend, team.create_group
    slab_class = hosting.Slab

    # gradkit names the host by the one object `CPU`, and a tensor's own device is always another object.
    def streams_of(which):
        return None if which is team.CPU else device.streams

    def backend_of(self, which):
        return backend(self, which) if which is team.CPU or "cpu" not in self._backends else "nccl"

    def on_gloo(ranks, backend, name, timeout):
        device.groups_made.append(name)
        return create_group(ranks, "gloo", name, timeout)

    def watched_slab(*arguments):
        device.memory.add_pinned(slab := slab_class(*arguments))
        return slab

    def is_cpu(tensor):
        is_ours = sys._getframe(1).f_globals["__name__"].startswith("gradkit.")  # torch is not misled
        return tensor.device.type == "cpu" and not (is_ours and device.is_on_device())

    with ExitStack() as stack:
        for context in (
            mock.patch.dict(streams.BY_DEVICE_TYPE, cpu=streams_of),
            mock.patch.object(team.Team, "backend", backend_of),
            mock.patch.object(team.Team, "carries_cpu_tensors", False),
            mock.patch.object(team, "create_group", on_gloo),
            mock.patch.object(hosting, "Slab", watched_slab),
            mock.patch.object(Tensor, "is_cpu", property(is_cpu)),
            mock.patch.object(Tensor, "tolist", device.reading(Tensor.tolist)),
            kernels.use_backend("reference"),
            device,
        ):
            stack.enter_context(context)
        stack.callback(device.memory.close)
        _renew_lanes()
        yield device
    _judge(device)


def _renew_lanes():
    """Channels are reused, and on the stream of an earlier simulation nothing would be judged."""
    for channel in all_channels() if dist.is_initialized() else ():
        if channel.backend == "nccl":
            channel._lane, channel._last = lane_for(channel.device), None


def _judge(device):
    by_rank = [(list(device.faults), device.launches)] * (
        dist.get_world_size() if dist.is_initialized() else 1
    )
    if len(by_rank) > 1:
        dist.all_gather_object(by_rank, by_rank[0])
    faults = dict.fromkeys(fault for theirs, _ in by_rank for fault in theirs)
    if stuck := deadlock_in([launches for _, launches in by_rank]):
        faults[f"The collectives can deadlock: {stuck}"] = None
    if faults:
        raise DeviceFault("\n".join(faults))
