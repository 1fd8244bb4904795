"""Terms as lists of instructions. They are tuples of names and integers, so builds can be cached by them."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

from gradkit.kernels.tracing.terms import CONSTANT, LEAVES, OPTION, STEP, Term

T = TypeVar("T")

NUMBER = "number"  # a leaf among the elements' instructions, with an index into the results of the numbers'
MOST_OPTIONS = 16  # each is an argument of a Triton kernel


class Listing(NamedTuple):
    """An instruction is an operation and the indices of its operands, which are earlier instructions."""

    instructions: tuple[tuple[Any, ...], ...]
    results: tuple[int, ...]

    def run(self, table: Mapping[str, Callable[..., T]]) -> list[T]:
        """`table` has a function for each operation, and for each kind of leaf."""
        values: list[T] = []
        for operation, *operands in self.instructions:
            is_leaf = operation in LEAVES or operation == NUMBER
            values.append(table[operation](*(operands if is_leaf else map(values.__getitem__, operands))))
        return [values[index] for index in self.results]


class Program(NamedTuple):
    """One update. Its tensors are the weight, the gradient and the moments, and its results all but one."""

    numbers: Listing  # what is computed once a tensor, from the options and the step
    elements: Listing
    signed: tuple[bool, ...]  # for each moment. The others are means of squares

    @property
    def reads_step(self) -> bool:
        return (STEP,) in self.numbers.instructions


def listing_of(results: Sequence[Term], as_leaf: Callable[[Term], tuple[Any, ...] | None]) -> Listing:
    """Each term once, and none that no result needs. `as_leaf` may give an instruction in a term's place."""
    instructions, indices = list[tuple[Any, ...]](), dict[Term, int]()

    def index_of(term: Term) -> int:
        if term in indices:
            return indices[term]
        instruction = as_leaf(term)
        if instruction is None and term.operation not in LEAVES:
            # A CPU is faster if each turn starts with its longest chain: AdamW by up to a tenth.
            for operand in sorted(term.operands, key=lambda each: -each.depth):
                index_of(operand)
            instruction = term.operation, *map(index_of, term.operands)
        instructions.append(instruction or (term.operation, *term.operands))
        indices[term] = len(instructions) - 1
        return indices[term]

    found = tuple(map(index_of, results))
    return Listing(tuple(instructions), found)


def program_of(results: Sequence[Term], signed: Sequence[bool]) -> tuple[Program, list[int]]:
    """Also the indices of the options that it reads, in the order that it numbers them."""
    numbers, options = list[Term](), list[int]()

    def as_number(term: Term) -> tuple[Any, ...] | None:
        if term.per_element or term.operation == CONSTANT:
            return None
        numbers.append(term)
        return NUMBER, len(numbers) - 1

    def as_option(term: Term) -> tuple[Any, ...] | None:
        if term.operation != OPTION:
            return None
        options.append(term.operands[0])
        return OPTION, len(options) - 1

    elements = listing_of(results, as_number)
    return Program(listing_of(numbers, as_option), elements, tuple(signed)), options
