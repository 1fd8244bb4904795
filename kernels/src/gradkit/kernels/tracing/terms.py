"""Expressions in the few operations that every back end has.

They are `add`, `sub`, `mul`, `div`, `fma`, `neg`, `abs`, `floor`, `sqrt`, `exp`, `log`, `pow`, `tanh`,
`atan2`, `lt`, `le`, `eq`, `where`, and for numbers alone `cos`. All values are floats: a comparison gives 0
or 1, and `where` takes any but 0 for true. Compilers fold that back into masks.
"""

import functools
import weakref
from typing import Any, TypeAlias

from gradkit.kernels.float_bits import float_bits

# These have no terms as operands: a float's bits, an index, an index, and nothing.
LEAVES = CONSTANT, OPTION, TENSOR, STEP = "constant", "option", "tensor", "step"

Operand: TypeAlias = "Term | float"


class Term:
    """Equal ones are the same object. One that is not `per_element` is computed once a tensor, in fp64."""

    def __init__(self, operation: str, operands: tuple[Any, ...]) -> None:
        self.operation, self.operands = operation, operands
        terms = () if operation in LEAVES else operands
        self.per_element: bool = operation == TENSOR or any(each.per_element for each in terms)
        self.depth: int = max((each.depth + 1 for each in terms if each.per_element), default=0)

    def __add__(self, other: Operand) -> "Term":
        return apply("add", self, other)

    def __sub__(self, other: Operand) -> "Term":
        return apply("sub", self, other)

    def __mul__(self, other: Operand) -> "Term":
        return apply("mul", self, other)

    def __truediv__(self, other: Operand) -> "Term":
        return apply("div", self, other)

    def __neg__(self) -> "Term":
        return apply("neg", self)

    def __abs__(self) -> "Term":
        return apply("abs", self)

    def __lt__(self, other: Operand) -> "Term":
        return apply("lt", self, other)

    def __gt__(self, other: Operand) -> "Term":
        return apply("lt", other, self)


_terms: weakref.WeakValueDictionary[tuple[Any, ...], Term] = weakref.WeakValueDictionary()


def leaf(operation: str, *operands: Any) -> Term:
    return _terms.setdefault((operation, *operands), Term(operation, operands))


def constant(value: float) -> Term:
    return leaf(CONSTANT, float_bits(value))


def apply(operation: str, *operands: Operand) -> Term:
    return leaf(operation, *(each if isinstance(each, Term) else constant(each) for each in operands))


where, fma, equal, floor = (functools.partial(apply, name) for name in ("where", "fma", "eq", "floor"))


def maximum(first: Term, second: Operand) -> Term:
    """A NaN on either side wins, and on a tie the first."""
    return where(equal(second, second), where(first < second, second, first), second)


def minimum(first: Term, second: Operand) -> Term:
    return where(equal(second, second), where(first > second, second, first), second)


def either(condition: Term, chosen: list[Term], otherwise: list[Term]) -> list[Term]:
    """`where` for a condition that all elements share, moved as far towards the leaves as both sides agree.

    So `min(step / 100, 1) * grad` has one product, and chooses between two numbers.
    """

    @functools.cache
    def merged(first: Term, second: Term) -> Term:
        if first is second:
            return first
        if first.operation == second.operation != TENSOR and first.per_element and second.per_element:
            pairs = list(zip(first.operands, second.operands, strict=True))
            if all(one.per_element == other.per_element for one, other in pairs):
                return apply(first.operation, *(merged(*pair) for pair in pairs))
        return where(condition, first, second)

    return list(map(merged, chosen, otherwise))
