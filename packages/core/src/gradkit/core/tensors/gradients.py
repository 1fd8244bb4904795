"""Finding a parameter's gradient, wherever it is kept."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, repeat
from operator import attrgetter
from types import NoneType
from typing import Any, NamedTuple, Protocol, TypeVar, cast

import torch
from torch import Tensor

from gradkit.core.errors import warn_caller
from gradkit.core.tensors.layout import LAYOUT_ATTRIBUTE, REPLICATED, Layout, layout_of, layout_of_values
from gradkit.core.tensors.naming import blamed
from gradkit.core.torch_private import local_tensor
from gradkit.kernels.internal import (
    FLOATS_AND_COMPLEX,
    ArgumentError,
    Column,
    DtypeError,
    check_device,
    check_mode,
    tensor_list,
)

Parameters = torch.nn.Module | Tensor | Iterable[Tensor | None]

_HOLDER = "_gradkit_holder"
_MARKS = frozenset({_HOLDER, LAYOUT_ATTRIBUTE, "main_grad"})
_PLAIN = frozenset({Tensor, torch.nn.Parameter, NoneType})
_GRAD = attrgetter("grad")


class Values(NamedTuple):
    """This rank's share of any tensor that is measured, such as a weight."""

    owner: Tensor  # the parameter, or the tensor itself
    local: Tensor | None  # a plain tensor, or None if there is no gradient
    layout: Layout
    start: int | None = None  # if set, `local` is a flat run of the owner's memory that starts here


class Gradient(Values):
    """This rank's share of a parameter's gradient."""

    __slots__ = ()


class KeptSquares(Values):
    """Stands for a bucket in an L2 norm: `local` is the sum of squares that its reduction left."""

    __slots__ = ()


V = TypeVar("V", bound=Values)


class PlainGradients(Sequence[Gradient]):
    """Replicated `.grad` tensors, as most users have. Taking them all as one makes no `Gradient`."""

    def __init__(self, owners: Sequence[Tensor], grads: list[Tensor | None]) -> None:
        self._owners, self._grads = owners, grads

    @functools.cached_property
    def column(self) -> Column | None:
        """The tensors, read once for the norm and the scaling, if all are there and dense."""
        with contextlib.suppress(ArgumentError):  # the longer way says which tensor is at fault, if any
            return tensor_list("gradients", cast("list[Tensor]", self._grads), FLOATS_AND_COMPLEX) or None
        return None

    @functools.cached_property
    def _each(self) -> list[Gradient]:
        rows = zip(self._owners, self._grads, repeat(REPLICATED), repeat(None))
        return list(map(tuple.__new__, repeat(Gradient), rows))  # the class's own constructor is Python code

    def __len__(self) -> int:
        return len(self._grads)

    def __iter__(self) -> Iterator[Gradient]:
        return iter(self._each)

    def __getitem__(self, index: Any) -> Any:
        return self._each[index]


class RecurringGradients(list[Gradient]):
    """A list that never changes, so that a store may remember it, weakly, from one step to the next."""


def column_of(values: Sequence[Values]) -> Column | None:
    return values.column if isinstance(values, PlainGradients) else None


def layouts_of(values: Sequence[Values]) -> list[Layout]:
    if isinstance(values, PlainGradients):
        return [REPLICATED] if values else []
    return list(dict.fromkeys(map(attrgetter("layout"), values)))


class GradientStore(Protocol):
    """What norms and clipping need of gradient buffers, which they cannot import."""

    def finish(self) -> None:
        """Completes the reduction."""

    def gradient(self, parameter: Tensor) -> Gradient:
        """The finished gradient."""

    def by_bucket(self, values: Sequence[Values], p: float) -> Sequence[Values]:
        """Values with the same p-norm, with one entry for each bucket whose gradients are all among them."""

    def end_clip(self, factor: Tensor | None) -> None:
        """A clip has written to the finished gradients, with this one factor or with none."""


class StandsForGradient(Tensor):
    """A `.grad` whose values lie in gradient buffers."""

    def whole(self) -> Tensor:
        """Its values, to be read only, and as precise as the buffers have them."""
        raise TypeError("Only the buffers' own subclass has values.")


@dataclass
class _Holder:
    store: GradientStore
    owner: object

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()  # a pickled or copied parameter is not in the buffers


def set_store(parameter: Tensor, store: GradientStore | None, owner: object = None) -> None:
    """Records where the parameter's gradient is kept. The store and its owner then live as long as it."""
    if store is None:
        vars(parameter).pop(_HOLDER, None)
    else:
        setattr(parameter, _HOLDER, _Holder(store, owner))


def store_of(parameter: Tensor) -> GradientStore | None:
    holder: _Holder | None = parameter.__dict__.get(_HOLDER)
    return None if holder is None else holder.store


