"""The calls, which only gradkit's step makes."""

from collections.abc import Sequence

from torch import Tensor
from torch.autograd.graph import increment_version

from gradkit.kernels.calls.checks import checked_columns
from gradkit.kernels.calls.overlap import in_memory_order
from gradkit.kernels.formats.launching import STORED
from gradkit.kernels.selection import built_in_kernel


def join_master_(value: Tensor, weight: Tensor, master: Tensor) -> None:
    """`value` becomes what an update would start from. It may be an fp32 `master` itself."""
    _run("join_master", [value, weight, master], [value])


def split_master_(
    value: Tensor, weight: Tensor, remainder: Tensor | None, step: Tensor, random_offset: int
) -> None:
    """The inverse, with the random bits of that fp32 count and offset, in `value`'s memory order."""
    if remainder is None:
        _run("split_master", [value, weight], [weight], None, step, random_offset % 2**32)
    else:
        _run("split_master", [value, weight, remainder], [weight, remainder], step, random_offset % 2**32)


def _run(name: str, tensors: Sequence[Tensor], written: Sequence[Tensor], *arguments: object) -> None:
    if not tensors[0].numel():
        return
    checked_columns(dict(zip(("value", "weight", "master"), tensors, strict=False)), 0, STORED)
    views = in_memory_order(tensors)
    dense = [view.resolve_neg().contiguous() for view in views]
    built_in_kernel(name, dense[0])(*(each.view(-1) for each in dense), *arguments)
    for tensor, view, copy in zip(tensors, views, dense, strict=True):
        if copy is not view and any(tensor is each for each in written):
            view.copy_(copy)
    increment_version(written)
