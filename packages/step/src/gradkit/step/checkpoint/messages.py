"""Objects from rank to rank, on a process group that only checkpoints use.

It never crosses the training's collectives, and a save that is under way outlasts `destroy_process_group()`.
torch's object collectives would not do: they look their group up in the world's records.
"""

import pickle
import secrets
from typing import Any

import torch

from gradkit.core import CheckpointError
from gradkit.core.internal import CPU, Team, explaining_gloo, gather_objects, world_cache
from gradkit.step.torch_private import unregistered_gloo_group

_GROUP = "gradkit-checkpoints"


class Messages:
    """The first one of a world makes the group, which all ranks must do together."""

    def __init__(self) -> None:
        world = Team.of(None)
        self.rank, self.size = world.index, world.size
        if self.size == 1:
            return
        if world.backend(CPU) == "fake":
            raise CheckpointError("A checkpoint needs every rank, and the fake back end has only this one.")
        if _GROUP not in world_cache():
            # A store can outlive its world, with the addresses that were filed under an old name.
            name = gather_objects(world, f"{_GROUP}-{secrets.token_hex(8)}")[0]
            with explaining_gloo():
                world_cache()[_GROUP] = unregistered_gloo_group(name, world.timeout)
        self._group = world_cache()[_GROUP]

    def send(self, value: object, rank: int) -> None:
        content = pickle.dumps(value)
        for part in (len(content).to_bytes(8, "big"), content):
            self._group.send([torch.frombuffer(bytearray(part), dtype=torch.uint8)], rank, 0).wait()

    def receive(self, rank: int) -> Any:
        return pickle.loads(self._received(int.from_bytes(self._received(8, rank), "big"), rank))

    def _received(self, length: int, rank: int) -> bytearray:
        content = bytearray(length)
        self._group.recv([torch.frombuffer(content, dtype=torch.uint8)], rank, 0).wait()
        return content
