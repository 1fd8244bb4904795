"""One process that plays one rank of a large world, with collectives that move nothing."""

from contextlib import contextmanager

import torch.distributed as dist
import torch.testing._internal.distributed.fake_pg  # noqa: F401  (registers the back end)


@contextmanager
def fake_world(size, rank=0, backend="fake"):
    """On `meta` tensors any read by the host raises, so code that runs here never waits for a device."""
    dist.init_process_group(backend, store=dist.HashStore(), world_size=size, rank=rank)
    try:
        yield
    finally:
        dist.destroy_process_group()
