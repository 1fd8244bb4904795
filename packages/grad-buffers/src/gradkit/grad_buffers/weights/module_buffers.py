"""Module buffers, such as running statistics, by DDP's rule: a forward starts from the first rank's, unless
the forward before it was an evaluation or under `no_sync`.

DDP's users evaluate on one rank through `.module`. Without DDP there is no such way round, so an evaluation
must need no other rank. It takes the values that the first rank had when the buffers were last finished.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import accumulate

import torch
from torch import Tensor

from gradkit.core import StateError
from gradkit.grad_buffers.layout.members import copies_along
from gradkit.grad_buffers.layout.startup import first_difference
from gradkit.grad_buffers.reduce.reduction import Reduction
from gradkit.grad_buffers.weights.broadcasts import broadcast, overwrite

_ALIGNMENT = 16


class ModuleBuffers:
    def __init__(self, reduction: Reduction, is_under_ddp: bool) -> None:
        settings = reduction.settings
        self._members, self._team, self._send = reduction.members, settings.reducing_team, reduction.broadcast
        is_wanted = settings.broadcast_buffers or (settings.broadcast_buffers is None and not is_under_ddp)
        self.are_followed = is_wanted and self._team.size > 1 and bool(self._current())
        self._is_chosen, self._were_overwritten = bool(settings.broadcast_buffers), False  # at set-up
        self._is_due = True  # whether the next forward in training has a broadcast
        self._is_owed = True  # whether none has been made since the ranks last settled
        self._is_current = False  # whether an evaluation has taken the values that it would bring
        self._has_seen_forward = False
        self._at_finish: dict[str, Tensor] = {}  # this rank's own values, until the next forward
        if self.are_followed:
            self._lay_out()
        if self.are_followed and settings.broadcast:
            tensors = list(self._current().values())
            before = [tensor.clone() for tensor in tensors]
            broadcast(self._team, tensors)
            pairs = zip(tensors, before, strict=True)
            self._were_overwritten = not all(now.is_meta or now.equal(old) for now, old in pairs)

    def followed(self) -> list[Tensor]:
        named = self._members.module_buffers()
        return [named[name] for name in self._current()] if self.are_followed else []

    def shapes(self) -> list[tuple[str, str]]:
        tensors = self._current() if self.are_followed else {}
        return [(name, f"{tensor.dtype} {tuple(tensor.shape)}") for name, tensor in tensors.items()]

    def refuse_shapes(self) -> None:
        raise StateError(
            f"The ranks' module buffers cannot be broadcast: {first_difference(self._team, self.shapes())}. "
            "Keep their shapes equal, or pass broadcast_buffers=False."
        )

    def leave_to_ddp(self, ddp_broadcasts: bool) -> None:
        """For a DDP that is found only in its forward."""
        if self._were_overwritten and not (ddp_broadcasts or self._is_chosen):
            raise StateError(
                "The model's DDP leaves module buffers alone, but the gradient buffers did not know of it, "
                "and have given this rank the first one's. Give compose() the wrapped model, or pass it "
                "broadcast_buffers=False too."
            )
        self.are_followed &= self._is_chosen and not ddp_broadcasts

    def before_training(self, syncs: bool) -> None:
        if self._is_due:
            self._broadcast()
            if not self._is_current:
                self._take()
        self._is_due, self._is_current, self._has_seen_forward, self._at_finish = syncs, False, True, {}

    def before_evaluation(self) -> None:
        if not self._at_finish:
            return
        own, self._at_finish = self._at_finish, {}
        for name, tensor, received in self._fitting():
            is_untouched = (tensor == own[name]).all()  # what the script has put there since is meant to stay
            overwrite(tensor, torch.where(is_untouched, received.to(tensor.device), tensor))
            self._is_current = True

    @contextmanager
    def preserved(self) -> Iterator[None]:
        """For a caller that puts the module buffers back: the forwards inside leave no other trace."""
        if not self.are_followed:
            yield
            return
        flat, received = self._flat, self._flat.clone()
        before = self._is_due, self._is_current, self._has_seen_forward, self._at_finish
        try:
            yield
        finally:
            flat.copy_(received)
            self._is_due, self._is_current, self._has_seen_forward, self._at_finish = before

    def catch_up(self) -> None:
        """Before other traffic, joins the broadcast of a forward that this rank may have left out."""
        if self.are_followed and self._is_owed:
            self._broadcast()

    def after_settling(self, has_news: bool, had_backward: bool) -> None:
        if not self.are_followed:
            return
        if has_news:
            if self.shapes() != self._shapes:
                self._lay_out()
            self._broadcast()
            # The model is compiled, or the script calls its parts.
            if had_backward and not self._has_seen_forward:
                self._take()
            elif self._team.index:
                self._at_finish = {name: tensor.clone() for name, tensor in self._current().items()}
            self._is_current = self._has_seen_forward = False
        self._is_due = self._is_owed = True

    def _current(self) -> dict[str, Tensor]:
        return copies_along(self._members.module_buffers(), self._team)

    def _lay_out(self) -> None:
        """Only for shapes that the ranks have compared, so that their messages are equally long."""
        tensors, self._shapes = self._current(), self.shapes()
        sizes = (math.ceil(tensor.nbytes / _ALIGNMENT) * _ALIGNMENT for tensor in tensors.values())
        *offsets, end = accumulate(sizes, initial=0)
        self._flat = torch.zeros(end, dtype=torch.uint8, device=self._members.device)
        self._views = {
            name: self._flat[offset : offset + tensor.nbytes].view(tensor.dtype).view(tensor.shape)
            for (name, tensor), offset in zip(tensors.items(), offsets, strict=True)
        }

    def _fitting(self) -> list[tuple[str, Tensor, Tensor]]:
        pairs = ((name, tensor, self._views.get(name)) for name, tensor in self._current().items())
        return [(n, t, v) for n, t, v in pairs if v is not None and (v.shape, v.dtype) == (t.shape, t.dtype)]

    def _broadcast(self) -> None:
        if not self._team.index:
            for _, tensor, view in self._fitting():
                view.copy_(tensor)
        self._send(self._flat)
        self._is_owed = False

    def _take(self) -> None:
        if self._team.index:
            for _, tensor, received in self._fitting():
                overwrite(tensor, received)
