"""Streams and events as vector clocks: a clock says how much of each stream's work is known to be over."""

from collections import Counter
from contextlib import contextmanager

import torch

from gradkit.core.streams import Streams


class Stream:
    def __init__(self, timeline):
        self._timeline, self.clock = timeline, Counter()

    def record_event(self):
        return Event(self._timeline, self)

    def wait_event(self, event):
        self.clock |= event.clock

    def wait_stream(self, other):
        self.wait_event(other.record_event())


class Event:
    def __init__(self, timeline, stream):
        self._timeline, self.stream, self.clock = timeline, stream, stream.clock.copy()

    def query(self):
        timeline = self._timeline
        if timeline.keeps_up:
            timeline.over |= self.clock
        return self.clock <= timeline.over

    def synchronize(self):
        self._timeline.host_waits(self.clock)


class Timeline:
    """With `keeps_up`, any event is over when it is asked. Otherwise none is, until the host has waited."""

    def __init__(self, fault, keeps_up):
        self.fault, self.keeps_up = fault, keeps_up
        self.over = Counter()  # what the host knows
        self.may_wait = True
        self.streams = []
        self.current = self.default = self.new_stream()

    def new_stream(self):
        self.streams.append(Stream(self))
        return self.streams[-1]

    def launch(self):
        """Puts one operation on the current stream."""
        stream = self.current
        stream.clock |= self.over
        stream.clock[stream] += 1
        return stream

    def host_waits(self, clock):
        if not self.may_wait:
            self.fault("The host waits for the device")
        self.over |= clock

    def synchronize(self):
        for stream in self.streams:
            self.host_waits(stream.clock)

    @contextmanager
    def use(self, stream):
        before, self.current = self.current, stream
        try:
            yield
        finally:
            self.current = before


class SimulatedStreams(Streams):
    def __init__(self, timeline, memory):
        self._timeline, self._memory = timeline, memory

    def current(self):
        return self._timeline.current

    def create(self):
        return self._timeline.new_stream()

    def use(self, stream):
        return self._timeline.use(stream)

    def record_stream(self, tensor, stream):
        self._memory.allocation_of(tensor).recorded.add(stream)

    def future(self):
        return _Future(self._timeline)


class _Future(torch.futures.Future):
    """DDP waits for it in C++, at the end of backward. This has the stream wait just before that."""

    def __init__(self, timeline):
        super().__init__()
        self._timeline = timeline

    def set_result(self, result):
        timeline, event = self._timeline, self._timeline.current.record_event()
        torch.autograd.Variable._execution_engine.queue_callback(lambda: timeline.current.wait_event(event))
        super().set_result(result)
