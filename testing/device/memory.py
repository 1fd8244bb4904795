"""Which stream touched which bytes, and whether it could meet another there."""

import bisect
import ctypes
import weakref
from collections import Counter, defaultdict

from testing.device.faults import callers


class Allocation:
    """torch's allocator may hand freed memory to the next operation on its `home` stream at once."""

    def __init__(self, stop, home, owner):
        self.stop, self.home, self.owner = stop, home, owner
        self.recorded = set()  # the streams that `record_stream` makes it wait for
        self.is_pinned = False  # then it is the host's, and streams only copy to and from it
        self.accesses = {}  # by stream, bytes and whether it wrote: the time of the latest, and its place


class Memory:
    def __init__(self, timeline):
        self._timeline, self._starts, self._allocations = timeline, [], {}
        self._finalizers, self._freed = [], []
        self._reusable = defaultdict(list)  # by home stream, the accesses to what it may allocate next
        self.live, self.peak = Counter(), Counter()  # bytes, by the module that allocated them
        self.peak_total = self.pinned_bytes = 0

    def add_pinned(self, slab):
        start = ctypes.addressof(ctypes.c_char.from_buffer(slab))
        self._forget_freed()
        bisect.insort(self._starts, start)
        self._allocations[start] = Allocation(start + len(slab), None, "")
        self._allocations[start].is_pinned = True
        self.pinned_bytes += len(slab)
        self._finalizers.append(weakref.finalize(slab, self._unpin, start))

    def allocation_of(self, tensor, is_new=False):
        """By address, since a storage can be a slice of another."""
        storage = tensor.untyped_storage()
        start, nbytes = storage.data_ptr(), storage.nbytes()
        self._forget_freed()
        at = bisect.bisect_right(self._starts, start)
        if at and start < (found := self._allocations[self._starts[at - 1]]).stop:
            return found
        home, owner = (self._timeline.current, next(callers())[0]) if is_new else (self._timeline.default, "")
        for stream, time, there in self._reusable.pop(home, ()) if is_new else ():
            if time > max(home.clock[stream], self._timeline.over[stream]):
                self._timeline.fault(
                    f"Memory is freed and taken again while another stream may use it in {there}"
                )
        self._starts.insert(at, start)
        self._allocations[start] = allocation = Allocation(start + nbytes, home, owner)
        self.live[owner] += nbytes
        self.peak |= self.live
        self.peak_total = max(self.peak_total, self.live.total())
        self._finalizers.append(weakref.finalize(storage, self._free, start))
        return allocation

    def access(self, tensor, writes, where):
        stream, accesses = self._timeline.current, self.allocation_of(tensor).accesses
        start, stop = _span(tensor)
        for (other, begin, end, wrote), (time, there) in accesses.items():
            if (writes or wrote) and begin < stop and start < end and stream.clock[other] < time:
                self._timeline.fault(f"A race between two streams, with {there}")
        accesses[stream, start, stop, writes] = stream.clock[stream], where

    def access_on_host(self, tensor, writes):
        """Of pinned memory, which the host touches at once."""
        self._check_idle(self.allocation_of(tensor), *_span(tensor), writes, "The host touches")

    def close(self):
        for finalizer in self._finalizers:
            finalizer.detach()

    def _free(self, start):
        allocation = self._allocations[start]
        self.live[allocation.owner] -= allocation.stop - start
        self._freed.append(start)  # this may run in the middle of a search
        for (stream, *_), (time, there) in allocation.accesses.items():
            if stream is not allocation.home and stream not in allocation.recorded:
                self._reusable[allocation.home].append((stream, time, there))

    def _unpin(self, start):
        allocation = self._allocations[start]
        self.pinned_bytes -= allocation.stop - start
        self._freed.append(start)
        self._check_idle(allocation, start, allocation.stop, True, "The host frees")

    def _check_idle(self, allocation, start, stop, writes, what):
        for (stream, begin, end, wrote), (time, there) in allocation.accesses.items():
            if (writes or wrote) and begin < stop and start < end and self._timeline.over[stream] < time:
                self._timeline.fault(f"{what} pinned memory while a stream may copy it in {there}")

    def _forget_freed(self):
        while self._freed:
            self._starts.remove(start := self._freed.pop())
            del self._allocations[start]


def _span(tensor):
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.data_ptr(), tensor.data_ptr() + (last + 1) * tensor.element_size()
