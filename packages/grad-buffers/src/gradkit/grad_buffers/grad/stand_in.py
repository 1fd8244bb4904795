"""The tensor in `.grad`. It has no memory: each operation on it is answered from the buffers.

Its views are stand-ins too, so every write is seen, and none can outlive the values that it showed.
"""

import functools
import weakref
from collections.abc import Callable, Sequence
from itertools import repeat
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from gradkit.core import StateError
from gradkit.core.internal import StandsForGradient, is_dtensor, leaves_of, map_leaves
from gradkit.grad_buffers.grad.shortcuts import SHORTCUTS, ZEROING
from gradkit.grad_buffers.layout.members import Member
from gradkit.grad_buffers.torch_private import (
    DDPS_COPIES,
    NO_BACKWARD,
    backward_id,
    decomposed,
    take_foreach_way,
)
from gradkit.kernels.internal import (
    Dispatched,
    as_plain,
    is_view_operation,
    untraced,
    wait_if_collective,
    without_memory,
    written_by,
)

if TYPE_CHECKING:
    from gradkit.grad_buffers.grad.grads import Grads

aten = torch.ops.aten
_PLAIN_ARGUMENTS = frozenset({Tensor, float, int, torch.dtype, type(None)})


class StandIn(Dispatched, StandsForGradient):
    """Its shape, strides and offset say which elements of the whole gradient it shows."""

    _viewed: "StandIn | None" = None  # for a view, the one that is or was `.grad`
    _grads: "Callable[[], Grads | None]"
    _number: int
    _kept: Callable[[], Tensor] | None = None  # its own values, once the buffers have moved on

    @staticmethod
    def like(member: Member) -> "StandIn":
        form = torch.empty_strided(member.shape, member.strides, dtype=member.grad_dtype, device="meta")
        return without_memory(StandIn, form, member.device)

    def bind(self, grads: "Grads", number: int) -> None:
        self._viewed, self._grads, self._number = None, weakref.ref(grads), number

    def keep(self, fetch: Callable[[], Tensor]) -> None:
        dtype = self.dtype
        self._kept = functools.cache(lambda: fetch().to(dtype))

    def is_same_as(self, root: Tensor) -> bool:
        return self._root is root and (self.shape, self.stride()) == (root.shape, root.stride())

    @property
    def is_as_parameter(self) -> bool:
        """Whether each of its elements belongs to the parameter's element of the same index."""
        return self.is_same_as(self._root)

    @untraced
    def whole(self) -> Tensor:
        with torch.inference_mode(False), torch.no_grad():
            (values,) = _values_of([self._root])
            return self._within(
                values if self.dtype == self._root.dtype else as_plain(values, self._root.dtype)
            )

    def plain(self) -> Tensor:
        """A plain tensor in its place: its own memory, if it has any."""
        return self._within(self._root._kept()) if self._root._kept else self.clone()

    @classmethod
    @untraced
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is aten.add_.Tensor and _has_arrived(args, kwargs):  # the first gradient of most passes
            return args[0]
        if (result := _on_current_list(func, args, kwargs)) is not NotImplemented:
            return result
        tensors = [leaf for leaf in leaves_of((args, kwargs)) if isinstance(leaf, Tensor)]
        if any(map(is_dtensor, tensors)):
            return NotImplemented  # it comes back as operations on the local tensors
        if (result := decomposed(func, args, kwargs)) is not NotImplemented:
            return result
        if is_view_operation(func):
            return _view(func, args, kwargs)
        stand_ins = [tensor for tensor in tensors if isinstance(tensor, StandIn)]
        with torch.inference_mode(False), torch.no_grad():  # what the buffers make outlives the call
            if backward_id() != NO_BACKWARD:
                result = _during_backward(func, args, kwargs, stand_ins)
            if result is NotImplemented and func in SHORTCUTS:
                result = _by_shortcut(func, args, kwargs, len(stand_ins))
        return _on_wholes(func, args, kwargs, stand_ins) if result is NotImplemented else result

    # What torch would take from the memory, with no operation.

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, values: Tensor) -> None:
        root = self._root
        if (values.shape, values.dtype, values.device) == (self.shape, self.dtype, self.device):
            if not (isinstance(values, StandIn) and values.is_same_as(self)):
                self.copy_(values.detach())
        elif self is root and (grads := root._live()) is not None:
            grads.members[root._number].parameter.grad = values  # as `model.to()` does
        else:
            raise StateError("This `.grad` cannot take data of another kind. Assign the parameter's `.grad`.")

    def numpy(self, *, force: bool = False) -> Any:
        return self._mirrored().numpy(force=force)

    def data_ptr(self) -> int:
        return self._mirrored(by_address=True).data_ptr()

    def __dlpack__(self, **options: Any) -> Any:
        return self._mirrored().__dlpack__(**options)

    def share_memory_(self) -> "StandIn":
        return self

    @property
    def _root(self) -> "StandIn":
        return self if self._viewed is None else self._viewed

    @property
    def _is_all(self) -> bool:
        """Whether it shows each element once."""
        root = self._root
        if self is root or self.is_same_as(root):
            return self.dtype == root.dtype
        return self.dtype == root.dtype and self.numel() == root.numel() and self.is_contiguous()

    def _owner(self) -> "Grads | None":
        """Of a root: the buffers, unless they have closed or have left it values of its own."""
        grads = self._grads() if self._kept is None else None
        return grads if grads is not None and vars(grads) else None

    def _live(self) -> "Grads | None":
        """The same, once they have taken in what the script did to this `.grad`."""
        if (grads := self._owner()) is not None:
            grads.notice_for([self._number])
            return grads if self._kept is None else None
        if self._kept is None:
            raise StateError("This `.grad` belonged to buffers that have closed. clone() it before that.")
        return None

    def _within(self, whole: Tensor) -> Tensor:
        """The elements that it shows of a tensor that is laid out as its root is."""
        if self._viewed is None:
            return whole
        flat = whole.as_strided((whole.numel(),), (1,))
        flat = flat if self.dtype == self._root.dtype else flat.view(self.dtype)
        return flat.as_strided(self.shape, self.stride(), flat.storage_offset() + self.storage_offset())

    @untraced
    def _mirrored(self, by_address: bool = False) -> Tensor:
        root = self._root
        with torch.inference_mode(False), torch.no_grad():
            if (grads := root._live()) is None:
                return self._within(_values_of([root])[0])
            grads.before_use([root._number])
            return self._within(grads.mirrors.hand_out(root._number, by_address))


