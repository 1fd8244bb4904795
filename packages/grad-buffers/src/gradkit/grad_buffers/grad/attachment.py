"""What the buffers put on a parameter, such as `main_grad`, and keeping it off the parameter's copies."""

import weakref
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from gradkit.core.internal import GradientStore, attach_layout, leaves_of, set_store, write_count
from gradkit.grad_buffers.layout.bucket import Bucket
from gradkit.grad_buffers.layout.members import Members
from gradkit.grad_buffers.torch_private import pickled_attributes

_LAY_OUT = "_gradkit_lay_out"


class Attachment:
    """A copied or pickled parameter is in no buffers, and a stale `main_grad` would hide its `.grad`."""

    def __init__(
        self, parameter: Tensor, store: GradientStore, owner: object, main_grad: Tensor | None
    ) -> None:
        self._parameter, self._main_grad = weakref.ref(parameter), main_grad
        attributes = vars(parameter)
        attributes.pop("main_grad", None)
        before = set(attributes)
        attributes["__getstate__"] = self  # ahead of main_grad, for `__deepcopy__`
        set_store(parameter, store, owner)
        if main_grad is not None:
            attributes["main_grad"] = main_grad
        self._added = set(attributes) - before

    def remove(self) -> None:
        if (parameter := self._parameter()) is not None:
            set_store(parameter, None)
            for name in self._added:
                vars(parameter).pop(name, None)

    def __call__(self) -> Any:
        """The parameter's state for pickling."""
        parameter = self._parameter()
        assert parameter is not None
        attributes = vars(parameter)
        attributes["__getstate__"] = None
        try:
            state = pickled_attributes(parameter)
        finally:
            attributes["__getstate__"] = self
        own = {name: value for name, value in attributes.items() if name not in self._added}
        return (own, state[1]) if isinstance(state, tuple) else own

    def __deepcopy__(self, memo: dict[int, Any]) -> None:
        memo[id(self._main_grad)] = None


class _WithoutMemory(Tensor):
    """The class of a `main_grad` whose bucket is not laid out. Any use has that done first."""

    __slots__ = ()

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        for leaf in leaves_of((args, kwargs)):
            if type(leaf) is cls:
                vars(leaf)[_LAY_OUT]()
        return func(*args, **(kwargs or {}))


class MainGrads:
    """Views of the results, whose writes are counted apart from the buffers' own.

    Layers such as Megatron's add to one during backward, where the reduction would overwrite that.
    """

    def __init__(self, members: Members, buckets: Sequence[Bucket]) -> None:
        self._members, self._results = members, [bucket.result.data for bucket in buckets]
        self.views: dict[int, Tensor] = {}  # of the members that this rank has all of
        for bucket, result in zip(buckets, self._results, strict=True):
            with bucket.making_views():
                for member in bucket.members:
                    if member.start is None:
                        self.views[member.number] = view = bucket.shard_in(result, member)
                        attach_layout(view, member.shard_layout)
        self._seen = self.writes()
        self.writable: Sequence[bool] | None = None  # by member, from `finish()` until the last step

    def guard(self, lay_out: Callable[[], None]) -> None:
        """Until `unguard`, which `lay_out` must call."""
        for view in self.views.values():
            vars(view)[_LAY_OUT], view.__class__ = lay_out, _WithoutMemory

    def unguard(self) -> None:
        for view in self.views.values():
            view.__class__ = Tensor
            del vars(view)[_LAY_OUT]

    def writes(self) -> list[int]:
        return [write_count(result) for result in self._results if not result.is_inference()]

    def end_step(self, is_last: bool) -> None:
        """A stage may have written. Until the last optimizer's step, the script still may."""
        self._seen, self.writable = self.writes(), None if is_last else self.writable

    def lost_writes(self) -> list[int]:
        """The members that may have had one since the last call."""
        seen, self._seen = self._seen, self.writes()
        if seen == self._seen:
            return []
        written = [member for member in self._members if seen[member.bucket] != self._seen[member.bucket]]
        writable = self.writable
        return [m.number for m in written if writable is None or (not writable[m.number] and m.shard.any())]

    def replaced(self) -> list[int]:
        """The members that have been assigned another tensor in its place."""
        parameters = ((n, view, self._members[n].reference()) for n, view in self.views.items())
        return [n for n, view, p in parameters if p is not None and vars(p).get("main_grad") is not view]
