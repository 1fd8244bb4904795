"""Telling the other ranks which parameters have a gradient here, after each backward that syncs.

`.grad` is None only if no rank has one, and one rank may ask that alone. So this cannot be a collective.
Each rank leaves its part in the c10d store without waiting, and only a rank that asks waits for the answer.
"""

import secrets
from collections import deque
from collections.abc import Sequence
from typing import Any

from gradkit.core import StateError
from gradkit.core.internal import StoreTree, Team, any_of, gather_integers

_KEPT_POSTS = 32  # far more than a rank that still asks can be behind


class Usage:
    def __init__(self, team: Team, store: Any) -> None:
        self._team, self._store, self._tree = team, store, StoreTree(team, store)
        # A store can outlive a world, and its old answers must not pass for new.
        token = 0 if team.index else secrets.randbits(62)
        self._name = f"gradkit-used-{gather_integers(team, [token])[0][0]:x}"
        self._settlements = self._posts = 0
        self._known: list[bytes] = []  # what the last step used, which a rank need not spell out again
        self._to_delete: deque[list[str]] = deque()

    def post(self, used: Sequence[bool]) -> None:
        self._posts += 1
        key = self._key(self._posts)
        if all(used):  # then the others' parts do not matter
            self._tree.file(key, bytes(used))
        else:
            self._tree.give(key, bytes(used), any_of, self._known)
        self._to_delete.append(self._tree.take_made_keys() + ([] if self._team.index else [key]))
        if len(self._to_delete) > _KEPT_POSTS:
            for old in self._to_delete.popleft():
                self._store.delete_key(old)

    def on_any_rank(self) -> list[bool]:
        """As of this rank's last post."""
        try:
            return list(map(bool, self._tree.result(self._key(self._posts))))
        except RuntimeError as error:
            raise StateError(
                f"Whether a `.grad` is None depends on all of {self._team}, and some never finished this "
                f"backward. Run the same backward passes on every rank. ({error})"
            ) from error

    def is_behind(self) -> bool:
        """Whether another rank has posted once more than this one."""
        return self._tree.has_begun(self._key(self._posts + 1))

    def note_settled(self, used: Sequence[bool]) -> None:
        """`used` must be the same on all ranks."""
        self._settlements, self._posts = self._settlements + 1, 0
        if any(used):
            self._known = [bytes(used)]

    def _key(self, post: int) -> str:
        return f"{self._name}/{self._settlements}/{post}"
