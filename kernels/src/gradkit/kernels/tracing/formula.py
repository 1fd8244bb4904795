"""An update rule as a function, and its program for given options.

Numbers among the options are inputs of the program, so a new rate needs no new one. Anything else is part
of it. An `if` on an option is answered as the options are now, and asked again in every step. An `if` on the
step count, or on an option that is a tensor, would need a wait for the device, so both its sides are traced.
"""

import inspect
import itertools
import threading
import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from numbers import Real
from pathlib import Path
from types import NoneType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradkit.kernels.backend import Scalar
from gradkit.kernels.errors import ArgumentError
from gradkit.kernels.tracing.calls import OnHost, Untraceable, Value
from gradkit.kernels.tracing.program import MOST_OPTIONS, Program, program_of
from gradkit.kernels.tracing.terms import OPTION, STEP, TENSOR, Term, either, leaf
from gradkit.kernels.tracing.tracer import Tracer

_FIXED = NoneType, bool, str, torch.dtype  # which every way to save can store
_MOST_BRANCHES = 6  # on one way through the function. Each may double the number of ways
_NOT_THE_USERS = Path(__file__).parents[1], Path(torch.__file__).parent
_one_at_a_time = threading.RLock()  # torch.fx changes `math` while it traces


class _Guard(NamedTuple):
    compute: OnHost
    question: Callable[[Any], Any]
    answer: Any


class _Trace(NamedTuple):
    guards: list[_Guard]
    program: Program
    options: list[int]  # the indices of the numbers that it reads

    def holds_for(self, numbers: Sequence[Any]) -> bool:
        """In order, since one guard may be what keeps the next from dividing by zero."""
        return not self.guards or all(ask(compute(numbers)) == answer for compute, ask, answer in self.guards)


class Formula:
    """`function(weight, grad, *state, **options)`, which returns the new weight and the new state."""

    def __init__(
        self,
        function: Callable[..., Any],
        state: Sequence[str],
        squares: Sequence[str] = (),
        takes_factor: bool = True,
    ) -> None:
        self.function, self.name, self.takes_factor = function, function.__name__, takes_factor
        self.moments = {name: name not in squares for name in state}  # and whether each is signed
        parameters = inspect.signature(function).parameters.values()
        keywords = {each.name: each for each in parameters if each.kind is each.KEYWORD_ONLY}
        self.counts_steps = keywords.pop(STEP, None) is not None
        self.options = keywords
        self._traces: dict[object, list[_Trace]] = {}

    def bound(
        self, options: Mapping[str, Any], dtype: torch.dtype, factor: Scalar = 1.0
    ) -> tuple[Program, list[Scalar]]:
        """The program for arithmetic in `dtype` on `grad * factor`, and the numbers that it reads."""
        numbers: list[Any] = [factor]
        forms = self._forms_of(self.options, map(options.__getitem__, self.options), numbers)
        for trace in self._traces.get((dtype, forms), ()):
            if trace.holds_for(numbers):
                break
        else:
            with _one_at_a_time:
                trace = _Tracing(self, dtype, forms, numbers).trace()
            self._traces.setdefault((dtype, forms), []).append(trace)
        return trace.program, [numbers[index] for index in trace.options]

    def _forms_of(self, names: Iterable[str], values: Iterable[Any], numbers: list[Any]) -> tuple[Any, ...]:
        """The options, with a class in the place of each number, which goes to `numbers`."""
        forms: list[Any] = []
        for name, value in zip(names, values, strict=False):
            if type(value) not in (float, int, bool, tuple):
                value = self._plain(name, value)
            if type(value) is tuple:
                forms.append(self._forms_of(itertools.repeat(name), value, numbers))
            elif type(value) in (float, int) or isinstance(value, Tensor):
                forms.append(Tensor if isinstance(value, Tensor) else type(value))
                numbers.append(value)
            else:
                forms.append(value)
        return tuple(forms)

    def _plain(self, name: str, value: Any) -> Any:
        if isinstance(value, _FIXED):
            return value
        if isinstance(value, Tensor) and value.numel() == 1 and not value.is_complex():
            return value
        if type(value).__module__ == "numpy":
            return self._plain(name, value.tolist())
        if isinstance(value, Real):  # such as the floats of ruamel.yaml
            return int(value) if isinstance(value, int) else float(value)
        if isinstance(value, Sequence):
            return tuple(value)
        given = (
            f"a tensor of shape {tuple(value.shape)}" if isinstance(value, Tensor) else type(value).__name__
        )
        raise ArgumentError(
            f"{self.name}'s option {name} is {given}. Pass a number, a tensor with one real element, a bool, "
            "None or a string, or a tuple of those."
        )


