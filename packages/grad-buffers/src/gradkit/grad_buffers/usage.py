"""Telling the other ranks which parameters have a gradient here, after each backward that syncs.

`.grad` is None only if no rank has one, and one rank may ask that alone. So this cannot be a collective.
Each rank leaves its part in the c10d store without waiting, and only a rank that asks waits for the answer.
"""

import secrets
from collections import deque
from collections.abc import Sequence
from typing import Any

from gradkit.core import StateError
from gradkit.core.internal import Team, gather_integers

_KEPT_KEYS = 32  # far more than a rank that still asks can be behind


class Usage:
    def __init__(self, team: Team, store: Any) -> None:
        self._team, self._store = team, store
        # A store can outlive a world, and its old answers must not pass for new.
        self._name = f"gradkit-used-{gather_integers(team, [secrets.randbits(62)])[0][0]:x}"
        self._settlements = self._posts = 0
        self._to_delete: deque[str] = deque()

    def post(self, used: Sequence[bool]) -> None:
        self._posts += 1
        store, key = self._store, self._key(self._posts)
        if all(used):  # then the others' parts do not matter
            store.set(key, bytes(used))
        else:
            store.append(f"{key}/parts", bytes(used))
            arrived = store.add(f"{key}/arrived", 1)
            if arrived == 1:
                self._to_delete += f"{key}/parts", f"{key}/arrived"
            if arrived == self._team.size:
                parts = store.get(f"{key}/parts")
                store.set(key, bytes(any(parts[at :: len(used)]) for at in range(len(used))))
        if not self._team.index:
            self._to_delete.append(key)
        while len(self._to_delete) > _KEPT_KEYS:
            store.delete_key(self._to_delete.popleft())

    def on_any_rank(self) -> list[bool]:
        """As of this rank's last post."""
        key = self._key(self._posts)
        try:
            self._store.wait([key], self._team.timeout or self._store.timeout)
        except RuntimeError as error:
            raise StateError(
                f"Whether a `.grad` is None depends on all of {self._team}, and some never finished this "
                f"backward. Run the same backward passes on every rank. ({error})"
            ) from error
        return list(map(bool, self._store.get(key)))

    def is_behind(self) -> bool:
        """Whether another rank has posted once more than this one."""
        key = self._key(self._posts + 1)
        return bool(self._store.check([key]) or self._store.check([f"{key}/arrived"]))

    def note_settled(self) -> None:
        self._settlements, self._posts = self._settlements + 1, 0

    def _key(self, post: int) -> str:
        return f"{self._name}/{self._settlements}/{post}"
