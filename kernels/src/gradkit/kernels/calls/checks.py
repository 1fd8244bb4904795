"""Argument checks. They all run before a kernel writes anything."""

from collections.abc import Iterable, Mapping
from itertools import compress
from numbers import Real
from operator import attrgetter, eq

import torch
from torch import Tensor

from gradkit.kernels.backend import Scalar, compute_dtype
from gradkit.kernels.calls.column import Column
from gradkit.kernels.compact import Compact, memory_of
from gradkit.kernels.devices import check_device, refuse_capture
from gradkit.kernels.errors import ArgumentError, DtypeError
from gradkit.kernels.selection import check_mode, check_served
from gradkit.kernels.torch_private import holds_own_elements, is_fake, is_transformed

Tensors = Tensor | Iterable[Tensor]

FLOATS = frozenset({torch.float16, torch.bfloat16, torch.float32, torch.float64})
FLOATS_AND_COMPLEX = FLOATS | {torch.complex32, torch.complex64, torch.complex128}
_LARGEST_OFFSET = 1 << 40  # no storage is that long, and 64-bit systems usually allocate far above it
_ALL_OR_NONE = "Make all of the tensors under FakeTensorMode, or none."
_SHAPE, _IS_CUDA = attrgetter("shape"), attrgetter("is_cuda")
_USUAL_TYPES = frozenset({Tensor, torch.nn.Parameter})


def tensor_list(name: str, tensors: Tensors, dtypes: frozenset[torch.dtype] = FLOATS) -> Column:
    """The argument as a list of dense tensors of the given dtypes."""
    if isinstance(tensors, Column) and tensors.dtypes <= dtypes:
        return tensors  # checked already
    if isinstance(tensors, Tensor):
        listed = [tensors]
    elif isinstance(tensors, Iterable):
        listed = list(tensors)
    else:
        raise DtypeError(f"{name} must be a tensor or a list of tensors, not {type(tensors).__name__}.")
    unusual = set(map(type, listed)) - _USUAL_TYPES
    for kind in unusual:
        _check_type(name, kind)
    column = Column(listed, maybe_fake=bool(unusual))
    if not (column.dtypes <= dtypes and has_memory(column)):
        for index, tensor in enumerate(column):
            check_tensor(f"{name}[{index}]", tensor, dtypes)
    if len(column.fakeness) > 1:
        raise ArgumentError(f"Some of {name} are fake and some are real. {_ALL_OR_NONE}")
    if not all(map(_IS_CUDA, column)):  # quicker than comparing their devices
        for device in column.distinct_devices:
            check_device(device)
    if column:
        check_mode(column[0])
    return column


def check_all_fake_or_none(tensors: Mapping[str, Tensor | None]) -> None:
    """A fake tensor names a real device, but has no memory for a kernel on real ones to touch."""
    names = {is_fake(tensor): name for name, tensor in tensors.items() if tensor is not None}
    if len(names) > 1:
        raise ArgumentError(f"{names[True]} is fake and {names[False]} is real. {_ALL_OR_NONE}")


def has_memory(column: Column) -> bool:
    """Whether each tensor has an address. A view of freed storage reports its offset as one."""
    if min(column.addresses, default=0) > _LARGEST_OFFSET:
        return True
    filled = list(compress(column.addresses, column.lengths))  # an empty tensor has no address
    return bool(filled) and all(filled) and all(map(has_storage, compress(column, column.lengths)))


def has_storage(tensor: Tensor) -> bool:
    tensor = memory_of(tensor)
    return tensor.data_ptr() != tensor.storage_offset() * tensor.element_size()


def checked_columns(
    lists: Mapping[str, Tensors], written: int, dtypes: frozenset[torch.dtype] = FLOATS
) -> list[Column]:
    """The lists of an operation that goes element by element, and writes the first `written` of them."""
    columns = {name: tensor_list(name, tensors, dtypes) for name, tensors in lists.items()}
    _check_aligned(columns)
    check_all_fake_or_none({name: column[0] for name, column in columns.items() if column})
    for name in list(columns)[:written]:
        check_writable(name, columns[name])
    return list(columns.values())


