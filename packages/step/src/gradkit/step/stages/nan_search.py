"""Finding whose own gradients are not finite. Nothing is looked at until a step has been skipped."""

import functools
import json
import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradkit.core.internal import streams_of, world_rank
from gradkit.kernels.internal import is_capturing
from gradkit.step.engine.gradients import Gradients
from gradkit.step.wording import first_few, ranks_in_words


class HostCopy:
    """A device's value, read when it has arrived, so that the host need not wait."""

    def __init__(self, value: Tensor) -> None:
        self._copy = value.to("cpu", non_blocking=True, copy=True)
        streams = streams_of(value.device)
        self._done: Any = streams and streams.current().record_event()

    def ready(self) -> bool:
        return self._done is None or bool(self._done.query())

    def value(self) -> Any:
        if not self.ready():
            self._done.synchronize()
        return self._copy[None].tolist()[0]


def arrives_at_once(value: Tensor) -> bool:
    """Then all ranks read it in the same step."""
    return streams_of(value.device) is None


def can_be_read(value: Tensor) -> bool:
    """Meta and fake tensors have no value, and a step that is being captured in a CUDA graph does not run."""
    if value.is_meta or type(value) is not Tensor:
        return False
    return not is_capturing()


class Watched(NamedTuple):
    """One step's gradients on this rank, in the order of backward."""

    names: list[str]
    are_finite: HostCopy


class NanSearch:
    def __init__(self) -> None:
        self._hooks: object = None
        self._largest: dict[str, Tensor] = {}  # by name, the largest magnitude of this step
        self.found: dict[str, None] = {}  # the names, since the last step that was not skipped
        self.has_looked = False  # at one of those steps

    def start(self, grads: Gradients) -> None:
        self._hooks = self._hooks or grads.watch_backward(functools.partial(_note, self._largest))

    def stop(self) -> None:
        self._hooks = None
        self.discard()

    def discard(self) -> None:
        self._largest.clear()

    def end_step(self, device: torch.device) -> Watched | None:
        if self._hooks is None:
            return None
        names, largest = list(self._largest), list(self._largest.values())
        self.discard()
        return Watched(names, HostCopy(torch.stack(largest or [torch.zeros((), device=device)]) < math.inf))

    def look_at(self, watched: Watched) -> None:
        flags = zip(watched.names, watched.are_finite.value(), strict=False)
        self.found.update((name, None) for name, is_finite in flags if not is_finite)
        self.has_looked = True

    def forget(self) -> None:
        self.found, self.has_looked = {}, False

    def in_words(self, grads: Gradients | None) -> str:
        """What all ranks have found, which takes an exchange between their hosts. Or with None, this one."""
        own = json.dumps([world_rank(), self.has_looked, first_few(list(map(repr, self.found)))])
        answers = sorted(map(json.loads, grads.all_names([own]) if grads else [own]))
        ranks_by_names: dict[str, list[int]] = {}
        for rank, has_looked, names in answers:
            if has_looked:
                ranks_by_names.setdefault(names, []).append(rank)
        healthy = ranks_by_names.pop("", [])
        if ranks_by_names:
            places = [f"on {ranks_in_words(ranks)} in {names}" for names, ranks in ranks_by_names.items()]
            return (
                f"Before the reduction, the gradients were NaN or inf {first_few(places, '; ')}. Names are "
                "in the order of backward, so the first is nearest to the cause."
            )
        if healthy:
            return (
                f"Autograd's own gradients were finite on {ranks_in_words(healthy)}. So look at any other "
                "ranks, an overflow in a sum or on the wire, a gradient that was set by hand, or an earlier "
                "stage."
            )
        return "Finding the ranks and parameters takes a second skip, which max_consecutive must allow."


def _note(largest: dict[str, Tensor], name: str, gradient: Tensor) -> None:
    values = gradient if gradient.layout is torch.strided else gradient.to_sparse_coo().coalesce().values()
    if values.numel():
        low, high = torch.aminmax(
            torch.view_as_real(values.resolve_conj()) if values.is_complex() else values
        )
        magnitude = high.maximum(-low).double()  # a NaN spreads through all of these
        largest[name] = magnitude.maximum(largest[name]) if name in largest else magnitude
