"""The prepared call. Its lists are equally long, each of one dtype. A true `skip` changes nothing."""

from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any, NamedTuple

from torch import Tensor

from gradkit.kernels.calls.checks import checked_columns
from gradkit.kernels.calls.column import Column
from gradkit.kernels.calls.prepared import Lists, Prepared, StepScalars
from gradkit.kernels.errors import DtypeError
from gradkit.kernels.formats.launching import STORED, check_scales_fit, checked_fp32, laid_out_alike
from gradkit.kernels.selection import built_in_kernel

_OF_ELEMENTS = "momenta", "directions", "grads"  # only the last is not written


class Momenta(NamedTuple):
    grads: Sequence[Tensor]
    momenta: Sequence[Tensor]
    scales: Sequence[Tensor] | None  # if the momenta are codes
    directions: Sequence[Tensor]
    steps: Sequence[Tensor] | None  # needed only for random bits
    random_offsets: Sequence[int]


class PreparedMomenta:
    """Moves each momentum towards `grad * factor`, and writes the direction to orthogonalise."""

    def __init__(self) -> None:
        self._elements, self._others = Prepared(_checked, read=1), Prepared(checked_fp32, read=0)

    def __call__(self, tensors: Momenta, momentum: float, nesterov: bool, scalars: StepScalars) -> None:
        fields: dict[str, Any] = tensors._asdict()
        lists = {name: fields[name] for name in _OF_ELEMENTS}
        if others := {name: fields[name] for name in ("scales", "steps") if fields[name]}:
            fields.update(zip(others, self._others.bind(others)[0], strict=True))
        columns, launches = self._elements.bind(lists)
        check_scales_fit(columns[0], fields["scales"])
        is_dense = self._elements.is_prepared
        with nullcontext() if is_dense else laid_out_alike(lists, "momenta", ["grads"]) as alike:
            for own, entries in self._elements.bind(alike)[1] if alike else launches:
                chosen = fields
                if len(entries) < len(columns[0]):
                    chosen = {name: each and [each[at] for at in entries] for name, each in fields.items()}
                launch = Momenta(**{**chosen, **dict[str, Any](zip(_OF_ELEMENTS, own, strict=True))})
                run = built_in_kernel("push_momenta", launch.momenta[0])
                run(launch, momentum, nesterov, scalars.factor, scalars.skip)


def _checked(lists: Lists, written: int) -> list[Column]:
    columns = checked_columns(lists, written, STORED)
    if any(len(column.dtypes) > 1 for column in columns):
        raise DtypeError(
            "Muon's state has several dtypes for weights of one. Load it with load_state_dict()."
        )
    return columns
