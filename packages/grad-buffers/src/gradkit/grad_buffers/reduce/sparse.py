"""Tables whose gradients stay sparse, in `.grad`. Only the rows that were looked up are summed and sent."""

import functools
import weakref
from collections.abc import Iterable, Sequence
from itertools import accumulate

import torch
from torch import Tensor

from gradkit.core import Transport
from gradkit.grad_buffers.layout.settings import Settings
from gradkit.grad_buffers.layout.sparse_grad import SparseGrad, merged, wide_dtype
from gradkit.kernels.internal import never_traced

_NONE, _DENSE = -1, -2  # in place of a count of rows


class Table:
    def __init__(self, parameter: Tensor, settings: Settings) -> None:
        self.parameter, self._gain = parameter, settings.gain
        self._is_alone = settings.reducing_team.size == 1
        # Without overlap, `.grad` stays this rank's own until the step, and must not pass for the mean.
        self._may_clip_own = settings.sends_in_backward or self._is_alone
        self._needs_own_sum = parameter.element_size() < 4 or self._gain != 1
        self._is_first = False  # of the gradient that autograd is handing over
        self._averaged: weakref.ref[Tensor] | None = None
        self._spent: weakref.ref[Tensor] | None = None
        self._earlier: list[Tensor] | None = None  # the sum so far, if any, while autograd hands over more
        self._precise: Tensor | None = None  # what a 16-bit `.grad` was rounded from
        # Unlike a tensor's hook, this one does not run for `torch.autograd.grad`. The node must be kept.
        self._node = torch.autograd.graph.get_gradient_edge(parameter).node
        self._handle = self._node.register_prehook(functools.partial(_before_gradient, weakref.ref(self)))

    @property
    def is_owed(self) -> bool:
        """Whether it has a gradient that is not the ranks' mean."""
        grad = self.parameter.grad
        return grad is not None and not (_is(self._averaged, grad) or _is(self._spent, grad))

    def before_gradient(self) -> None:
        self.drop_spent()
        self._averaged, self._is_first = None, self.parameter.grad is None
        if self._needs_own_sum:
            self._earlier = [] if self.parameter.grad is None else [self.values()]
            self.parameter.grad = None

    def after_gradient(self) -> None:
        earlier, self._earlier, grad = self._earlier, None, self.parameter.grad
        if earlier is not None:
            terms = earlier if grad is None else [*earlier, self.values() * self._gain]
            if terms:  # torch adds a sparse tensor to a dense one, and not the other way round
                self._store(functools.reduce(torch.add, sorted(terms, key=lambda term: term.is_sparse)))
        elif self._is_first and grad is not None and not grad.requires_grad:
            self.parameter.grad = grad.clone()  # autograd gives tables that are added up the same values
        if self._may_clip_own:
            self._let_clip()

    def values(self) -> Tensor:
        """Of its gradient, in fp32 or wider. One that is also used as a dense weight has dense ones."""
        grad, kept = self.parameter.grad, self._precise
        assert grad is not None
        if kept is not None and _is_rounded(grad, kept):
            return kept
        return merged(grad) if grad.is_sparse else grad.detach().to(wide_dtype(grad.dtype))

    def set_mean(self, mean: Tensor) -> None:
        self._averaged = weakref.ref(self._store(mean))
        self._let_clip()

    def before_step(self) -> None:
        self.drop_spent()
        grad = self.parameter.grad
        if self._is_alone and grad is not None and grad.is_sparse and not grad.is_coalesced():
            self.set_mean(self.values())  # once, for the norm and the optimizer

    def spend(self) -> None:
        """A step has applied it. `.grad` shows it until the next backward, which starts afresh."""
        grad = self.parameter.grad
        self._spent, self._precise = None if grad is None else weakref.ref(grad), None

    def note_zeroed(self) -> None:
        """Zeros are a gradient, as in torch."""
        self._spent = None

    def drop_spent(self) -> None:
        if _is(self._spent, self.parameter.grad):
            self.parameter.grad = None
        self._spent = None

    def close(self) -> None:
        self._handle.remove()
        self.parameter.grad = None

    def _store(self, values: Tensor) -> Tensor:
        values = values.coalesce() if values.is_sparse else values
        grad = self.parameter.grad = values.to(self.parameter.dtype)
        self._precise = values if grad is not values and values.is_sparse else None
        return grad

    def _let_clip(self) -> None:
        if type(grad := self.parameter.grad) is Tensor and grad.is_sparse:
            grad.__class__ = SparseGrad


