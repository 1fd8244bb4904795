"""Refusing, when it is saved, what could not be loaded."""

import functools
import io
from typing import Any

import torch
from torch import Tensor, nn

from gradkit.core import CheckpointError
from gradkit.kernels.internal import span_of
from gradkit.step.torch_private import rejects_key


def encoded(value: Any, what: str) -> bytes:
    """What `torch.save` makes of it, provided that `weights_only` reads that back."""
    try:
        return _round_trip(value)
    except Exception as error:
        cause = next((line.strip() for line in str(error).splitlines() if "Unsupported" in line), repr(error))
        raise CheckpointError(
            f"{what} could not be loaded without running code (weights_only). Use only tensors, numbers, "
            f"strings, lists, tuples and dicts, such as an object's state_dict(). torch says: {cause}"
        ) from error


def plain_values(tensor: Tensor, key: str) -> Tensor:
    """The tensor's elements without its class, which a load would have to import."""
    if not _has_memory(tensor):
        raise CheckpointError(
            f"{key} is a {type(tensor).__name__} that has no memory of its own. Materialise it, or convert "
            "it to a plain tensor."
        )
    if problem := _problem_with(tensor.dtype):
        raise CheckpointError(
            f"{key} has the dtype {tensor.dtype}, which this torch cannot store and copy. Keep it as a view "
            f"of an integer dtype. torch says: {problem}"
        )
    values = tensor.detach()
    return values if type(values) is Tensor else values.as_subclass(Tensor)


def check_entry(module: nn.Module, own_key: str, value: object) -> None:
    """Of the module's state dict."""
    if rejects_key(module, own_key):
        raise CheckpointError(
            f"The model's state_dict() has {own_key}, which its load_state_dict() would not take. Give it "
            "set_extra_state or a load hook for that, or save only the modules that are trained."
        )
    if isinstance(value, Tensor) and value.is_nested and not own_key.endswith("_extra_state"):
        raise CheckpointError(
            f"{own_key} is a nested tensor, which torch cannot load. Keep its parts instead."
        )


def check_not_expanded(tensor: Tensor, key: str) -> None:
    if tensor.numel() and any(
        size > 1 and not step for size, step in zip(tensor.shape, tensor.stride(), strict=True)
    ):
        raise CheckpointError(
            f"{key} is expanded, so a load could not write to it. Clone it, or register it with "
            "persistent=False."
        )


def _has_memory(tensor: Tensor) -> bool:
    if tensor.is_meta or type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__:
        return False
    # A view keeps its shape and offset when its storage is freed, as FSDP does with resize_(0).
    start = tensor.storage_offset() * tensor.itemsize
    return not tensor.numel() or tensor.untyped_storage().nbytes() >= start + span_of(tensor)


@functools.cache
def _problem_with(dtype: torch.dtype) -> str | None:
    try:
        sample = torch.zeros(2, 2 * dtype.itemsize, dtype=torch.uint8, device="cpu").view(dtype)
        _round_trip(sample)
        if not (dtype.is_floating_point or dtype.is_complex or dtype is torch.bool):
            torch.iinfo(dtype)  # which torch's writer asks for
        torch.empty_like(sample)[:, :1].copy_(sample[:, 1:])
    except Exception as error:
        return repr(error)
    return None


def _round_trip(value: Any) -> bytes:
    stream = io.BytesIO()
    torch.save(value, stream)
    stream.seek(0)
    torch.load(stream, map_location="cpu", weights_only=True)
    return stream.getvalue()
