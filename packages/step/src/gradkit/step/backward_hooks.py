"""Showing a stage each gradient as autograd makes it, before buffers, DDP or FSDP2 take it."""

import weakref
from collections.abc import Callable, Sequence

from torch import Tensor

from gradkit.core.internal import local_tensor
from gradkit.kernels.internal import never_traced
from gradkit.step.shard import Shard
from gradkit.step.torch_private import gathered_copies


class BackwardHooks:
    """They are removed when this object goes."""

    def __init__(self, shards: Sequence[Shard], hook: Callable[[str, Tensor], object]) -> None:
        copies = gathered_copies([shard.parameter for shard in shards])
        for shard in shards:
            if (leaf := copies.get(id(shard.parameter), shard.parameter)).requires_grad:
                weakref.finalize(self, leaf.register_hook(_showing(shard.name, hook)).remove)


def _showing(name: str, hook: Callable[[str, Tensor], object]) -> Callable[[Tensor | None], None]:
    def show(gradient: Tensor | None) -> None:
        if gradient is not None:
            hook(name, local_tensor(gradient).detach())

    return never_traced(show)
