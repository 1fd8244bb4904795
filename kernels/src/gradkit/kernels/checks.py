"""Argument checks. They all run before a kernel writes anything."""

from collections.abc import Iterable, Mapping, Sequence
from numbers import Real

import torch
from torch import Tensor

from gradkit.kernels.backend import Scalar
from gradkit.kernels.errors import ArgumentError, DtypeError
from gradkit.kernels.torch_private import holds_own_elements

FLOATS = frozenset({torch.float16, torch.bfloat16, torch.float32, torch.float64})
FLOATS_AND_COMPLEX = FLOATS | {torch.complex32, torch.complex64, torch.complex128}


def tensor_list(
    name: str, tensors: Tensor | Iterable[Tensor], dtypes: frozenset[torch.dtype] = FLOATS
) -> list[Tensor]:
    """The argument as a list of dense tensors of the given dtypes."""
    listed = [tensors] if isinstance(tensors, Tensor) else list(tensors)
    for kind in set(map(type, listed)):
        if not issubclass(kind, Tensor) or not holds_own_elements(kind):
            raise DtypeError(
                f"{name} holds a {kind.__name__}, but kernels take plain tensors. "
                "For a DTensor, pass its to_local()."
            )
    for index, tensor in enumerate(listed):
        if tensor.dtype not in dtypes:
            accepted = ", ".join(sorted(str(dtype).removeprefix("torch.") for dtype in dtypes))
            raise DtypeError(f"{name}[{index}] is {tensor.dtype}. Convert it to one of: {accepted}.")
        if tensor.layout is not torch.strided:
            raise DtypeError(f"{name}[{index}] is {tensor.layout}. Pass its to_dense() or its values.")
    return listed


def check_aligned(lists: Mapping[str, Sequence[Tensor]]) -> None:
    """The lists are equally long, and corresponding tensors share shape and device."""
    (lead_name, lead), *others = lists.items()
    expected = [(tensor.shape, tensor.device) for tensor in lead]
    for name, tensors in others:
        if len(tensors) != len(lead):
            raise ArgumentError(
                f"{lead_name} has {len(lead)} tensors and {name} has {len(tensors)}. Pass equally many."
            )
        found = [(tensor.shape, tensor.device) for tensor in tensors]
        if found != expected:
            index = next(i for i in range(len(lead)) if found[i] != expected[i])
            raise ArgumentError(
                f"{lead_name}[{index}] is {_describe(lead[index])} and {name}[{index}] is "
                f"{_describe(tensors[index])}. Kernels neither broadcast nor move tensors: make them match."
            )


def check_writable(name: str, tensors: Sequence[Tensor]) -> None:
    """No tensor holds one element in several places, as the result of `expand` does."""
    if all(map(Tensor.is_contiguous, tensors)):
        return
    for index, tensor in enumerate(tensors):
        if tensor.numel() and _repeats_elements(tensor):
            raise ArgumentError(
                f"{name}[{index}] has elements that share memory (shape {tuple(tensor.shape)}, strides "
                f"{tensor.stride()}), so it cannot be written. Pass a clone()."
            )


def checked_scalar(name: str, value: Scalar, tensors: Sequence[Tensor]) -> Scalar:
    """A float, or a 0-d fp32 or fp64 tensor on the device of all `tensors`."""
    if not isinstance(value, Tensor):
        if not isinstance(value, float | Real):
            raise DtypeError(f"{name} must be a float or a 0-d tensor, not {type(value).__name__}.")
        return float(value)
    if value.numel() != 1 or value.is_complex() or not holds_own_elements(type(value)):
        raise ArgumentError(f"{name} must be a float or a plain, real 0-d tensor, not {_describe(value)}.")
    value = value.detach().reshape(())
    stranger = next((tensor for tensor in tensors if tensor.device != value.device), None)
    if stranger is None:
        return value if value.dtype == torch.float64 else value.float()
    if value.is_cpu:
        return float(value)  # already on the host, so nothing waits
    raise ArgumentError(f"{name} is on {value.device}, but a tensor is on {stranger.device}. Move {name}.")


def _repeats_elements(tensor: Tensor) -> bool:
    reach = 0
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size > 1 and stride <= reach:
            return True
        reach += stride * (size - 1)
    return False


def _describe(tensor: Tensor) -> str:
    return f"of shape {tuple(tensor.shape)} on {tensor.device}"
