"""The ways in which ranks reduce and gather."""

from collections.abc import Sequence

from gradkit.core.transport.algorithms import direct, native, two_level
from gradkit.core.transport.algorithms.protocol import Algorithm
from gradkit.core.transport.wires.protocol import Wire
from gradkit.kernels.internal import ArgumentError

# The default is the first that suits and does not refuse.
ALGORITHMS: dict[str, type[Algorithm]] = {
    "native": native.Native,
    "two_level": two_level.TwoLevel,
    "direct": direct.Direct,
}


def check_algorithm(algorithm: str | None, wire: Wire, sizes: Sequence[int] = ()) -> None:
    if algorithm not in (None, *ALGORITHMS):
        raise ArgumentError(f"Unknown algorithm {algorithm!r}. Choose one of {tuple(ALGORITHMS)}, or None.")
    if algorithm and (refusal := ALGORITHMS[algorithm].refusal(wire, sizes)):
        raise ArgumentError(refusal)


def default_algorithm(backend: str, wire: Wire, sizes: Sequence[int]) -> str:
    """The algorithm for a back end, a wire and the number of ranks on each node."""
    usable = (name for name, kind in ALGORITHMS.items() if not kind.refusal(wire, sizes))
    return next(name for name in usable if ALGORITHMS[name].suits(backend, sizes))
