"""Starting every rank from the first one's weights."""

from collections.abc import Iterator, Sequence
from contextlib import nullcontext

import torch
import torch.distributed as dist
from torch import Tensor

from gradkit.core.internal import Team, local_tensor
from gradkit.grad_buffers.layout.members import Members, copies_along
from gradkit.grad_buffers.layout.settings import Settings

BROADCAST_BYTES = 16 << 20


@torch.no_grad()
def broadcast_weights(members: Members, settings: Settings) -> None:
    """Gives every rank the weights of the first rank that holds a copy of them."""
    weights = [local_tensor(member.parameter) for member in members]
    frozen = copies_along(members.frozen, settings.reducing_team)
    broadcast(settings.reducing_team, [*weights, *frozen.values()])
    for (_, team), sharing in members.by_shared_sum.items():
        broadcast(team, [local_tensor(member.parameter) for member in sharing])


@torch.no_grad()
def broadcast(team: Team, tensors: Sequence[Tensor]) -> None:
    if team.size == 1:
        return
    for batch in _batches(tensors):
        flat = torch.cat([tensor.reshape(-1) for tensor in batch]).to(team.carrier(batch[0].device))
        dist.broadcast(flat.view(torch.uint8), group=team.group, group_src=0)
        if team.index:
            for tensor, values in zip(batch, flat.split([tensor.numel() for tensor in batch]), strict=True):
                overwrite(tensor, values.view(tensor.shape))


def overwrite(tensor: Tensor, values: Tensor) -> None:
    """Unseen by autograd, which may have saved the tensor for a backward that is still to come."""
    if 0 not in tensor.stride() or tensor.numel() == 1:  # an expanded one cannot be written to
        with torch.inference_mode() if tensor.is_inference() else nullcontext():
            tensor.data.copy_(values)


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