take_foreach_way(StandIn)


def _by_buffers(roots: Sequence[StandIn]) -> "dict[Grads, dict[int, int]]":
    """For those that are not merely kept, their positions and their members' numbers."""
    found: dict[Grads, dict[int, int]] = {}
    for position, root in enumerate(roots):
        if (grads := root._live()) is not None:
            found.setdefault(grads, {})[position] = root._number
    for grads, numbers in found.items():
        grads.before_use(list(numbers.values()))
    return found


def _values_of(roots: Sequence[StandIn]) -> list[Tensor]:
    values: dict[int, Tensor] = {}
    for grads, numbers in _by_buffers(roots).items():
        values.update(zip(numbers, grads.reader.read(list(numbers.values())), strict=True))
    return [values[at] if root._kept is None else root._kept() for at, root in enumerate(roots)]


def _view(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    viewed, *rest = args
    if not isinstance(viewed, StandIn) or torch.Tag.inplace_view in func.tags:
        raise StateError(
            f"A `.grad` that lies in gradient buffers cannot take part in {func.__name__}, which changes "
            "what memory a tensor has. Use the form without the underscore, or a clone()."
        )
    root = viewed._root
    room = torch.empty(root.nbytes // viewed.element_size(), dtype=viewed.dtype, device="meta")
    shown = func(room.as_strided(viewed.shape, viewed.stride(), viewed.storage_offset()), *rest, **kwargs)

    def stand_in_for(form: Tensor) -> StandIn:
        view = without_memory(StandIn, form, root.device)
        view._viewed = root
        return view

    with torch.inference_mode(False):  # a view of a normal tensor is a normal tensor
        return map_leaves(Tensor, stand_in_for, shown)


def _during_backward(func: Any, args: Sequence[Any], kwargs: dict[str, Any], stand_ins: list[StandIn]) -> Any:
    root = stand_ins[0]._root
    if (grads := root._owner()) is None:
        return NotImplemented
    if func in DDPS_COPIES and grads.backward.is_ddps_access(root._number):
        return None if isinstance(args[0], list) else kwargs.get("out", args[0])
    if func is aten.add.Tensor and _has_arrived(args, kwargs, is_in_place=False):
        return args[1].clone()
    return NotImplemented


def _has_arrived(args: Sequence[Any], kwargs: dict[str, Any], is_in_place: bool = True) -> bool:
    """Whether a sum is a backward's new gradient, which the buffers have then taken."""
    root, term = args
    if kwargs or backward_id() == NO_BACKWARD or not isinstance(root, StandIn) or root._viewed is not None:
        return False
    if not isinstance(term, Tensor) or isinstance(term, StandIn) or is_dtensor(term):
        return False
    if (grads := root._owner()) is None:
        return False
    with torch.inference_mode(False), torch.no_grad():
        return grads.backward.arrives(root._number, term, is_in_place)


def _on_current_list(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """`_by_shortcut` for what a clip passes: many `.grad`s of the same buffers, and plain arguments."""
    if func not in SHORTCUTS or func in ZEROING or type(args[0]) is not list or backward_id() != NO_BACKWARD:
        return NotImplemented
    (first, *_), *others = args
    if type(first) is not StandIn or not _PLAIN_ARGUMENTS.issuperset(map(type, [*others, *kwargs.values()])):
        return NotImplemented
    with torch.inference_mode(False), torch.no_grad():
        if (grads := first._root._owner()) is None or (numbers := grads.numbers_of(args[0])) is None:
            return NotImplemented
        grads.before_use(numbers)
        found = SHORTCUTS[func](grads.reader, numbers, first, *others, **kwargs)
        if found is None:
            grads.after_write(numbers)
    return list(found) if type(found) is tuple else found


def _by_shortcut(func: Any, args: Sequence[Any], kwargs: dict[str, Any], count: int) -> Any:
    """The shortcut takes the stand-ins of a list that it can, and the operation itself the rest."""
    is_list = isinstance(args[0], list)
    tensors = args[0] if is_list else [args[0]]
    if count != sum(isinstance(tensor, StandIn) for tensor in tensors):
        return NotImplemented
    positions = [at for at, tensor in enumerate(tensors) if isinstance(tensor, StandIn) and tensor._is_all]
    roots = [tensors[at]._root for at in positions]
    if func in ZEROING and roots and (owner := roots[0]._owner()) is not None:
        owner.backward.recover(is_zeroing=True)
    results: dict[int, Any] = {}
    for grads, places in _by_buffers(roots).items():
        numbers = list(places.values())
        found = SHORTCUTS[func](grads.reader, numbers, tensors[0], *args[1:], **kwargs)
        if found is NotImplemented:
            return found
        results.update(zip((positions[at] for at in places), found or repeat(None), strict=False))
        if found is None:
            grads.after_write(numbers)
    if not results:
        return NotImplemented
    if rest := [at for at in range(len(tensors)) if at not in results]:
        others = [tensors[at] for at in rest]
        found = _on_wholes(func, (others, *args[1:]), kwargs, [t for t in others if isinstance(t, StandIn)])
        results.update(zip(rest, found or repeat(None), strict=False))
    if results[0] is None:
        return None if is_list else args[0]
    return [results[at] for at in range(len(tensors))] if is_list else results[0]


def _on_wholes(func: Any, args: Sequence[Any], kwargs: dict[str, Any], stand_ins: list[StandIn]) -> Any:
    """Runs any operation on the whole gradients, and stores what it wrote."""
    roots = list({id(each._root): each._root for each in stand_ins}.values())
    written = {id(each._root) for each in written_by(func, args, kwargs) if isinstance(each, StandIn)}
    with torch.inference_mode(False), torch.no_grad():
        precise = dict(zip(map(id, roots), _values_of(roots), strict=True))
        shown = {id(root): as_plain(precise[id(root)], root.dtype) for root in roots}
        real = {id(each): each._within(shown[id(each._root)]) for each in stand_ins}
    real_args, real_kwargs = map_leaves(StandIn, lambda each: real[id(each)], (args, kwargs))
    result = func(*real_args, **real_kwargs)
    wait_if_collective(func, result)
    with torch.inference_mode(False), torch.no_grad():
        for root in roots:
            if id(root) in written and (grads := root._live()) is not None:
                before, after = precise[id(root)], shown[id(root)]
                if after is not before:  # elements that it left alone keep the bits that `.grad` cannot show
                    after = torch.where(after == before.to(after.dtype), before, after.to(before.dtype))
                grads.contents.put(root._number, after)
                grads.after_write([root._number])
    originals = {id(real[id(each)]): each for each in stand_ins}
    return map_leaves(Tensor, lambda tensor: originals.get(id(tensor), tensor), result)
