"""Small messages between the ranks of one Linux node, through a pipe for each pair and direction.

The caller's own thread writes and reads them. Through gloo or the store, each passes several threads, and on
busy cores that takes a millisecond. A pipe also ends with its writer, so a lost peer is noticed at once.
"""

import ctypes
import os
import secrets
import select
import struct
import time
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from datetime import timedelta
from itertools import chain

import torch
from torch import Tensor

from gradkit.core.ranks.team import Team
from gradkit.kernels.internal import StateError

SWITCH = "GRADKIT_SHARED_MEMORY"
IS_POSSIBLE = hasattr(os, "memfd_create")
# Even the smallest pipe takes this at once, so ranks that all write first cannot block each other.
LONGEST_MESSAGE = 4000

Gather = Callable[[Sequence[int]], list[list[int]]]  # every rank's integers, in the team's order

_LENGTH = struct.Struct("H")


class MarkedFile:
    """A file in memory that has no name. Its mark tells its process from one of another node or container."""

    def __init__(self) -> None:
        token = secrets.randbits(56)
        self.descriptor = os.memfd_create(_mark(token))
        self.close = weakref.finalize(self, os.close, self.descriptor)
        self.close.atexit = False
        os.fchmod(self.descriptor, 0o600)
        self.address = os.getpid(), self.descriptor, token

    @staticmethod
    def path_of(process: int, descriptor: int, token: int) -> str:
        """Where another process can open the one with that address."""
        path = f"/proc/{process}/fd/{descriptor}"
        if not os.readlink(path).startswith(f"/memfd:{_mark(token)} "):
            raise FileNotFoundError(f"{path} belongs to something else")
        return path


class Neighbours:
    """All ranks post equally many messages, and the n-th of each meet. One thread at a time may use it."""

    def __init__(self, team: Team, outgoing: list[int], incoming: list[int], descriptors: ExitStack) -> None:
        others = [rank for place, rank in enumerate(team.ranks) if place != team.index]
        self.ranks, self._place, self._outgoing = team.ranks, team.index, outgoing
        self._senders = list(map(_Sender, others, incoming))
        self.timeout = (team.timeout or timedelta(minutes=30)).total_seconds()
        self._open: deque[Meeting] = deque()
        self.close = weakref.finalize(self, descriptors.close)
        self.close.atexit = False

    @classmethod
    def connect(cls, team: Team, gather: Gather) -> "Neighbours | None":
        """None on all ranks, unless each is willing and can reach all others. All must call it."""
        with ExitStack() as kept, ExitStack() as meanwhile:
            ours, outgoing, incoming = [0] * (3 + team.size), [], []
            with suppress(OSError):
                if IS_POSSIBLE and os.environ.get(SWITCH) != "0":
                    meanwhile.callback((mark := MarkedFile()).close)
                    # With a reader of its own, a pipe never signals that it is broken.
                    pipes = [_pipe(kept) if place != team.index else (0, 0) for place in range(team.size)]
                    outgoing = [end for place, (_, end) in enumerate(pipes) if place != team.index]
                    ours = [*mark.address, *(end for end, _ in pipes)]
            everyone = gather(ours)
            if not all(process for process, *_ in everyone):
                return None
            with suppress(OSError):
                for process, descriptor, token, *ends in everyone[: team.index] + everyone[team.index + 1 :]:
                    MarkedFile.path_of(process, descriptor, token)
                    incoming.append(
                        os.open(f"/proc/{process}/fd/{ends[team.index]}", os.O_RDONLY | os.O_NONBLOCK)
                    )
                    kept.callback(os.close, incoming[-1])
            if any(count < team.size - 1 for (count,) in gather([len(incoming)])):
                return None
            return cls(team, outgoing, incoming, kept.pop_all())

    def post(self, message: bytes = b"") -> "Meeting":
        """It does not wait for the others."""
        framed = _LENGTH.pack(len(message)) + message
        for descriptor in self._outgoing:
            os.write(descriptor, framed)
        self._open.append(meeting := Meeting(self, message))
        return meeting

    def gather_values(self, values: Tensor) -> Tensor:
        """Every rank's `values`, stacked in rank order. They lie on the CPU, and are not empty."""
        dense = values.contiguous()
        content = ctypes.string_at(dense.data_ptr(), dense.nbytes)
        starts = range(0, len(content), LONGEST_MESSAGE)
        pieces = [self.post(content[start : start + LONGEST_MESSAGE]).wait() for start in starts]
        joined = bytearray().join(chain.from_iterable(zip(*pieces, strict=True)))
        return torch.frombuffer(joined, dtype=values.dtype).view(-1, *values.shape)

    def advance(self, deadline: float) -> bool:
        """Completes the oldest meeting, if the others come in time."""
        for sender in self._senders:
            if not sender.has_message(deadline):
                return False
        meeting = self._open.popleft()
        meeting.messages = [sender.take() for sender in self._senders]
        meeting.messages.insert(self._place, meeting.own)
        return True


class Meeting:
    """One message of each rank. All are equally long."""

    messages: list[bytes] | None = None

    def __init__(self, neighbours: Neighbours, own: bytes) -> None:
        self._neighbours, self.own, self._patience = weakref.proxy(neighbours), own, neighbours.timeout
        self._failure: str | None = None

    def ends_within(self, seconds: float) -> bool:
        """Whether `wait` would return or raise at once."""
        deadline = time.monotonic() + min(seconds, self._patience)
        try:
            while self.messages is None and self._failure is None:
                if not self._neighbours.advance(deadline):
                    self._patience -= seconds
                    if self._patience > 0:
                        return False
                    self._failure = (
                        "Timed out waiting for the other ranks. Make the same calls on every rank."
                    )
        except EOFError as error:
            self._failure = f"Connection closed by peer: rank {error} has ended, or has closed its side."
        return True

    def wait(self) -> list[bytes]:
        """Every rank's message, in the team's order."""
        self.ends_within(self._patience)
        if self.messages is None:
            raise StateError(self._failure)
        if len(set(map(len, self.messages))) > 1:
            raise StateError("Another rank was in a different exchange. Make the same calls on every rank.")
        return self.messages


class _Sender:
    """The pipe from one other rank."""

    def __init__(self, rank: int, descriptor: int) -> None:
        self._rank, self._descriptor, self._unread, self._poll = rank, descriptor, bytearray(), select.poll()
        self._poll.register(descriptor, select.POLLIN)

    def has_message(self, deadline: float) -> bool:
        while len(self._unread) < _LENGTH.size or len(self._unread) < self._end():
            if not self._poll.poll(min(max(0.0, deadline - time.monotonic()) * 1000, 2**31 - 1)):
                return False
            if not (arrived := os.read(self._descriptor, 1 << 13)):
                raise EOFError(self._rank)
            self._unread += arrived
        return True

    def take(self) -> bytes:
        end = self._end()
        message = bytes(self._unread[_LENGTH.size : end])
        del self._unread[:end]
        return message

    def _end(self) -> int:
        length: int = _LENGTH.unpack_from(self._unread)[0]
        return _LENGTH.size + length


def _pipe(closing: ExitStack) -> tuple[int, int]:
    ends = os.pipe()
    for end in ends:
        closing.callback(os.close, end)
    return ends


def _mark(token: int) -> str:
    return f"gradkit-{token:x}"