def _check_aligned(lists: Mapping[str, Column]) -> None:
    """The lists are equally long, and corresponding tensors share shape and device."""
    (lead_name, lead), *others = lists.items()
    for name, tensors in others:
        if len(tensors) != len(lead):
            raise ArgumentError(
                f"{lead_name} has {len(lead)} tensors and {name} has {len(tensors)}. Pass equally many."
            )
        # Shapes are compared one by one: a list of thousands would set off the garbage collector.
        if tensors.devices != lead.devices or not all(map(eq, map(_SHAPE, lead), map(_SHAPE, tensors))):
            index = next(i for i, tensor in enumerate(tensors) if _describe(tensor) != _describe(lead[i]))
            raise ArgumentError(
                f"{lead_name}[{index}] is {_describe(lead[index])} and {name}[{index}] is "
                f"{_describe(tensors[index])}. Kernels neither broadcast nor move tensors: make them match."
            )


def check_writable(name: str, tensors: Column) -> None:
    """No tensor holds one element in several places, as the result of `expand` does, or lacks a back end."""
    check_served(tensors)
    if tensors.contiguous or tensors.is_known_writable:
        return
    for index, tensor in enumerate(tensors):
        if tensor.numel() and _repeats_elements(tensor):
            raise ArgumentError(
                f"{name}[{index}] has elements that share memory (shape {tuple(tensor.shape)}, strides "
                f"{tensor.stride()}), so it cannot be written. Pass a clone()."
            )
    tensors.is_known_writable = True


def checked_scalar(name: str, value: Scalar, tensors: Column) -> Scalar:
    """A float, or a 0-d fp32 or fp64 tensor on the device of all `tensors`."""
    if not isinstance(value, Tensor):
        if not isinstance(value, float | Real):
            raise DtypeError(f"{name} must be a float or a 0-d tensor, not {type(value).__name__}.")
        return float(value)
    if value.numel() != 1 or value.is_complex() or not holds_own_elements(type(value)):
        raise ArgumentError(f"{name} must be a float or a plain, real 0-d tensor, not {_describe(value)}.")
    check_scalar_memory(name, value, tensors)
    strangers = tensors.distinct_devices - {value.device}
    if not strangers:
        # A copy, since the scalar may be an element of a tensor that is about to be written.
        flat = value.detach().reshape(()) if value.requires_grad or value.dim() else value
        return flat.to(compute_dtype(value), copy=True)
    if value.is_cpu:
        refuse_capture(f"A replay would keep the value that {name} has now. Make it a tensor on the GPU.")
        return float(value.detach())  # already on the host, so nothing waits
    raise ArgumentError(f"{name} is on {value.device}, but a tensor is on {strangers.pop()}. Move {name}.")


def check_scalar_memory(name: str, value: Tensor, tensors: Column) -> None:
    check_dense(name, value)
    if is_fake(value) and False in tensors.fakeness:
        raise ArgumentError(f"{name} is fake, and the tensors that it applies to are real. {_ALL_OR_NONE}")


def _check_type(name: str, kind: type) -> None:
    if not issubclass(kind, Tensor) or not (holds_own_elements(kind) or issubclass(kind, Compact)):
        raise DtypeError(
            f"{name} holds a {kind.__name__}, but kernels take plain tensors. "
            "For a DTensor, pass its to_local()."
        )


def check_tensor(name: str, tensor: Tensor, dtypes: frozenset[torch.dtype]) -> None:
    """The argument is a dense tensor of one of the given dtypes."""
    if type(tensor) not in _USUAL_TYPES:
        _check_type(name, type(tensor))
    if tensor.dtype not in dtypes:
        accepted = ", ".join(sorted(str(dtype).removeprefix("torch.") for dtype in dtypes))
        raise DtypeError(f"{name} is {tensor.dtype}. Convert it to one of: {accepted}.")
    check_dense(name, tensor)


def check_dense(name: str, tensor: Tensor) -> None:
    """The argument's elements lie in memory at its strides, unless it is fake or `meta`."""
    if not tensor.is_cuda:
        check_device(tensor.device)
    if tensor.layout is not torch.strided:
        raise DtypeError(f"{name} is {tensor.layout}. Pass its to_dense() or its values.")
    if is_transformed(tensor):
        raise DtypeError(
            f"{name} is wrapped by a torch.func transform such as vmap, grad or functionalize, and has no "
            "memory of its own. Make the call outside the transform, on what that returns."
        )
    if (
        (tensor.is_cpu or tensor.is_cuda)
        and not is_fake(tensor)
        and tensor.numel()
        and not has_storage(tensor)
    ):
        raise ArgumentError(f"{name} has no memory: its storage was freed. Pass a tensor that holds values.")


def _repeats_elements(tensor: Tensor) -> bool:
    reach = 0
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size > 1 and stride <= reach:
            return True
        reach += stride * (size - 1)
    return False


def _describe(tensor: Tensor) -> str:
    return f"of shape {tuple(tensor.shape)} on {tensor.device}"
