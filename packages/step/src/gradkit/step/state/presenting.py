"""Narrow state in a state dict, where code that does not know it must be right or loud."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor

from gradkit.core import CheckpointError
from gradkit.core.internal import dtensor_over, is_dtensor, local_tensor, wrapped_like
from gradkit.kernels.internal import BLOCK, block_count, formats
from gradkit.kernels.internal import CODES as CODE_DTYPES
from gradkit.step.shards import int8_moments as blocks
from gradkit.step.shards.description import CODES, MASTERS, SCALES, State, coded_moments
from gradkit.step.state.shard_tensor import ShardTensor, cuts_in_a_row
from gradkit.step.state.wrapper import COPIES, Wrapper, call_unwrapped
from gradkit.step.torch_private import check_dcp_asks_tensors, without_memory

_REMAINDER = MASTERS[torch.int16]
_ASK_TORCH_FOR_IT = (
    "has 8-bit moments, which torch.distributed.checkpoint takes only from its own get_state_dict() or "
    "get_optimizer_state_dict(). Use those, or gradkit.step.save_checkpoint."
)


class Codes(Wrapper):
    """It computes as its integers, but a cast to floating point, as by torch's loader, gives the moment.

    State dicts pickle it by this name and module.
    """

    codes: Tensor
    scales: Tensor

    def __new__(cls, codes: Tensor, scales: Tensor) -> "Codes":
        self = without_memory(cls, local_tensor(codes))
        self.codes, self.scales = codes, scales
        return self

    def __init__(self, codes: Tensor, scales: Tensor) -> None:
        super().__init__()

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = call_unwrapped(func, args, kwargs, cls, lambda each: each.codes)
        if isinstance(result, Tensor) and result.is_floating_point():
            return call_unwrapped(func, args, kwargs, cls, Codes._values)
        if args and isinstance(args[0], cls) and func in COPIES:
            return cls(result, args[0].scales.to(local_tensor(result).device, copy=True))
        return result

    def _values(self) -> Tensor:
        if not _are_of_blocks(self.codes, self.scales):
            return formats.decoded(self.codes, self.scales)
        return blocks.decoded(self.codes, self.scales)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return Codes, (self.codes, self.scales)

    def size(self, dim: Any = None) -> Any:
        check_dcp_asks_tensors()
        return self.codes.size(dim)

    def new_empty(self, *_: Any, **__: Any) -> NoReturn:
        self.__create_chunk_list__()

    def __create_write_items__(self, *_: object) -> NoReturn:
        self.__create_chunk_list__()

    def __create_chunk_list__(self) -> NoReturn:
        raise CheckpointError(f"This optimizer's state_dict() {_ASK_TORCH_FOR_IT}")

    __get_tensor_shard__ = __create_write_items__


torch.serialization.add_safe_globals([Codes])


def presented(state: Mapping[int, State], for_checkpoint: bool) -> dict[int, State]:
    """`for_checkpoint` is for torch's, which cuts and joins each tensor by its shape alone."""
    result = dict(state)
    for number, own in state.items():
        if for_checkpoint and _REMAINDER in own:  # neither gloo nor NCCL can gather int16
            own = result[number] = {**own, _REMAINDER: _viewed(own[_REMAINDER], torch.float16)}
        for name in coded_moments(own):
            own = result[number] = dict(own)
            codes, scales = own[name + CODES], own[name + SCALES]
            if for_checkpoint:
                own[name + SCALES] = _scales_for_any_layout(codes, scales)
            elif isinstance(codes, ShardTensor):
                position = codes.position._replace(shape=None, refusal=_ASK_TORCH_FOR_IT)
                own[name + CODES], own[name + SCALES] = (
                    ShardTensor(t.local, position) for t in (codes, scales)
                )
            else:
                own[name] = Codes(own.pop(name + CODES), scales)
    return result


def as_stored(values: State, keeps_blocks: Callable[[str, Tensor], bool] = lambda *_: False) -> State:
    """The inverse, for one parameter, with a scale for each element, unless it `keeps_blocks` of codes."""
    values = dict(values)
    if getattr(values.get(_REMAINDER), "dtype", None) == torch.float16:
        values[_REMAINDER] = _viewed(values[_REMAINDER], torch.int16)
    for name in [name for name, each in values.items() if isinstance(each, Codes)]:
        values[name + CODES] = values.pop(name).codes
    for name in [key.removesuffix(SCALES) for key in values if str(key).endswith(SCALES)]:
        if getattr(values.get(name), "dtype", None) in CODE_DTYPES:
            values[name + CODES] = values.pop(name)
        if (codes := values.get(name + CODES)) is None:
            del values[name + SCALES]  # torch's AdamW has carried them along
        elif keeps_blocks(name + CODES, local_tensor(codes)):
            continue
        elif isinstance(scales := values[name + SCALES], Tensor) and _are_of_blocks(codes, scales):
            values[name + SCALES] = blocks.for_each_element(codes, scales)
    return values


def _viewed(values: Tensor, dtype: torch.dtype) -> Tensor:
    if isinstance(values, ShardTensor):
        return ShardTensor(_viewed(values.local, dtype), values.position)
    return wrapped_like(values, local_tensor(values).view(dtype))


def _are_of_blocks(codes: Tensor, scales: Tensor) -> bool:
    """For a slice of one element or none, that is also one for each element."""
    return local_tensor(scales).numel() == block_count(local_tensor(codes).numel())


def _scales_for_any_layout(codes: Tensor, scales: Tensor) -> Tensor:
    """One for each block where rows are whole blocks, as in most matrices. Otherwise one for each element."""
    if isinstance(codes, ShardTensor):
        position, scales = codes.position, local_tensor(getattr(scales, "local", scales))
        is_by_row = position.extent[2:] == sorted(position.extent[2:])
        if is_by_row and _has_rows_of_blocks(position.shape or (), position.cuts_in_a_row):
            by_row = scales if position.is_flat else scales.view(_in_blocks(codes.local.shape))
            return ShardTensor(by_row, position.in_blocks(BLOCK))
        return ShardTensor(blocks.for_each_element(codes.local, scales), position)
    local = local_tensor(codes)
    if not _are_of_blocks(codes, scales):
        return scales
    if not (local.is_contiguous() and _has_rows_of_blocks(codes.shape, cuts_in_a_row(codes))):
        return blocks.for_each_element(codes, scales)
    by_row = scales.view(_in_blocks(local.shape))
    if not is_dtensor(codes):
        return by_row
    whole = torch.empty(_in_blocks(codes.shape), device="meta")
    return dtensor_over(by_row, codes.device_mesh, codes.placements, whole.shape, whole.stride())


def _has_rows_of_blocks(shape: Sequence[int], cuts: int) -> bool:
    return len(shape) > 1 and shape[-1] % (BLOCK * cuts) == 0


def _in_blocks(shape: Sequence[int]) -> tuple[int, ...]:
    return *shape[:-1], shape[-1] // BLOCK
