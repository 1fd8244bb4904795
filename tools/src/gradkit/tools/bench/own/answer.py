"""What a reference gives in fp64, and how far from that a right result may lie.

An error counts against what the call changed, so that a large weight cannot hide a wrong update.
"""

import functools
import math
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from gradkit.tools.bench.own.failures import WrongResult

# It may change its inputs. An output that has an input's name is that input's new value.
Reference = Callable[[dict[str, Any]], dict[str, Tensor]]

# No more of the elements are excused for lying at a jump, or a small error in all of them would be.
_SHARE_AT_JUMPS, _FEW = 0.01, 4


class Answer:
    """`first` is the index of the first element, if the inputs are a piece of longer vectors."""

    def __init__(
        self, reference: Reference, inputs: Mapping[str, Any], tolerance: float, first: int = 0
    ) -> None:
        self._reference, self._inputs, self._tolerance, self._first = reference, inputs, tolerance, first
        self.expected = reference(wide_copies(inputs))

    def compare(self, name: str, found: Tensor, rounding: Tensor) -> None:
        """`rounding` is what each element may lose by being stored. A NaN never passes."""
        expected = self.expected[name]
        if found.shape != expected.shape:
            raise WrongResult(f"{name} has the shape {list(found.shape)}, not {list(expected.shape)}")
        if found.is_floating_point():
            change = _change(name, expected, self._inputs).abs_().nan_to_num_(0, 0)
            allowed = change.add_(change.mean()).mul_(self._tolerance).add_(rounding)
            error = (found.double() - expected).abs_()
            wrong = ~(error <= allowed) & (found.double() != expected)  # equal infinities are right
        else:
            error, allowed = (found.double() - expected.double()).abs_().clamp_(min=1), rounding
            wrong = found != expected
        if 0 < wrong.sum() <= _FEW + _SHARE_AT_JUMPS * wrong.numel():
            wrong &= ~(error <= allowed + self._leeway[name])
        if wrong.any():
            excess = (error / allowed).nan_to_num_(math.inf, math.inf).masked_fill_(~wrong, -1)
            index = int(excess.argmax())
            raise WrongResult(
                f"{self.place(name, found, index)} is {value_at(found, index)}, and the reference gives "
                f"{value_at(expected, index)} (allowed error {float(allowed.flatten()[index]):.2g}). "
                f"{int(wrong.sum()):,} of {wrong.numel():,} elements are off{self.inputs_at(found, index)}"
            )

    def place(self, name: str, like: Tensor, index: int) -> str:
        if not like.dim():
            return name
        place = [int(each) for each in torch.unravel_index(torch.tensor(index), like.shape)]
        place[0] += self._first
        return f"{name}{place}"

    def inputs_at(self, like: Tensor, index: int) -> str:
        values = [
            f"{name}={value_at(value, index if value.shape == like.shape else 0)}"
            for name, value in self._inputs.items()
            if isinstance(value, Tensor) and (value.shape == like.shape or value.numel() == 1)
        ]
        return f". The inputs there: {', '.join(values)}" if values else ""

    @functools.cached_property
    def _leeway(self) -> dict[str, Tensor]:
        """How far each output moves when the inputs move by the tolerance, one after another.

        That is next to nothing, except where terms cancel, or at a jump such as that of `sign`.
        """
        leeway = {name: torch.zeros_like(each, dtype=torch.float64) for name, each in self.expected.items()}
        for name, value in self._inputs.items():
            if is_float(value):
                # With random signs, the terms of a sum do not cancel as they did.
                nudge = (torch.randint(2, value.shape, device=value.device) * 2.0 - 1) * self._tolerance
                up, down = self._moved(name, nudge.double()), self._moved(name, -nudge.double())
                for output, total in leeway.items():
                    total += torch.maximum(up[output], down[output])
        return leeway

    def _moved(self, name: str, nudge: Tensor) -> dict[str, Tensor]:
        inputs = {**self._inputs, name: self._inputs[name].double() * (1 + nudge)}
        outputs = self._reference(wide_copies(inputs))
        return {
            output: (_change(output, outputs[output], inputs) - _change(output, expected, self._inputs))
            .abs_()
            .nan_to_num_(0, 0)
            for output, expected in self.expected.items()
        }


def wide_copies(inputs: Mapping[str, Any]) -> dict[str, Any]:
    copies = dict(inputs)
    for name, value in inputs.items():
        if isinstance(value, Tensor):
            copies[name] = value.detach().to(torch.float64 if is_float(value) else value.dtype, copy=True)
    return copies


def is_float(value: Any) -> bool:
    return isinstance(value, Tensor) and value.is_floating_point()


def spacing(values: Tensor, dtype: torch.dtype) -> Tensor:
    """At least the distance from each value to its neighbours in `dtype`."""
    limits = torch.finfo(dtype)
    return values.double().abs().nan_to_num_(0, 0).clamp_(min=limits.tiny).mul_(limits.eps)


def value_at(tensor: Tensor, index: int) -> str:
    value = tensor.flatten()[index].item()
    return f"{value:.9g}" if isinstance(value, float) else str(value)


def _change(name: str, output: Tensor, inputs: Mapping[str, Any]) -> Tensor:
    """An output that is new, or that was NaN before, counts as having been zero."""
    if name not in inputs:
        return output.to(torch.float64, copy=True)
    return output.double().sub(inputs[name].double().nan_to_num(0))
