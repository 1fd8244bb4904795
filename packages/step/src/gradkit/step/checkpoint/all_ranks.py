"""Phases that all ranks pass or fail together, so that an error on one never leaves the others waiting."""

import contextlib
import os
import pickle
import secrets
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeVar, cast

import torch

from gradkit.core import CheckpointError, GradkitError, NoCheckpointError
from gradkit.core.internal import CPU, Team, explaining_gloo, gather_objects, world_cache
from gradkit.step.checkpoint.background import finish_last_save, forget_failures, read_failures
from gradkit.step.torch_private import unregistered_gloo_group

T = TypeVar("T")
R = TypeVar("R")

_GROUP = "gradkit-checkpoints"


class _Failure(NamedTuple):
    message: str
    is_absent: bool = False


class AllRanks:
    """One save or load. It starts once the last save has ended, and all that can fail belongs in a phase."""

    def __init__(self, action: str, path: str | os.PathLike[str]) -> None:
        self._task = f"Could not {action} {path}"
        finish_last_save()
        try:
            world = Team.of(None)
            self._group: Any = _own_group(world) if world.size > 1 else None
        except RuntimeError as error:
            raise CheckpointError(f"{self._task}. The ranks could not connect: {error}") from error
        self.rank, self.size = world.index, world.size

        def announce() -> tuple[str, list[Path]]:
            if "://" in os.fspath(path) or not os.fspath(path):
                raise CheckpointError("Pass the path of a folder on a file system that all ranks share.")
            self.path = Path(os.path.abspath(path))
            return f"{action} {self.path}", read_failures()

        forget_failures(self.combine(announce, _check_start))  # one rank that has asked speaks for all

    def share_out(self, on_each: Callable[[], T], on_first: Callable[[list[T]], Sequence[R]]) -> R:
        """Runs `on_each`. From all ranks' results, rank 0 then makes one answer for each."""
        errors: list[Exception] = []

        def attempt(function: Callable[..., Any], *arguments: Any) -> Any:
            try:
                return function(*arguments)
            except Exception as error:
                errors.append(error)
                where = f" (rank {self.rank})" if self.size > 1 else ""
                return _Failure(f"{self._task}{where}. {_cause(error)}", isinstance(error, NoCheckpointError))

        result, peers = attempt(on_each), range(1, self.size)
        if self.rank == 0:
            results = [result, *map(self._receive, peers)]
            failures = [each for each in results if isinstance(each, _Failure)]
            answers = failures[0] if failures else attempt(on_first, results)
            if isinstance(answers, _Failure):
                answers = [answers] * self.size
            for peer in peers:
                self._send(answers[peer], peer)
            answer: Any = answers[0]
        else:
            self._send(result, 0)
            answer = self._receive(0)
        if isinstance(answer, _Failure):
            kind = NoCheckpointError if answer.is_absent else CheckpointError
            raise kind(answer.message) from (errors.pop() if errors else None)
        return cast("R", answer)

    def combine(self, on_each: Callable[[], T], on_first: Callable[[list[T]], R]) -> R:
        """As `share_out`, with one answer for all."""
        return self.share_out(on_each, lambda results: [on_first(results)] * self.size)

    def on_first(self, function: Callable[[], R]) -> R:
        """What `function` returns on rank 0, which alone runs it."""
        return self.combine(lambda: None, lambda _: function())

    @contextlib.contextmanager
    def together(self) -> Iterator[None]:
        """If the block raises on any rank, it raises on all."""
        errors: list[Exception] = []

        def raise_again() -> None:
            if errors:
                raise errors.pop()

        try:
            yield
        except Exception as error:
            errors.append(error)
        self.combine(raise_again, lambda _: None)

    def _send(self, value: object, rank: int) -> None:
        """torch's object collectives would not do: they look their group up in the world's records."""
        with contextlib.suppress(RuntimeError):  # the next receive finds that it has died, and tells the rest
            content = pickle.dumps(value)
            for part in (len(content).to_bytes(8, "big"), content):
                self._group.send([torch.frombuffer(bytearray(part), dtype=torch.uint8)], rank, 0).wait()

    def _receive(self, rank: int) -> Any:
        def read(length: int) -> bytearray:
            content = bytearray(length)
            self._group.recv([torch.frombuffer(content, dtype=torch.uint8)], rank, 0).wait()
            return content

        try:
            return pickle.loads(read(int.from_bytes(read(8), "big")))
        except RuntimeError as error:
            return _Failure(f"{self._task}. Another rank died or never made the call (rank {rank}): {error}")


def _own_group(world: Team) -> Any:
    """The process group that only checkpoints use. All ranks must make it together, once for each world.

    It never crosses the training's collectives, and a running save outlasts `destroy_process_group()`.
    """
    if world.backend(CPU) == "fake":
        raise CheckpointError("A checkpoint needs every rank, and the fake back end has only this one.")
    if _GROUP not in world_cache():
        # A store can outlive its world, with the addresses that were filed under an old name.
        name = gather_objects(world, f"{_GROUP}-{secrets.token_hex(8)}")[0]
        with explaining_gloo():
            world_cache()[_GROUP] = unregistered_gloo_group(name, world.timeout)
    return world_cache()[_GROUP]


def _check_start(announced: Sequence[tuple[str, list[Path]]]) -> set[Path]:
    first, *others = dict.fromkeys(call for call, _ in announced)
    if others:
        raise CheckpointError(f"One rank would {first}, and another {others[0]}. Make the same call on all.")
    return {path for _, paths in announced for path in paths}


def _cause(error: Exception) -> str:
    if isinstance(error, GradkitError):
        return str(error)
    link: BaseException | None = error
    while link is not None and not isinstance(link, OSError):  # torch.save buries "No space left on device"
        link = link.__context__
    shown = link if isinstance(link, OSError) and link.errno and type(error) is RuntimeError else error
    return f"{type(shown).__name__}: {shown}"
