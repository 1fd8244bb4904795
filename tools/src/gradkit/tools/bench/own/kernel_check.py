"""Checking one call of a user's kernel: what it writes, what it returns, and what it must leave alone."""

import inspect
import math
import numbers
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor

from gradkit.kernels.internal import leaves_of
from gradkit.tools.bench.own.answer import Answer, is_float, spacing, value_at, wide_copies
from gradkit.tools.bench.own.failures import WrongResult, described, naming
from gradkit.tools.bench.own.kernel import Kernel
from gradkit.tools.errors import CommandError

LEAST_TOLERANCE = 1e-5


class Call:
    """The arguments that the user's function makes for one shape. They stay as they are: runs get copies."""

    def __init__(
        self,
        kernel: Kernel,
        name: str,
        options: Mapping[str, Any],
        request: tuple[tuple[int, ...], torch.dtype, torch.device],
    ) -> None:
        self._kernel, self._name, self._options = kernel, name, options
        with naming(f"{name}'s `arguments`", f"arguments{request}"):
            made = kernel.arguments(*request)
        values = [made] if isinstance(made, Tensor) else made
        if not _are_arguments(values):
            raise CommandError(
                f"{name}'s `arguments` must return a list of real, dense tensors and of numbers, with at "
                "least one tensor. Pass each tensor by itself, and a complex one as torch.view_as_real of it."
            )
        self.result_bytes: dict[str, int] = {}  # known once a run has passed
        self.inputs = dict(zip(_names(kernel, len(values)), values, strict=True))

    def naming(self, who: str) -> AbstractContextManager[None]:
        return naming(who, f"{self._name}({described({**self.inputs, **self._options})})")

    def exact(self, inputs: Mapping[str, Any]) -> dict[str, Tensor]:
        """Every tensor's value after the reference has run on fp64 copies of `inputs`."""
        return self._run_reference(wide_copies(inputs))

    def changed(self, outputs: Mapping[str, Tensor]) -> list[str]:
        """The arguments that these outputs have other values for."""
        return [
            name for name in outputs if name in self.inputs and not same(outputs[name], self.inputs[name])
        ]

    def poison(self, names: Sequence[str]) -> None:
        """Fills arguments that are only written, so that an element which a kernel skips cannot be right."""
        self.inputs.update(
            {name: poisoned(self.inputs[name]) for name in names if is_float(self.inputs[name])}
        )

    def check(self, arguments: Sequence[Any], returned: Any, least_tolerance: float = 0.0) -> None:
        """For a run on `arguments`, which were copies of the inputs."""
        found = _outputs_of(dict(zip(self.inputs, arguments, strict=True)), returned)
        tolerance = self._kernel.tolerance
        if tolerance is None:
            tolerance = max(LEAST_TOLERANCE, torch.finfo(_narrowest(list(self.inputs.values()))).eps)
        answer = Answer(self._run_reference, self.inputs, max(tolerance, least_tolerance))
        if len(found) != len(answer.expected):
            counts = [len(outputs.keys() - self.inputs.keys()) for outputs in (found, answer.expected)]
            raise WrongResult("it returns {} new tensors, and the reference {}".format(*counts))
        # A result may be no narrower than all that the user's own functions made.
        narrowest = _narrowest([*self.inputs.values(), *answer.expected.values()])
        changed = self.changed(answer.expected)
        for name, value in found.items():
            expected = answer.expected[name]
            if name in self.inputs and name not in changed:
                self._check_unwritten(answer, name, value)
            elif is_float(value):
                rounding = spacing(expected, min(value.dtype, narrowest, key=_eps))
                # An update in place may round the whole value at each of a few operations.
                answer.compare(name, value, 2 * rounding if name in self.inputs else rounding)
            else:
                answer.compare(name, value, torch.zeros_like(expected, dtype=torch.float64))
        if not self.result_bytes:
            self.result_bytes = {name: each.nbytes for name, each in found.items() if name not in self.inputs}

    def _check_unwritten(self, answer: Answer, name: str, found: Tensor) -> None:
        differs = _differs(found, self.inputs[name])
        if differs.any():
            index = int(differs.flatten().byte().argmax())
            raise WrongResult(
                f"it changed {answer.place(name, found, index)} from {value_at(self.inputs[name], index)} "
                f"to {value_at(found, index)}, and the reference leaves {name} as it is"
                f"{answer.inputs_at(found, index)}"
            )

    def _run_reference(self, inputs: dict[str, Any]) -> dict[str, Tensor]:
        with self.naming("The reference, on fp64 copies,"):
            return _outputs_of(inputs, self._kernel.reference(*inputs.values(), **self._options))


def _outputs_of(arguments: Mapping[str, Any], returned: Any) -> dict[str, Tensor]:
    """The tensors among the arguments, and the results that are neither those nor views of them."""
    outputs = {name: value.detach() for name, value in arguments.items() if isinstance(value, Tensor)}
    taken = {value.untyped_storage().data_ptr() for value in outputs.values()}
    device = next(iter(outputs.values())).device
    results = []
    for leaf in leaves_of(returned):
        if isinstance(leaf, float):
            leaf = torch.tensor(leaf, dtype=torch.float64)
        # Anything else is no result, such as what a Triton launch returns.
        if isinstance(leaf, Tensor | numbers.Real) or hasattr(leaf, "__array__"):
            result = torch.as_tensor(leaf).detach()
            if result.untyped_storage().data_ptr() not in taken:
                results.append(result.to(device))
    names = ["result"] if len(results) == 1 else [f"result {number}" for number in range(len(results))]
    return outputs | {f"the {name}": result for name, result in zip(names, results, strict=True)}


def poisoned(tensor: Tensor) -> Tensor:
    """Other values in each element."""
    return torch.full_like(tensor, math.nan) if is_float(tensor) else ~tensor


def same(one: Tensor, other: Tensor) -> bool:
    return one.shape == other.shape and not _differs(one, other).any()


def _differs(one: Tensor, other: Tensor) -> Tensor:
    other = other.to(one.dtype)
    return (one != other) & ~(one.isnan() & other.isnan())


def _eps(dtype: torch.dtype) -> float:
    return torch.finfo(dtype).eps


def _narrowest(values: Sequence[Any]) -> torch.dtype:
    return max((value.dtype for value in values if is_float(value)), key=_eps, default=torch.float32)


def _are_arguments(values: Any) -> bool:
    if not isinstance(values, list | tuple):
        return False
    tensors = [leaf for leaf in leaves_of(values) if isinstance(leaf, Tensor)]
    are_plain = all(tensor.layout is torch.strided and not tensor.is_complex() for tensor in tensors)
    return are_plain and 0 < len(tensors) == sum(isinstance(value, Tensor) for value in values)


def _names(kernel: Kernel, count: int) -> list[str]:
    """Those of the reference's parameters, where it has any."""
    try:
        parameters = list(inspect.signature(kernel.reference).parameters.values())
    except (TypeError, ValueError):  # as for torch's own functions
        parameters = []
    names = [each.name for each in parameters if each.kind <= each.POSITIONAL_OR_KEYWORD]
    return [*names, *(f"argument{number}" for number in range(len(names), count))][:count]
