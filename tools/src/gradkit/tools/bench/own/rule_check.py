"""Checking an optimizer's steps against a rule's function in fp64.

Each step is compared with the function of the very state that it started from. So the rounding of a narrow
format does not add up, and an element that took the other side of a jump does not stay wrong.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from gradkit.kernels.internal import MEAN_CODE, VARIANCE_CODE, formats
from gradkit.step.internal import formula_of
from gradkit.tools.bench.own.answer import Answer, spacing, value_at
from gradkit.tools.bench.own.failures import WrongResult, described, naming
from gradkit.tools.errors import CommandError

TOLERANCE = 1e-4  # of the change
_PIECE = 1 << 20  # elements compared at a time, in whole blocks
_OCTAVES = 24
_ROUNDINGS = 2  # times fp32's spacing, for the operations on the way
_MASTERS = "master", "master.int16", "master.int8"


class Stepper(Protocol):
    """An optimizer whose state has the entries of `FusedAdamW`'s."""

    state: Any

    def step(self) -> object: ...


class Formats(NamedTuple):
    master_dtype: torch.dtype | None = torch.float32
    moment_dtype: torch.dtype = torch.float32


class PlainRule:
    """The function of a `fused_optimizer`, with a value for each of its options."""

    def __init__(self, rule: Any, options: Mapping[str, Any]) -> None:
        formula = formula_of(rule)
        if formula is None:
            raise CommandError(
                f"{getattr(rule, '__name__', 'That')} is no rule. Decorate its function with "
                "@fused_optimizer, or use `gradkit bench kernel` for a Kernel."
            )
        self.name, self.moments = formula.name, formula.moments
        self._function, self._counts_steps = formula.function, formula.counts_steps
        known = {name: parameter.default for name, parameter in formula.options.items()}
        if unknown := options.keys() - known.keys():
            raise CommandError(
                f"{self.name} has no option {min(unknown)!r}. Choose from {', '.join(known) or 'none'}."
            )
        self.options = known | dict(options)
        for name, value in self.options.items():
            if value is formula.options[name].empty:
                raise CommandError(f"{self.name} has no default for {name}. Pass it as an option.")

    def __call__(self, tensors: Sequence[Tensor], step: Tensor) -> list[Tensor]:
        """From the weight, the gradient and the state, which it may change, the new weight and state."""
        new = self._function(*tensors, **self.options, **({"step": step} if self._counts_steps else {}))
        return [new] if isinstance(new, Tensor) else list(new)


