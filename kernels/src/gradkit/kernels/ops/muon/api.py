"""The prepared calls. Their lists are equally long, each of one dtype. A true `skip` changes nothing."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import nullcontext
from typing import Any, NamedTuple

from torch import Tensor

from gradkit.kernels.backend import Scalar
from gradkit.kernels.calls.checks import checked_columns, checked_scalar
from gradkit.kernels.calls.column import Column
from gradkit.kernels.calls.prepared import Lists, Prepared, StepScalars
from gradkit.kernels.errors import DtypeError
from gradkit.kernels.formats.launching import STORED, check_scales_fit, checked_fp32, laid_out_alike
from gradkit.kernels.selection import built_in_kernel


class Momenta(NamedTuple):
    grads: Sequence[Tensor]
    momenta: Sequence[Tensor]
    scales: Sequence[Tensor] | None  # if the momenta are codes
    directions: Sequence[Tensor]
    steps: Sequence[Tensor] | None  # needed only for random bits
    random_offsets: Sequence[int]


class Descent(NamedTuple):
    weights: Sequence[Tensor]
    masters: Sequence[Tensor] | None
    directions: Sequence[Tensor]
    steps: Sequence[Tensor] | None
    random_offsets: Sequence[int]


class PreparedMuon:
    """Both passes, on the same weights and state step after step."""

    def __init__(self) -> None:
        self._push, self._descend = _Pass(), _Pass()

    def push_momenta(self, tensors: Momenta, momentum: float, nesterov: bool, scalars: StepScalars) -> None:
        """Moves each momentum towards `grad * factor`, and writes the direction to orthogonalise."""
        for launch in self._push.launches(tensors._asdict(), ["momenta", "directions", "grads"]):
            run = built_in_kernel("push_momenta", launch["momenta"][0])
            run(Momenta(**launch), momentum, nesterov, scalars.factor, scalars.skip)

    def descend(self, tensors: Descent, lr: Scalar, weight_decay: float, skip: Tensor | None) -> None:
        """`weight = weight * (1 - lr * weight_decay) - lr * direction`. The caller advances the steps."""
        lr = lr if type(lr) is float else checked_scalar("lr", lr, Column.of(tensors.weights[:1]))
        names = ["weights", "masters", "directions"] if tensors.masters else ["weights", "directions"]
        for launch in self._descend.launches(tensors._asdict(), names):
            built_in_kernel("descend", launch["weights"][0])(Descent(**launch), lr, weight_decay, skip)


class _Pass:
    def __init__(self) -> None:
        self._elements, self._others = Prepared(_checked, read=1), Prepared(checked_fp32, read=0)

    def launches(self, fields: Mapping[str, Any], names: Sequence[str]) -> Iterator[dict[str, Any]]:
        """`names` are the lists with a value for each element. Only the last is not written."""
        lists = {name: fields[name] for name in names}
        others = {name: fields[name] for name in ("scales", "steps") if fields.get(name)}
        if others:
            fields = {**fields, **dict(zip(others, self._others.bind(others)[0], strict=True))}
        columns, launches = self._elements.bind(lists)
        check_scales_fit(columns[0], fields.get("scales"))
        is_dense = self._elements.is_prepared
        with nullcontext() if is_dense else laid_out_alike(lists, names[0], names[-1:]) as alike:
            for own, entries in self._elements.bind(alike)[1] if alike else launches:
                chosen = dict(fields)
                if len(entries) < len(columns[0]):
                    chosen = {name: each and [each[at] for at in entries] for name, each in fields.items()}
                yield chosen | dict(zip(names, own, strict=True))


def _checked(lists: Lists, written: int) -> list[Column]:
    columns = checked_columns(lists, written, STORED)
    if any(len(column.dtypes) > 1 for column in columns):
        raise DtypeError(
            "Muon's state has several dtypes for weights of one. Load it with load_state_dict()."
        )
    return columns
