"""Offloaded state, as the rest of the step and a script see it.

A step returns while its copies are still on their way. So whatever touches the values on the host waits for
those first, however long ago it got hold of the tensor.
"""

import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradkit.core.internal import streams_of
from gradkit.step.shards.pinned import Slab

# They read no values. `__get__` is any property, and a view that these return is a `HostTensor` again.
_NOT_WAITING = frozenset(
    {"__get__", "__len__", "detach", "dim", "element_size", "is_complex", "is_contiguous"}
    | {"is_floating_point", "is_pinned", "numel", "size", "storage_offset", "stride"}
)


class Location(NamedTuple):
    values: Tensor  # plain, so nothing waits for them
    slab: Slab
    offset: int  # in the slab, of the entry that they are, or are a view of
    address: int  # likewise
    nbytes: int  # likewise

    @property
    def is_whole_entry(self) -> bool:
        """False too once a script has moved the values, as by `share_memory_()` or by setting `.data`."""
        return (self.values.data_ptr(), self.values.nbytes) == (self.address, self.nbytes)


# By the id of each `HostTensor`. torch's stagers would copy an attribute into a checkpoint.
_locations: dict[int, Location] = {}


class HostTensor(Tensor):
    """It computes as the CPU tensor that it stands for. Copies and pickles of it are plain tensors."""

    def __new__(cls, location: Location) -> "HostTensor":
        # It has the memory too, since torch's stagers save nothing of a tensor that has none.
        self = location.values.as_subclass(cls)
        _locations[id(self)] = location
        weakref.finalize(self, _locations.pop, id(self)).atexit = False
        return self

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        given: list[tuple[HostTensor, Location]] = []
        args = _map(args, _unwrap, given)
        kwargs = {key: _map(value, _unwrap, given) for key, value in (kwargs or {}).items()}
        if getattr(func, "__name__", "").partition(".")[0] not in _NOT_WAITING:
            for _, location in given:
                location.slab.wait()
        result = func(*args, **kwargs)
        if _names_a_device(func, args, kwargs) and result is args[0]:
            return result.clone()  # a script takes its snapshot so, since state is usually on a GPU
        return _map(result, _wrap, given)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        """For what asks no `__torch_function__`, as a DTensor's operations on its local tensor may not."""
        return cls.__torch_function__(func, types, args, kwargs)


def location_of(tensor: Tensor) -> Location | None:
    return _locations[id(tensor)] if type(tensor) is HostTensor else None


def settled(tensor: Tensor) -> Tensor:
    """A plain tensor on the same memory, which the host may use until the next step."""
    if (location := location_of(tensor)) is None:
        return tensor
    location.slab.wait()
    return location.values


def fetched(tensor: Tensor, device: torch.device) -> Tensor:
    """The values on the device: the tensor itself if it is there, and else a copy."""
    if (location := location_of(tensor)) is None:
        return tensor.to(device)
    copy = torch.empty_like(location.values, device=device)
    _copy_in_turn(copy, location.values, location.slab, device)
    return copy


def store(tensor: Tensor, values: Tensor) -> None:
    """Writes back what `fetched` gave."""
    if (location := location_of(tensor)) is not None:
        _copy_in_turn(location.values, values, location.slab, values.device)
    elif values is not tensor:
        tensor.copy_(values)


def _copy_in_turn(target: Tensor, source: Tensor, slab: Slab, device: torch.device) -> None:
    """On the current stream, behind the slab's other copies. The host does not wait."""
    if (streams := streams_of(device)) is None:  # the model has been moved to the CPU since
        slab.wait()
        target.copy_(source)
        return
    stream = streams.current()
    if slab.last_copy is not None:
        stream.wait_event(slab.last_copy)
    target.copy_(source, non_blocking=True)
    slab.last_copy = stream.record_event()


def _names_a_device(func: Any, args: Any, kwargs: dict[str, Any]) -> bool:
    given = (*args[1:], *kwargs.values())
    return func is Tensor.cpu or (func is Tensor.to and any(isinstance(x, str | torch.device) for x in given))


def _map(value: Any, change: Callable[[Any, Any], Any], given: object) -> Any:
    if type(value) in (list, tuple):
        return type(value)(_map(each, change, given) for each in value)
    return change(value, given) if isinstance(value, Tensor) else value


def _unwrap(tensor: Tensor, given: list[tuple[Tensor, Location]]) -> Tensor:
    if (location := location_of(tensor)) is None:
        return tensor
    given.append((tensor, location))
    return location.values


def _wrap(result: Tensor, given: list[tuple[Tensor, Location]]) -> Tensor:
    if type(result) is Tensor and result.layout is torch.strided:
        for tensor, location in given:
            if result is location.values:
                return tensor
            if result.untyped_storage() is location.values.untyped_storage():
                return HostTensor(location._replace(values=result))
    return result
