"""Narrow state in a state dict, where code that does not know it must be right or loud."""

from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor

from gradkit.core import CheckpointError
from gradkit.core.internal import local_tensor, wrapped_like
from gradkit.kernels.internal import CODES as CODE_DTYPES
from gradkit.step.shards import int8_moments
from gradkit.step.shards.description import CODES, MASTERS, SCALES, State, coded_moments
from gradkit.step.state.shard_tensor import COPIES, ShardTensor, Wrapper, unwrapped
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

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = cls._call_unwrapped(func, args, kwargs, lambda each: each.codes)
        if isinstance(result, Tensor) and result.is_floating_point():
            return cls._call_unwrapped(func, args, kwargs, lambda c: int8_moments.decoded(c.codes, c.scales))
        if args and isinstance(args[0], cls) and func in COPIES:
            return cls(result, args[0].scales.to(local_tensor(result).device, copy=True))
        return result

    def __reduce_ex__(self, protocol: Any) -> Any:
        return Codes, (self.codes, self.scales)

    def size(self, dim: Any = None) -> Any:
        check_dcp_asks_tensors()
        return self.codes.size(dim)

    def _refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise CheckpointError(f"This optimizer's state_dict() {_ASK_TORCH_FOR_IT}")

    # torch.distributed.checkpoint calls these to stage, save and load a tensor.
    new_empty = __create_write_items__ = __create_chunk_list__ = __get_tensor_shard__ = _refuse


torch.serialization.add_safe_globals([Codes])


def presented(state: State, for_checkpoint: bool) -> State:
    """One parameter's. `for_checkpoint` is for torch's, which cuts and joins tensors by their shapes."""
    if for_checkpoint and _REMAINDER in state:  # neither gloo nor NCCL can gather int16
        state = {**state, _REMAINDER: _viewed(state[_REMAINDER], torch.float16)}
    for name in coded_moments(state):
        state = dict(state)
        codes, scales = state[name + CODES], state[name + SCALES]
        if for_checkpoint:
            state[name + SCALES] = _scales_for_any_layout(codes, unwrapped(scales))
        elif isinstance(codes, ShardTensor):
            tag = codes.tag._replace(refusal=_ASK_TORCH_FOR_IT)
            state[name + CODES] = ShardTensor(codes.local, tag)
            state[name + SCALES] = ShardTensor(scales.local, tag)
        else:
            state[name] = Codes(state.pop(name + CODES), scales)
    return state


def as_stored(shown: State) -> State:
    """The inverse, except that scales stay in the form that they have."""
    state = {name: unwrapped(value) for name, value in shown.items()}
    if getattr(state.get(_REMAINDER), "dtype", None) == torch.float16:
        state[_REMAINDER] = _viewed(state[_REMAINDER], torch.int16)
    for name in [name for name, value in state.items() if isinstance(value, Codes)]:
        state[name + CODES] = state.pop(name).codes
    for name in [key.removesuffix(SCALES) for key in state if str(key).endswith(SCALES)]:
        if getattr(state.get(name), "dtype", None) in CODE_DTYPES:
            state[name + CODES] = state.pop(name)
        if state.get(name + CODES) is None:
            del state[name + SCALES]  # torch's AdamW has carried them along
    return state


def _viewed(values: Tensor, dtype: torch.dtype) -> Tensor:
    if isinstance(values, ShardTensor):
        return ShardTensor(_viewed(values.local, dtype), values.tag)
    return wrapped_like(values, local_tensor(values).view(dtype))


def _scales_for_any_layout(codes: Tensor, scales: Tensor) -> Tensor:
    if not isinstance(codes, ShardTensor):
        return int8_moments.for_any_layout(codes, scales)
    tag = codes.tag
    if not tag.has_rows_of_blocks:
        return ShardTensor(int8_moments.for_each_element(codes.local, scales), tag)
    region = int8_moments.region_of_rows(tag.region)
    return ShardTensor(region.view(scales), tag._replace(region=region))
