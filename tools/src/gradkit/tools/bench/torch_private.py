"""The private names of torch that this package uses: the `_foreach` peers, and fake collectives."""

import importlib

import torch

foreach_add_ = torch._foreach_add_
foreach_copy_ = torch._foreach_copy_
foreach_mul_ = torch._foreach_mul_
foreach_norm = torch._foreach_norm


def fake_collectives() -> str:
    """The name of a process group back end that moves nothing, so one process can play one rank of many."""
    importlib.import_module("torch.testing._internal.distributed.fake_pg")  # registers it
    return "fake"
