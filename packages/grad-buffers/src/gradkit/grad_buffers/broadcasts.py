"""Giving every rank the first one's weights and module buffers."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext

import torch
import torch.distributed as dist
from torch import Tensor

from gradkit.core import StateError
from gradkit.core.internal import Team, local_tensor, warn_caller
from gradkit.grad_buffers.members import Members, copies_along, sharing_teams
from gradkit.grad_buffers.settings import Settings
from gradkit.grad_buffers.startup import first_difference

BROADCAST_BYTES = 16 << 20


def warn_about_statistics(members: Members, settings: Settings) -> None:
    """DDP keeps running statistics equal by default, so a model that comes from it may rely on that."""
    modules = [module for _, module in members.modules]
    is_under_ddp = any(isinstance(module, torch.nn.parallel.DistributedDataParallel) for module in modules)
    if settings.broadcast_buffers is not None or settings.reducing_team.size == 1 or is_under_ddp:
        return
    for prefix, module in members.modules:
        if getattr(module, "track_running_stats", False) and not isinstance(module, torch.nn.SyncBatchNorm):
            warn_caller(
                f"{prefix.rstrip('.') or 'The model'} keeps running statistics, which will differ between "
                "the ranks. Pass broadcast_buffers=True to keep them equal, as DistributedDataParallel "
                "does, or False to leave them."
            )
            return


@torch.no_grad()
def broadcast_weights(members: Members, settings: Settings) -> None:
    """Gives every rank the weights of the first rank that holds a copy of them."""
    weights = [local_tensor(member.parameter) for member in members.trainable]
    untrained = copies_along({**members.frozen, **members.module_buffers()}, settings.reducing_team)
    _broadcast(settings.reducing_team, [*weights, *untrained.values()])
    for (_, team), sharing in sharing_teams(members, settings.reducing_team).items():
        _broadcast(team, [local_tensor(member.parameter) for member in sharing])


@torch.no_grad()
def broadcast_module_buffers(
    members: Members, settings: Settings, are_equal: Callable[[object], bool]
) -> None:
    team = settings.reducing_team
    tensors = copies_along(members.module_buffers(), team)
    facts = [(name, f"{tensor.dtype} {tuple(tensor.shape)}") for name, tensor in tensors.items()]
    if not are_equal([fact for _, fact in facts]):
        raise StateError(
            f"The ranks' module buffers cannot be broadcast: {first_difference(team, facts)}. Keep their "
            "shapes equal, or pass broadcast_buffers=False."
        )
    _broadcast(team, list(tensors.values()))


def _broadcast(team: Team, tensors: Sequence[Tensor]) -> None:
    if team.size == 1:
        return
    for batch in _batches(tensors):
        flat = torch.cat([tensor.reshape(-1) for tensor in batch]).to(team.carrier(batch[0].device))
        dist.broadcast(flat.view(torch.uint8), group=team.group, group_src=0)
        if team.index:
            for tensor, values in zip(batch, flat.split([tensor.numel() for tensor in batch]), strict=True):
                if 0 not in tensor.stride() or tensor.numel() == 1:  # an expanded one cannot be written to
                    with torch.inference_mode() if tensor.is_inference() else nullcontext():
                        tensor.copy_(values.view(tensor.shape))


def _batches(tensors: Sequence[Tensor]) -> Iterator[list[Tensor]]:
    filling: dict[object, tuple[list[Tensor], int]] = {}
    for tensor in filter(Tensor.numel, tensors):
        kind = (tensor.dtype, tensor.device.type)
        batch, nbytes = filling.pop(kind, ([], 0))
        batch.append(tensor)
        if nbytes + tensor.nbytes >= BROADCAST_BYTES:
            yield batch
        else:
            filling[kind] = batch, nbytes + tensor.nbytes
    yield from (batch for batch, _ in filling.values())
