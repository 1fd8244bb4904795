"""Compact sums as a tensor that takes any torch operation.

Its views are compact too. Any other operation runs on an fp32 copy of the blocks that it touches, and what it
wrote is stored again. Lists, and operations that go element by element, are copied a part at a time.
"""

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradkit.kernels.calls.checks import FLOATS
from gradkit.kernels.calls.launches import slices
from gradkit.kernels.calls.overlap import in_memory_order, span_of
from gradkit.kernels.compact import BLOCK, Compact, compact_bytes
from gradkit.kernels.errors import StateError
from gradkit.kernels.nested import leaves_of, map_leaves
from gradkit.kernels.ops.elementwise.api import cast_scale_accumulate_
from gradkit.kernels.torch_private import (
    is_view_operation,
    untraced,
    wait_if_collective,
    without_memory,
    written_by,
)

aten = torch.ops.aten

# 64 MiB in fp32: a GPU takes longer for that than its host does to launch it.
PART_ELEMENTS = 1 << 24

# They take only the form of their tensor.
_MAKING = {aten.new_empty, aten.new_empty_strided, aten.new_zeros, aten.new_ones, aten.new_full}
_MAKING |= {aten.empty_like, aten.zeros_like, aten.ones_like, aten.full_like}


class _Memory(NamedTuple):
    codes: Tensor
    exponents: Tensor
    ends: Collection[int]


def compact_zeros(numel: int, device: torch.device, ends: Collection[int] = ()) -> Tensor:
    """A vector of whole blocks. After each of `ends`, the rest of that block is padding."""
    return compact_over(torch.zeros(compact_bytes(numel), dtype=torch.uint8, device=device), numel, ends)


