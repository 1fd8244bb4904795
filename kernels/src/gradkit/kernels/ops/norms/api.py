"""The public reductions, which sort tensors into one launch a dtype."""

import math
from collections.abc import Iterable, Iterator, Sequence

import torch
from torch import Tensor

from gradkit.kernels.calls.checks import FLOATS, FLOATS_AND_COMPLEX, check_all_fake_or_none, tensor_list
from gradkit.kernels.calls.column import is_plain
from gradkit.kernels.calls.launches import plain_copy, real_view, slices
from gradkit.kernels.calls.overlap import in_memory_order
from gradkit.kernels.compact import Compact, format_of
from gradkit.kernels.errors import ArgumentError
from gradkit.kernels.ops.norms.pairs import merge_power_sums, merge_ragged_power_sums
from gradkit.kernels.selection import backend_of
from gradkit.kernels.torch_private import untraced


@untraced
def sum_of_squares(tensors: Tensor | Iterable[Tensor]) -> Tensor:
    """The sum of the squares of all elements, as a 0-d fp64 tensor.

    >>> sum_of_squares([torch.tensor([3.0]), torch.tensor([4.0], dtype=torch.bfloat16)])
    tensor(25., dtype=torch.float64)
    """
    scale, total = power_sums([tensor_list("tensors", tensors, FLOATS_AND_COMPLEX)], 2.0)[0].unbind()
    return total * scale * scale


@untraced
def power_sums(groups: Sequence[Sequence[Tensor]], p: float) -> Tensor:
    """For each group of tensors on one device, the fp64 pair `(scale, total)` that its p-norm comes from.

    `merge_power_sums` combines pairs and `norm_from_power_sums` finishes them.
    """
    p = float(p)
    if not (p >= 0 or p == -math.inf):
        raise ArgumentError(f"The norm's order must be above 0, or 0, inf or -inf, not {p}.")
    columns = [tensor_list(f"groups[{i}]", group, FLOATS_AND_COMPLEX) for i, group in enumerate(groups)]
    devices = {device for column in columns for device in column.distinct_devices} or {torch.device("cpu")}
    if len(devices) > 1:
        raise ArgumentError(f"The tensors are on {sorted(map(str, devices))}. Make one call a device.")
    (device,) = devices
    if len(columns) > 1:
        check_all_fake_or_none({f"groups[{i}]": column[0] for i, column in enumerate(columns) if column})

    by_format: dict[object, dict[int, list[Tensor]]] = {}
    layers = []
    for index, column in enumerate(columns):
        ready: list[Tensor] = column if all(column.lengths) else list(filter(Tensor.numel, column))
        formats = column.formats
        if not (column.dtypes <= FLOATS and column.contiguous):
            ready, to_copy = _split_off_copied(ready, p)
            formats = set(map(format_of, ready))
            if to_copy:
                sums = [backend_of(copy).power_sums([[copy]], p) for copy in _real_copies(to_copy)]
                layers.append(([index], merge_power_sums(torch.stack(sums), p)))
        # Sorted, because the order of a set, and so of the sum, may differ between ranks.
        for kind in sorted(formats, key=str):
            alike = ready if len(formats) == 1 else [tensor for tensor in ready if format_of(tensor) == kind]
            if alike:
                by_format.setdefault(kind, {})[index] = alike
    for members in by_format.values():
        launch = list(members.values())
        layers.append((list(members), backend_of(launch[0][0]).power_sums(launch, p)))
    return _merge_layers(layers, len(columns), p, device)


def _split_off_copied(tensors: list[Tensor], p: float) -> tuple[list[Tensor], list[Tensor]]:
    """Real, contiguous views of the tensors that have one, and the tensors that must be copied."""
    ready: list[Tensor] = []
    to_copy: list[Tensor] = []
    for tensor in map(real_view, tensors) if p == 2 else tensors:
        view = tensor if tensor.is_contiguous() else in_memory_order([tensor])[0]
        is_ready = (
            is_plain(view) if isinstance(view, Compact) else view.is_contiguous() and not view.is_complex()
        )
        (ready if is_ready else to_copy).append(view)
    return ready, to_copy


def _real_copies(tensors: list[Tensor]) -> Iterator[Tensor]:
    for tensor in tensors:
        for piece in slices(tensor.detach()):
            yield plain_copy(piece.to(torch.complex128).abs() if piece.is_complex() else piece)


def _merge_layers(
    layers: list[tuple[list[int], Tensor]], count: int, p: float, device: torch.device
) -> Tensor:
    """Merges results that each cover some of the groups."""
    if len(layers) == 1 and len(layers[0][0]) == count:
        return layers[0][1]
    rows: list[list[Tensor]] = [[] for _ in range(count)]
    for indices, sums in layers:
        for index, row in zip(indices, sums.unbind(), strict=True):
            rows[index].append(row)
    return merge_ragged_power_sums(rows, p, device)