def varied(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Half are of ordinary size, and the rest ever smaller.

    A small weight shows the least update in any format, and a small gradient shows what `eps` does.
    """
    exponents = torch.empty(shape, device=device).uniform_(-_OCTAVES, _OCTAVES).clamp_(max=0)
    values = (
        exponents.mul_(math.log(2))
        .exp_()
        .clamp_(min=torch.finfo(dtype).tiny)
        .mul_(torch.rand_like(exponents) + 1)
    )
    return values.copysign_(torch.rand_like(values) - 0.5).to(dtype)


class RuleCheck:
    """For an optimizer that has taken no step yet, on contiguous weights that have a `.grad`."""

    def __init__(self, rule: PlainRule, who: str, chosen: Formats = Formats()) -> None:  # noqa: B008
        self._rule, self._who, self._formats = rule, who, chosen

    def run(self, build: Callable[[], Stepper], weights: Sequence[Tensor], steps: int) -> Stepper:
        with naming(self._who, self._call(weights, 1)):
            optimizer = build()
        for step in range(1, steps + 1):
            grads = [varied(weight.shape, weight.dtype, weight.device) for weight in weights]
            before = [self._values(optimizer, weight) for weight in weights]
            for weight, grad in zip(weights, grads, strict=True):
                assert weight.grad is not None
                weight.grad.copy_(grad)
            with naming(self._who, self._call(weights, step)):
                optimizer.step()
            for weight, grad, old in zip(weights, grads, before, strict=True):
                inputs = {"weight": old.pop("weight"), "grad": grad.view(-1), **old}
                with naming(self._who, self._call([weight], step)):
                    self._compare(inputs, self._values(optimizer, weight), weight, step)
        return optimizer

    def _call(self, weights: Sequence[Tensor], step: int) -> str:
        arguments = {"weight": weights[0], "grad": weights[0], **self._rule.options, "step": step}
        others = f", and {len(weights) - 1} more weights" if len(weights) > 1 else ""
        return f"{self._rule.name}({described(arguments)}) with {described(self._formats._asdict())}{others}"

    def _values(self, optimizer: Stepper, weight: Tensor) -> dict[str, Tensor]:
        """Copies of the precise weight and of the state, as fp32 vectors."""
        entries = optimizer.state.get(weight, {})
        flat = {name: each.detach().view(-1) for name, each in entries.items() if isinstance(each, Tensor)}
        master = next((flat[name] for name in _MASTERS if name in flat), None)
        values = {"weight": formats.load_master(weight.detach().view(-1), master).clone()}
        for name in self._rule.moments:
            stored = flat.get(name, flat.get(f"{name}.codes"))
            if stored is None:
                values[name] = torch.zeros_like(values["weight"])
            else:
                values[name] = formats.load_moment(stored, flat.get(f"{name}.scales")).clone()
        return values

    def _compare(
        self, inputs: dict[str, Tensor], found: dict[str, Tensor], weight: Tensor, step: int
    ) -> None:
        def reference(wide: dict[str, Tensor]) -> dict[str, Tensor]:
            with naming(f"{self._rule.name}.function, on fp64 copies,", self._call([weight], step)):
                new = self._rule(list(wide.values()), torch.tensor(step, dtype=torch.float64))
                return dict(zip(found, new, strict=True))

        for first in range(0, weight.numel(), _PIECE):
            piece = slice(first, first + _PIECE)
            old = {name: values[piece] for name, values in inputs.items()}
            answer = Answer(reference, old, TOLERANCE, first)
            if self._formats.moment_dtype != torch.float32:
                self._check_squares(answer)
            for name, values in found.items():
                expected = answer.expected[name]
                # Any output may come from a difference of weights, which has their rounding.
                largest = expected.abs().maximum(old[name].abs()).maximum(old["weight"].abs())
                rounding = _ROUNDINGS * spacing(largest, torch.float32)
                answer.compare(
                    name, values[piece], rounding + self._storage_error(name, expected, weight.dtype)
                )

    def _check_squares(self, answer: Answer) -> None:
        for name, is_signed in self._rule.moments.items():
            values = answer.expected[name]
            if not is_signed and (values < 0).any():
                index = int(values.nan_to_num(0).argmin())
                raise WrongResult(
                    f"{answer.place(name, values, index)} becomes {value_at(values, index)}, and a narrow "
                    f"format takes `squares` to be never negative, so take {name} out of them"
                    f"{answer.inputs_at(values, index)}"
                )

    def _storage_error(self, name: str, expected: Tensor, dtype: torch.dtype) -> Tensor | float:
        """Narrow formats round at random, to either neighbour."""
        master, moment = self._formats
        if name == "weight":
            if dtype == torch.float32 or master == torch.float32:
                return 0.0
            return spacing(expected, dtype) / (1 if master is None else 256**master.itemsize)
        if moment == torch.int8:
            return _between_codes(expected, is_signed=self._rule.moments[name])
        return 0.0 if moment == torch.float32 else spacing(expected, moment)


def _between_codes(values: Tensor, is_signed: bool) -> Tensor:
    """At least the distance to either neighbour among the 8-bit codes of each value's block."""
    code, magnitudes = MEAN_CODE if is_signed else VARIANCE_CODE, values.abs()
    nearest, largest = formats.encoded(magnitudes.float(), code.dtype)
    scales = formats.for_each_element(largest, len(values))
    level = (magnitudes / scales).nan_to_num_(0) ** (1 / code.power) * code.top
    above = (level + 1).maximum(nearest)  # a tiny square skips the lowest codes
    return scales * (above / code.top) ** code.power - magnitudes