def distinct_tensors(parameters: Parameters, if_empty: str = "") -> list[Tensor]:
    """A module's parameters, one tensor, or the tensors of an iterable: each once, and without Nones.

    `if_empty` begins the warning for an empty generator.
    """
    if isinstance(parameters, Tensor):
        return [parameters]
    if isinstance(parameters, torch.nn.Module):
        return list(parameters.parameters())
    listed = list(parameters)
    if not listed and isinstance(parameters, Iterator):
        warn_caller(
            f"{if_empty}Got an empty generator. If it was used before, it is exhausted: pass a list or the "
            "module."
        )
    kinds = set(map(type, listed))
    for kind in kinds:
        if not issubclass(kind, Tensor | None):
            raise DtypeError(
                f"Expected tensors, but found a {kind.__name__}. Pass a module or its parameters."
            )
    if NoneType not in kinds and len(set(map(id, listed))) == len(listed):
        return cast("list[Tensor]", listed)
    return list({id(tensor): tensor for tensor in listed if tensor is not None}.values())


def stores_of(parameters: Iterable[Tensor]) -> list[GradientStore]:
    """The buffers that hold these parameters, in order of first appearance."""
    holders = filter(None, map(getattr, parameters, repeat(_HOLDER), repeat(None)))
    return list(dict.fromkeys(map(attrgetter("store"), holders)))


def finished_gradients(parameters: Sequence[Tensor]) -> Sequence[Gradient]:
    """Each parameter's gradient, after finishing the buffers that hold any of them."""
    if (grads := plain_gradients(parameters)) is not None:
        return PlainGradients(parameters, grads)
    for store in stores_of(parameters):
        store.finish()
    return _each(gradient_of, parameters)


def plain_gradients(parameters: Sequence[Tensor]) -> list[Tensor | None] | None:
    """Each `.grad`, if that is all there is to know: no buffers, `main_grad`, layout or DTensor."""
    if parameters:
        _check_first(parameters[0])  # all start here, before they have made any state
    attributes = chain.from_iterable(filter(None, map(vars, parameters)))
    if not (set(map(type, parameters)) <= _PLAIN and _MARKS.isdisjoint(attributes)):
        return None
    grads = list(map(_GRAD, parameters))
    is_plain = set(map(type, grads)) <= _PLAIN and not any(map(hasattr, grads, repeat(LAYOUT_ATTRIBUTE)))
    return grads if is_plain else None


def gradient_of(parameter: Tensor) -> Gradient:
    """The gradient in the parameter's finished buffers, else `main_grad`, else `grad`."""
    if _HOLDER in parameter.__dict__ and (store := store_of(parameter)) is not None:
        return store.gradient(parameter)
    grad = getattr(parameter, "main_grad", None)
    if grad is None:
        grad = parameter.grad
    if grad is None:
        return Gradient(parameter, None, layout_of(parameter))
    # The class's own constructor is Python code, and would be a fifth of this function's time.
    return tuple.__new__(Gradient, (parameter, local_tensor(grad), layout_of(grad, parameter), None))


def values_of(tensor: Tensor) -> Values:
    """A tensor that is to be measured itself."""
    local = local_tensor(tensor)
    if isinstance(local, StandsForGradient):
        local = local.whole()
    return Values(tensor, local, layout_of_values(tensor))


def values_of_each(tensors: Sequence[Tensor]) -> list[Values]:
    if tensors:
        _check_first(tensors[0])
    return _each(values_of, tensors)


def check_floating(gradients: Sequence[Values]) -> set[torch.dtype]:
    """Returns the dtypes that it saw: that of each gradient, or of its parameter if there is none."""
    if column := column_of(gradients):
        return column.dtypes
    dtypes = {(g.owner if g.local is None else g.local).dtype for g in gradients}
    if not dtypes <= FLOATS_AND_COMPLEX:
        check_each(gradients, _check_dtype)
    return dtypes


def _check_dtype(local: Tensor) -> None:
    if local.dtype not in FLOATS_AND_COMPLEX:
        advice = "Leave it out, or convert it to a floating-point type of 16 bits or more."
        raise DtypeError(f"The values are {local.dtype}. {advice}")


def check_each(values: Sequence[Values], check: Callable[[Tensor], object]) -> None:
    """Says whose values `check` refuses. It is slow, so call it once a check of them all has failed."""
    for index, (owner, local, _, _) in enumerate(values):
        try:
            if local is not None:
                check(local)
        except ArgumentError as error:
            raise blamed(error, index, owner) from None


def _check_first(tensor: Tensor) -> None:
    """Results are made on its device, even if there is nothing for a kernel to look at."""
    local = local_tensor(tensor)
    check_mode(local)
    check_device(local.device)


def _each(find: Callable[[Tensor], V], tensors: Sequence[Tensor]) -> list[V]:
    found: list[V] = []
    try:
        for tensor in tensors:
            found.append(find(tensor))
    except ArgumentError as error:
        raise blamed(error, len(found), tensors[len(found)]) from None
    return found