class _Undecided(BaseException):
    """A branch that only the device can decide. The function's own `except` must not catch it."""

    def __init__(self, condition: Term) -> None:
        self.condition = condition


class _Tracing(NamedTuple):
    formula: Formula
    dtype: torch.dtype
    forms: tuple[Any, ...]
    numbers: Sequence[Any]

    def trace(self) -> _Trace:
        formula, guards = self.formula, list[_Guard]()
        try:
            results = self._all_ways({}, guards)
        except Untraceable as error:
            raise refusal(formula, error) from None
        except Exception as error:
            raise refusal(formula, error) from error
        program, options = program_of(results, list(formula.moments.values()))
        if len({*options, 0}) > MOST_OPTIONS:
            raise ArgumentError(
                f"The rule {formula.name} computes with more than {MOST_OPTIONS - 1} numbers among its "
                "options. Write those that never change into the function."
            )
        return _Trace(guards, program, options)

    def _all_ways(self, decided: dict[Term, bool], guards: list[_Guard]) -> list[Term]:
        def ask(value: Value, question: Callable[[Any], Any]) -> Any:
            if value.on_host is not None:
                guards.append(_Guard(value.on_host, question, question(value.on_host(self.numbers))))
                return guards[-1].answer
            if value.term in decided:
                return decided[value.term]
            if len(decided) == _MOST_BRANCHES:
                raise Untraceable(
                    f"has more than {_MOST_BRANCHES} branches on the step or on a tensor option. Use "
                    "torch.where or clamp, or compute the schedule outside and pass it as an option."
                )
            raise _Undecided(value.term)

        try:
            return self._one_way(Tracer(self.dtype, ask))
        except _Undecided as branch:
            condition = branch.condition
        chosen, otherwise = (self._all_ways({**decided, condition: side}, guards) for side in (True, False))
        return either(condition, chosen, otherwise)

    def _one_way(self, tracer: Tracer) -> list[Term]:
        formula = self.formula

        def arguments() -> tuple[list[Any], dict[str, Any]]:
            terms = [leaf(TENSOR, index) for index in range(2 + len(formula.moments))]
            if formula.takes_factor:
                terms[1] *= leaf(OPTION, 0)
            indices = itertools.count(1)
            options = dict(zip(formula.options, _with_inputs(self.forms, tracer, indices), strict=True))
            if formula.counts_steps:
                options[STEP] = tracer.input(Value(leaf(STEP)), int)
            return [tracer.input(Value(term, is_tensor=True)) for term in terms], options

        returned = tracer.results_of(formula.function, arguments)
        values = list(map(tracer.value_of, returned if isinstance(returned, tuple | list) else [returned]))
        if len(values) != 1 + len(formula.moments) or not all(each and each.is_tensor for each in values):
            wanted = ", ".join(f"new_{name}" for name in ("weight", *formula.moments))
            raise Untraceable(f"must end in `return {wanted}`, with a tensor for each.")
        return [value.term for value in filter(None, values)]


def _with_inputs(form: Any, tracer: Tracer, indices: Iterator[int]) -> Any:
    if isinstance(form, tuple):
        return tuple(_with_inputs(each, tracer, indices) for each in form)
    if not isinstance(form, type):
        return form
    index = next(indices)
    if form is Tensor:
        return tracer.input(Value(leaf(OPTION, index)))
    return tracer.input(Value(leaf(OPTION, index), on_host=lambda numbers: numbers[index]), form)


def refusal(formula: Formula, error: BaseException) -> ArgumentError:
    """With the user's own lines from the error's traceback."""
    what = str(error) if isinstance(error, Untraceable) else f"raised {type(error).__name__}: {error}"
    frames = traceback.extract_tb(error.__traceback__)
    own = [each for each in frames if not any(map(Path(each.filename).is_relative_to, _NOT_THE_USERS))]
    lines = "".join(f"\n  {each.filename}, line {each.lineno}: {each.line}" for each in own)
    return ArgumentError(f"The rule {formula.name} {what}{lines}")
