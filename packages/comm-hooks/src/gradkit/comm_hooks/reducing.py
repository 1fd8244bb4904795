"""Hooks that all-reduce DDP's own buckets.

DDP inspects each hook: the second argument must be called `bucket`, and annotations must not be strings.
"""

import torch
import torch.distributed as dist
from torch import Tensor
from torch.futures import Future

from gradkit.comm_hooks.torch_private import GradBucket
from gradkit.core import ArgumentError, Transport
from gradkit.core.internal import WireLike, as_wire, world_cache


def allreduce_hook(state: dist.ProcessGroup | None, bucket: GradBucket) -> Future[Tensor]:
    """Averages over the group `state`, or the world for None. 16-bit buckets are summed in fp32."""
    return reduce_bucket(state, bucket, wire=None)


def sum_hook(state: dist.ProcessGroup | None, bucket: GradBucket) -> Future[Tensor]:
    """As `allreduce_hook`, without dividing by the number of ranks."""
    return reduce_bucket(state, bucket, wire=None, average=False)


def bf16_hook(state: dist.ProcessGroup | None, bucket: GradBucket) -> Future[Tensor]:
    """Averages with bf16 on the wire and fp32 sums, so the error does not grow with the ranks."""
    return reduce_bucket(state, bucket, wire=torch.bfloat16)


def fp16_hook(state: dist.ProcessGroup | None, bucket: GradBucket) -> Future[Tensor]:
    """As `bf16_hook` with fp16. It divides before it sends, so a mean that fits does not overflow."""
    return reduce_bucket(state, bucket, wire=torch.float16)


def reduce_bucket(
    group: dist.ProcessGroup | None, bucket: GradBucket, wire: torch.dtype | None, *, average: bool = True
) -> Future[Tensor]:
    if group is not None and not isinstance(group, dist.ProcessGroup):
        raise ArgumentError(f"This hook's state is a process group or None, not {type(group).__name__}.")
    buffer = bucket.buffer()
    scale = 1 / dist.get_world_size(group) if average else 1.0
    if buffer.is_sparse:
        return _reduce_sparse(group, buffer, scale)
    transport = shared_transport(group, buffer, wire)
    return transport.all_reduce(buffer, scale=scale, squares=False).as_future(buffer)


def shared_transport(group: dist.ProcessGroup | None, values: Tensor, wire: WireLike) -> Transport:
    """One transport for all hooks on a group, whose state is too plain to hold one."""
    name = (group or dist.group.WORLD).group_name  # type: ignore[union-attr]
    transports: list[Transport] = world_cache().setdefault(("hooks", name, values.device, values.dtype), [])
    wanted = as_wire(wire, values.dtype)
    transport = next((each for each in transports if each.wire == wanted), None)
    if transport is None:
        transport = Transport(group, values.device, dtype=values.dtype, wire=wanted)
        transports.append(transport)
    return transport


def _reduce_sparse(group: dist.ProcessGroup | None, buffer: Tensor, scale: float) -> Future[Tensor]:
    """Sparse buckets have no wire format: the back end sums them, in fp32 or wider."""
    wide = buffer.to(torch.promote_types(buffer.dtype, torch.float32))
    summed: Future[list[Tensor]] = dist.all_reduce(wide, group=group, async_op=True).get_future()
    return summed.then(lambda done: (done.value()[0] * scale).to(buffer.dtype))
