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
        timeline = self._timeline
        if event.capture is not None and event.capture is timeline.captured:
            timeline.captured.add(self)
        elif event.capture is not None:
            timeline.fault("A stream waits for an event that only a graph records")
        elif timeline.captured and self in timeline.captured:
            timeline.fault("A capturing stream waits for work outside the capture")
        self.clock |= event.clock

    def wait_stream(self, other):
        self.wait_event(other.record_event())


class Event:
    def __init__(self, timeline, stream):
        self._timeline, self.clock = timeline, stream.clock.copy()
        self.capture = timeline.captured if stream in (timeline.captured or ()) else None

    def query(self):
        timeline = self._timeline
        if timeline.captured or self.capture:
            timeline.fault("An event is queried during a capture, or was recorded in one")
        elif timeline.keeps_up:
            timeline.over |= self.clock
        return self.clock <= timeline.over

    def synchronize(self):
        self._timeline.host_waits(self.clock)


class Timeline:
    """With `keeps_up`, any event is over when it is asked. Otherwise none is, until the host has waited."""

    def __init__(self, fault, keeps_up):
        self.fault, self.keeps_up = fault, keeps_up
        self.over = Counter()  # what the host knows
        self.captured = None  # during a capture, the streams that take part
        self.may_wait = True
        self.streams = []
        self.current = self.default = self.new_stream()

    def new_stream(self):
        self.streams.append(Stream(self))
        return self.streams[-1]

    def launch(self):
        """Puts one operation on the current stream."""
        stream = self.current
        if self.captured and stream not in self.captured:
            self.fault("Work goes to a stream outside the capture, so no replay would repeat it")
        stream.clock |= self.over
        stream.clock[stream] += 1
        return stream

    def host_waits(self, clock):
        if self.captured or not self.may_wait:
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

    @contextmanager
    def capture(self):
        """As `torch.cuda.graph`, which synchronises and then records on a stream of its own."""
        self.synchronize()
        origin = self.new_stream()
        self.captured = {origin}
        try:
            with self.use(origin):
                yield
            if not all(stream.clock - self.over <= origin.clock for stream in self.captured):
                self.fault("The capture ends with work that its own stream has not waited for")
        finally:
            self.captured = None
            self.synchronize()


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

    def is_capturing(self):
        return self._timeline.current in (self._timeline.captured or ())


class _Future(torch.futures.Future):
    """DDP waits for it in C++, at the end of backward. This has the stream wait just before that."""

    def __init__(self, timeline):
        super().__init__()
        self._timeline = timeline

    def set_result(self, result):
        timeline, event = self._timeline, self._timeline.current.record_event()
        torch.autograd.Variable._execution_engine.queue_callback(lambda: timeline.current.wait_event(event))
        super().set_result(result)
