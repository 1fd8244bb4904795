"""Refusing to write one rank's shard of the state, which a script from DDP would take for all of it.

Asking for a state dict is harmless: frameworks do so on every rank. Only pickling one is refused.
"""

from collections.abc import Sequence
from multiprocessing.reduction import ForkingPickler
from typing import Any, NoReturn

from gradkit.core import CheckpointError
from gradkit.step.rules.rule import Group

_MESSAGE = """\
Under ZeRO this is only one rank's shard of the optimizer state, so the rest would be lost. Nothing usable \
was written, and torch.save has emptied its file. Gather the state first:

    optimizer.consolidate_state_dict(to=0)  # on every rank, so outside any `if rank == 0`
    if rank == 0:
        torch.save(optimizer.state_dict(), path)

Or have every rank call gradkit.step.save_checkpoint(folder, model, optimizer), or save its own \
optimizer.shard_state_dict(). In a framework, give compose() the optimizer that Accelerate has prepared, or \
use ComposedTrainer or ComposedStrategy, which gather it themselves."""


def refusal_to_write() -> NoReturn:
    raise CheckpointError(_MESSAGE)


def are_sharded(groups: Sequence[Group]) -> bool:
    return any(shard.team for group in groups for shard in group.shards)


class _Unwritable(str):
    """As a key, it outlasts code that rebuilds a dict, and it is there even if this rank has no tensors."""

    __slots__ = ()

    def __reduce_ex__(self, protocol: Any) -> NoReturn:
        refusal_to_write()

    def __copy__(self) -> "_Unwritable":
        return self

    def __deepcopy__(self, memo: object) -> "_Unwritable":
        return self


# dcp.async_save may write from another process.
ForkingPickler.register(_Unwritable, lambda key: (str, (str(key),)))


def guard(state_dict: dict[str, Any]) -> None:
    entries = [(_Unwritable(key) if key == "state" else key, value) for key, value in state_dict.items()]
    state_dict.clear()
    state_dict.update(entries)
