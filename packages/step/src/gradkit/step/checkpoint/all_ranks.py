"""Phases that all ranks pass or fail together, so that an error on one never leaves the others waiting."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

import torch.distributed as dist

from gradkit.core import CheckpointError, GradkitError, NoCheckpointError
from gradkit.core.internal import Team, gather_objects

T = TypeVar("T")


class AllRanks:
    """Anything that can fail belongs inside `together`, and every exchange outside it."""

    def __init__(self, action: str, path: str | os.PathLike[str]) -> None:
        self._team, self._task = Team.of(None), f"Could not {action} {path}"
        self.rank, self.size = self._team.index, self._team.size
        with self.together():
            if "://" in os.fspath(path) or not os.fspath(path):
                raise CheckpointError("Pass the path of a folder on a file system that all ranks share.")
            self.path = Path(os.path.abspath(path))
        calls = dict.fromkeys(self.exchange(f"{action} {self.path}"))
        if len(calls) > 1:
            first, second, *_ = calls
            raise CheckpointError(f"One rank would {first}, and another {second}. Make the same call on all.")

    @contextmanager
    def together(self) -> Iterator[None]:
        """If the block raises on any rank, it raises on all."""
        error: Exception | None = None
        try:
            yield
        except Exception as caught:
            error = caught
        reports = self.exchange(
            None if error is None else (isinstance(error, NoCheckpointError), _cause(error))
        )
        for rank, report in enumerate(reports):
            if report is not None:
                is_absent, cause = report
                where = f" (rank {rank})" if self.size > 1 else ""
                kind = NoCheckpointError if is_absent else CheckpointError
                raise kind(f"{self._task}{where}. {cause}") from error

    def on_first(self, function: Callable[[], T]) -> T:
        """What `function` returns on rank 0, which alone runs it."""
        results: list[Any] = [None]
        with self.together():
            if self.rank == 0:
                results = [function()]
        if self.size > 1:
            with self._watching_peers():
                dist.broadcast_object_list(results, 0, self._team.host_group)
        result: T = results[0]
        return result

    def exchange(self, value: T) -> list[T]:
        with self._watching_peers():
            return gather_objects(self._team, value)

    def collect(self, value: T) -> list[T]:
        """Every rank's value on rank 0, and nothing elsewhere."""
        values = [value] * self.size if self.rank == 0 else None
        if self.size > 1:
            with self._watching_peers():
                dist.gather_object(value, values, 0, self._team.host_group)
        return values or []

    @contextmanager
    def _watching_peers(self) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            raise CheckpointError(
                f"{self._task}. Another rank died or never made the call: {error}"
            ) from error


def _cause(error: Exception) -> str:
    if isinstance(error, GradkitError):
        return str(error)
    link: BaseException | None = error
    while link is not None and not isinstance(link, OSError):  # torch.save buries "No space left on device"
        link = link.__context__
    shown = link if isinstance(link, OSError) and link.errno and type(error) is RuntimeError else error
    return f"{type(shown).__name__}: {shown}"
