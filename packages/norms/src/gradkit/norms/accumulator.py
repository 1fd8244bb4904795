"""Named norms of tensors that turn up one at a time."""

from collections.abc import Iterable

import torch
from torch import Tensor

from gradkit import kernels
from gradkit.core import ArgumentError, DtypeError
from gradkit.core.internal import (
    Layout,
    MeshLike,
    Participants,
    Pipeline,
    Team,
    Values,
    check_floating,
    sum_copies,
    values_of,
)
from gradkit.kernels.internal import merge_ragged_power_sums, untraced
from gradkit.norms.local import check_measurable, checked_order, dense_values, weighted
from gradkit.norms.measurement import (
    DOUBLE,
    Sums,
    agreed_names,
    check_declared,
    listed_names,
    merge_with_dtype,
    sending_order,
)


class NormAccumulator:
    """Collects tensors under names, and gives all their global norms from one collective.

    A tensor is read when it is added, and may then be changed or freed. The first query communicates, so all
    ranks must make it; later ones are free until the next `add`. `names`, `mesh` and `pipeline` are as for
    `grad_norms`. `device` is where the norms are returned, by default that of the first tensor.

    >>> norms = NormAccumulator()
    >>> norms.add("update", torch.tensor([3.0]))
    >>> norms.add("update", torch.tensor([4.0]))
    >>> norms.norms()
    {'update': tensor(5.)}
    """

    @untraced
    def __init__(
        self,
        norm_type: float | str = 2.0,
        *,
        names: Iterable[str] | None = None,
        mesh: MeshLike | None = None,
        pipeline: Pipeline | None = None,
        device: torch.device | str | None = None,
    ) -> None:
        self._p = checked_order(norm_type)
        self._declared = None if names is None else dict.fromkeys(listed_names(names))
        self._mesh, self._pipeline = mesh, pipeline
        self._participants = None if mesh is None else Participants.find((), mesh, pipeline)
        self._device = None if device is None else torch.device(device)
        self._sums: dict[str, list[tuple[Layout | None, Tensor]]] = {}  # no layout: owner only
        self._partial: list[tuple[str, Values]] = []
        self._double = False
        self._result: tuple[dict[str, int], Sums, Tensor] | None = None

    @untraced
    def add(self, name: str | None, tensor: Tensor | None) -> None:
        """Adds a tensor as its layout describes it. A name or tensor of None is ignored."""
        self._add(name, tensor, owner_only=False)

    @untraced
    def add_owner_only(self, name: str | None, tensor: Tensor | None) -> None:
        """Adds values that no other rank holds, whatever their layout says."""
        self._add(name, tensor, owner_only=True)

    @untraced
    def norm(self, name: str) -> Tensor:
        """The global norm of all that the ranks added under `name`."""
        row = self._row(name)
        return self._merged()[2][row].clone()

    @untraced
    def squared_norm(self, name: str) -> Tensor:
        """The square of `norm(name)`, in fp64."""
        row, sums = self._row(name), self._merged()[1]
        scale, total = sums.values[row]
        return total * scale * scale if self._p == 2 else sums.norms()[row].square()

    @untraced
    def norms(self) -> dict[str, Tensor]:
        """The norm of every name that any rank added, or that `names` declares."""
        rows, _, norms = self._merged()
        copies = norms.clone().unbind()
        return {name: copies[row] for name, row in rows.items()}

    @torch.no_grad()
    def _add(self, name: str | None, tensor: Tensor | None, owner_only: bool) -> None:
        if name is None:
            return
        if tensor is not None:
            self._record(name, self._checked(name, tensor, owner_only), owner_only)
        self._result = None  # even with no tensor, since other ranks may have one

    def _checked(self, name: str, tensor: Tensor, owner_only: bool) -> Values:
        if not isinstance(tensor, Tensor):
            raise DtypeError(f"Got a {type(tensor).__name__} for {name!r}. Add one tensor at a time.")
        if self._declared is not None and name not in self._declared:
            check_declared([name], self._declared)
        try:
            gradient = values_of(tensor)
            check_floating([gradient])
            if gradient.layout.partial and gradient.local is not None:
                check_measurable(gradient.local)  # it is copied before any kernel sees it
            if self._participants is not None and not owner_only:
                self._participants.share(gradient.layout)
        except ArgumentError as error:
            raise type(error)(f"Cannot add to {name!r}. {error}") from None
        return gradient

    def _record(self, name: str, gradient: Values, owner_only: bool) -> None:
        _, local, layout, _ = gradient
        assert local is not None
        if layout.partial and not owner_only:
            copy = local.clone()
            self._partial.append((name, Values(copy, copy, layout)))
            self._sums.setdefault(name, [])
        else:
            entry = (None if owner_only else layout, self._power_sum(local))
            self._sums.setdefault(name, []).append(entry)
        self._device = self._device or local.device
        self._double |= local.dtype in DOUBLE

    def _power_sum(self, tensor: Tensor) -> Tensor:
        return kernels.power_sums([dense_values(tensor)], self._p)[0]

    def _row(self, name: str) -> int:
        rows = self._merged()[0]
        if name not in rows:
            raise ArgumentError(f"No rank added a tensor under {name!r}. Declare it in `names` to get 0.")
        return rows[name]

    @torch.no_grad()
    def _merged(self) -> tuple[dict[str, int], Sums, Tensor]:
        if self._result is None:
            participants = self._participants or self._infer_participants()
            names = agreed_names(self._sums, self._declared, participants)
            self._sum_partial()
            order, device = sending_order(names), self._device or participants.home()
            rows = [self._weighted_sums(name, participants, device) for name in order]
            local = Sums(merge_ragged_power_sums(rows, self._p, device), self._p)
            sums, dtype = merge_with_dtype(local, participants, self._double)
            row_of = {name: row for row, name in enumerate(order)}
            self._result = {name: row_of[name] for name in names}, sums, sums.norms().to(dtype)
        return self._result

    def _infer_participants(self) -> Participants:
        layouts = [layout for entries in self._sums.values() for layout, _ in entries]
        known = [layout for layout in layouts if layout] + [gradient.layout for _, gradient in self._partial]
        participants = Participants.find(known, None, self._pipeline)
        if None in layouts and not participants.teams and Team.of(None).size > 1:
            raise ArgumentError("Owner-only tensors do not say which ranks take part. Pass mesh=.")
        for layout in known:
            participants.share(layout)
        return participants

    def _sum_partial(self) -> None:
        self._partial.sort(key=lambda entry: repr(entry[0]))  # ranks may add their names in different orders
        summed = sum_copies([gradient for _, gradient in self._partial])
        for (name, _), (_, total, layout, _) in zip(self._partial, summed, strict=True):
            assert total is not None
            self._sums[name].append((layout, self._power_sum(total)))
        self._partial.clear()

    def _weighted_sums(self, name: str, participants: Participants, device: torch.device) -> list[Tensor]:
        by_layout: dict[Layout | None, list[Tensor]] = {}
        for layout, sums in self._sums.get(name, []):
            by_layout.setdefault(layout, []).append(sums.to(device))
        rows = []
        for layout, alike in by_layout.items():
            share = participants.share(layout) if layout else 1
            rows.append(weighted(kernels.merge_power_sums(torch.stack(alike), self._p), share))
        return rows
