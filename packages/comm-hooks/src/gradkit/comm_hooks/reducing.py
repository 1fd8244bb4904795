"""Hooks that all-reduce DDP's own buckets.

DDP inspects each hook: the second argument must be called `bucket`, and annotations must not be strings.
"""

import torch
import torch.distributed as dist
from torch import Tensor
from torch.futures import Future

from gradkit.comm_hooks.buckets import reduce_bucket
from gradkit.comm_hooks.torch_private import GradBucket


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