def compact_over(room: Tensor, numel: int, ends: Collection[int] = ()) -> Tensor:
    """The same, in bytes that may hold anything. Zeroing its elements is then enough to make them zeros."""
    codes, exponents = room[: compact_bytes(numel)].split([2 * numel, numel // BLOCK])
    return compact_of(codes.view(torch.float16), exponents.zero_(), ends)


def compact_of(codes: Tensor, exponents: Tensor, ends: Collection[int]) -> Tensor:
    return _showing(codes, _Memory(codes, exponents, ends))


def as_plain(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """`tensor.to(dtype)`, which for a compact one is always a copy."""
    return tensor.to(dtype, copy=isinstance(tensor, Compact))


class CompactTensor(Compact):
    _memory: _Memory

    @classmethod
    @untraced
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if len(types) > 1:
            return NotImplemented  # a DTensor or a `.grad` comes back with what it stands for
        # Below autograd, as in the answer to a `.grad`, operations such as `reshape` arrive whole.
        if (result := func.decompose(*args, **kwargs)) is not NotImplemented:
            return result
        if is_view_operation(func):
            return _view(func, args, kwargs)
        if func.overloadpacket in _MAKING:
            return func(args[0].codes, *args[1:], **kwargs | {"dtype": kwargs.get("dtype") or torch.float32})
        if func is aten.zero_.default:
            args[0].codes.zero_()
            return args[0]
        if func is aten.record_stream.default:
            return func(args[0].codes, *args[1:])
        # Entering the mode again lets torch count writes, and break such operations up.
        with torch.inference_mode(torch.is_inference_mode_enabled()), torch.no_grad():
            for way in (_by_kernel, _entry_by_entry, _part_by_part):
                if (result := way(func, args, kwargs)) is not NotImplemented:
                    return result
            return _on_copies(func, args, kwargs)

    # What torch would take from the memory, with no operation.

    def data_ptr(self) -> int:
        raise _no_fp32_memory("an address")

    def numpy(self, *, force: bool = False) -> Any:
        if not force:
            raise _no_fp32_memory("an array that shares its memory")
        return self.clone().numpy(force=True)

    def __dlpack__(self, **options: Any) -> Any:
        raise _no_fp32_memory("memory to share")

    @property
    def _run(self) -> range:
        """From its first element to its last, among those of its memory."""
        start = int(self.storage_offset() - self._memory.codes.storage_offset())
        return range(start, start + (span_of(self.codes) // self.codes.itemsize if self.numel() else 0))

    def _blocks(self) -> "CompactTensor":
        """A vector of the blocks that it touches."""
        run, memory = self._run, self._memory
        stop = run.stop if run.stop in memory.ends else run.stop + -run.stop % BLOCK
        return _showing(memory.codes[run.start - run.start % BLOCK : stop], memory)


def _showing(codes: Tensor, memory: _Memory) -> CompactTensor:
    with torch.inference_mode(False):  # a view of a normal tensor is a normal tensor
        tensor = without_memory(CompactTensor, codes, codes.device, torch.float32)
    tensor.codes, tensor._memory = codes, memory
    run = tensor._run
    tensor.exponents = memory.exponents[run.start // BLOCK :]
    has_own_blocks = run.start % BLOCK == 0 and (run.stop % BLOCK == 0 or run.stop in memory.ends)
    tensor.addresses = (codes.data_ptr(), tensor.exponents.data_ptr()) if has_own_blocks or not run else None
    return tensor


def _no_fp32_memory(wanted: str) -> StateError:
    return StateError(
        f"With compact_sums=True, this gradient is not stored as fp32, so it cannot give {wanted}. "
        "Use a clone(), and copy_() that back if you write to it."
    )


def _view(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    viewed, *rest = args
    if torch.Tag.inplace_view in func.tags or func is aten.view.dtype or not isinstance(viewed, Compact):
        raise _no_fp32_memory(f"the memory that {func.__name__} needs")
    memory = args[0]._memory
    return map_leaves(Tensor, lambda codes: _showing(codes, memory), func(viewed.codes, *rest, **kwargs))


def _by_kernel(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """A copy to or from any float takes one pass."""
    if func is aten.copy_.default and _fit_one_kernel(*args[:2]):
        cast_scale_accumulate_(args[0], args[1].detach(), overwrite=True)
        return args[0]
    if func.overloadpacket.__name__ in ("clone", "_to_copy"):
        options = {name: value for name, value in kwargs.items() if name != "non_blocking"}
        if _fit_one_kernel(copy := torch.empty_like(args[0], **options), args[0]):
            cast_scale_accumulate_(copy, args[0], overwrite=True)
            return copy
    return NotImplemented


def _fit_one_kernel(*tensors: Any) -> bool:
    if not all(type(each) is Tensor or getattr(each, "addresses", None) for each in tensors):
        return False
    if any(each.dtype not in FLOATS or each.layout is not torch.strided for each in tensors):
        return False
    is_alike = len({(each.shape, each.device) for each in tensors}) == 1
    return is_alike and all(view.is_contiguous() for view in in_memory_order(tensors))


def _entry_by_entry(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """An operation on lists would otherwise copy all gradients at once."""
    if not func.__name__.startswith("_foreach_") or len(args[0]) == 1 or "out" in kwargs:
        return NotImplemented
    if any(isinstance(each, Tensor) and each.dim() for each in args):  # it has a number for each entry
        return NotImplemented
    results = [
        func(*(each[at : at + 1] if isinstance(each, list) else each for each in args), **kwargs)
        for at in range(len(args[0]))
    ]
    return None if results[0] is None else [result for (result,) in results]


def _part_by_part(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """A large gradient that is changed by numbers alone, as by a clamp."""
    target, *others = args
    written, tensors = written_by(func, args, kwargs), [x for x in leaves_of((others, kwargs)) if _is_many(x)]
    if torch.Tag.pointwise not in func.tags or tensors or len(written) != 1 or written[0] is not target:
        return NotImplemented
    (ordered,) = in_memory_order([target])
    for part in slices(ordered.view(-1) if ordered.is_contiguous() else ordered, PART_ELEMENTS):
        _on_copies(func, [part, *others], kwargs)
    return target


def _is_many(value: object) -> bool:
    return isinstance(value, Compact) or (isinstance(value, Tensor) and value.dim() > 0)


def _on_copies(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    compact = {id(each): each for each in leaves_of((args, kwargs)) if isinstance(each, CompactTensor)}
    blocks = {key: each._blocks() for key, each in compact.items()}
    copies = {key: each.clone() for key, each in blocks.items()}
    shown = {
        key: copies[key].as_strided(each.shape, each.stride(), each._run.start % BLOCK)
        for key, each in compact.items()
    }
    real_args, real_kwargs = map_leaves(CompactTensor, lambda each: shown[id(each)], (args, kwargs))
    result = func(*real_args, **real_kwargs)
    wait_if_collective(func, result)
    for key in compact.keys() & map(id, written_by(func, args, kwargs)):
        blocks[key].copy_(copies[key])
    originals = {id(shown[key]): each for key, each in compact.items()}
    return map_leaves(Tensor, lambda tensor: originals.get(id(tensor), tensor), result)