class SparseTables:
    """As under DDP, each round replaces `.grad` by the ranks' mean."""

    def __init__(self, tables: Sequence[Tensor], settings: Settings, device: torch.device) -> None:
        self._tables, self._team = {id(t): Table(t, settings) for t in tables}, settings.reducing_team
        self._device = device
        self._transport = None
        if tables and self._team.size > 1:
            dtype = functools.reduce(torch.promote_types, (table.dtype for table in tables), torch.float32)
            self._transport = Transport(self._team, device, dtype=dtype, hosts=settings.hosts)

    @property
    def are_owed(self) -> bool:
        return self._transport is not None and any(table.is_owed for table in self._tables.values())

    def after_gradient(self, parameter: Tensor) -> None:
        self._tables[id(parameter)].after_gradient()

    def among(self, parameters: Iterable[Tensor]) -> list[Table]:
        return [self._tables[key] for key in map(id, parameters) if key in self._tables]

    def drop_all(self) -> None:
        for table in self._tables.values():
            table.parameter.grad = None

    def average(self) -> None:
        """All ranks must call it. The host waits to hear how many rows each has."""
        if self._transport is None:
            return
        tables, values = list(self._tables.values()), list[Tensor | None]()
        for table in tables:
            table.drop_spent()
            values.append(None if table.parameter.grad is None else table.values())
        ours = torch.tensor([list(map(_count_of, values))], device=self._device)
        counts = self._gather(ours, [1] * self._team.size).T.tolist()
        for table, own, rows in zip(tables, values, counts, strict=True):
            if _DENSE in rows:
                table.set_mean(self._dense_mean(table.parameter, own))
            elif max(rows) != _NONE:
                table.set_mean(self._sparse_mean(table.parameter, own, [max(count, 0) for count in rows]))

    def close(self) -> None:
        for table in self._tables.values():
            table.close()
        if self._transport is not None:
            self._transport.close()

    def _sparse_mean(self, table: Tensor, own: Tensor | None, counts: list[int]) -> Tensor:
        if own is None:
            own = table.detach()[:0].to(wide_dtype(table.dtype)).to_sparse(1)
        # A row travels behind the bits of its index, so that one collective carries both.
        index_width, width = 8 // own.element_size(), table.shape[1:].numel()
        parts = own.indices().flatten().view(own.dtype).view(-1, index_width), own.values().reshape(-1, width)
        indices, rows = self._gather(torch.cat(parts, 1), counts).split([index_width, width], 1)
        touched, places = indices.reshape(-1).clone().view(torch.int64).unique(return_inverse=True)
        # A rank has each row once, so adding one rank's at a time gives the same bits on any device.
        mean = rows.new_zeros(len(touched), width)
        for where, values in zip(places.split(counts), rows.split(counts), strict=True):
            mean.scatter_add_(0, where[:, None].expand_as(values), values.contiguous())
        mean = mean.div_(self._team.size).view(-1, *table.shape[1:])
        return torch.sparse_coo_tensor(
            touched[None], mean, table.shape, check_invariants=False, is_coalesced=True
        )

    def _dense_mean(self, table: Tensor, own: Tensor | None) -> Tensor:
        assert self._transport is not None
        mean = torch.zeros(table.shape, dtype=wide_dtype(table.dtype), device=table.device)
        if own is not None:
            mean += own
        self._transport.all_reduce(mean.view(-1), scale=1 / self._team.size, squares=False).wait()
        return mean

    def _gather(self, own: Tensor, counts: list[int]) -> Tensor:
        assert self._transport is not None
        starts, width = list(accumulate(counts, initial=0)), own.shape[1]
        gathered = torch.empty(starts[-1], width, dtype=own.dtype, device=self._device)
        gathered[starts[self._team.index] :][: len(own)] = own
        self._transport.all_gather(gathered.view(-1), [start * width for start in starts]).wait()
        return gathered.to(own.device)


def _count_of(values: Tensor | None) -> int:
    if values is None:
        return _NONE
    return len(values.values()) if values.is_sparse and values.sparse_dim() == 1 else _DENSE


@never_traced
def _before_gradient(reference: "weakref.ref[Table]", _: object) -> None:
    if (table := reference()) is not None:
        with torch.no_grad():
            table.before_gradient()


def _is(reference: "weakref.ref[Tensor] | None", grad: Tensor | None) -> bool:
    return reference is not None and grad is not None and reference() is grad


def _is_rounded(grad: Tensor, precise: Tensor) -> bool:
    """By its values, since not every write to them is counted."""
    if not (grad.is_sparse and grad.is_coalesced()):
        return False
    shown = grad.detach()
    return shown.indices().equal(precise.indices()) and shown.values().equal(precise.values().to(grad.dtype))
