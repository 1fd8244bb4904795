"""Reading a mesh, and how its ranks lie on nodes."""

import math
import re

from gradkit.tools.errors import CommandError
from gradkit.tools.limits import MOST_RANKS

AXES = ("dp", "tp", "pp")


def parse_mesh(text: str) -> dict[str, int]:
    """Sizes by axis, from the slowest in rank order to the fastest."""
    pairs = [re.fullmatch(r"\s*(\w+)\s*=\s*([1-9]\d{0,17})\s*", item) for item in text.split(",")]
    mesh = {pair[1]: int(pair[2]) for pair in pairs if pair}
    if len(mesh) < len(pairs) or not mesh.keys() <= set(AXES):
        raise CommandError(
            f"Cannot read the mesh {text!r}. Pass one like pp=2,dp=64,tp=8, each axis at most once."
        )
    if math.prod(mesh.values()) > MOST_RANKS:
        raise CommandError(
            f"The mesh has {math.prod(mesh.values()):,} ranks, and the limit is {MOST_RANKS:,}. "
            "Pass a smaller --mesh."
        )
    return {**{axis: 1 for axis in AXES if axis not in mesh}, **mesh}


def data_parallel_per_node(mesh: dict[str, int], ranks_per_node: int) -> int:
    """How many ranks of one data-parallel group share a node."""
    stride = math.prod(list(mesh.values())[list(mesh).index("dp") + 1 :])
    per_node = min(mesh["dp"], max(1, ranks_per_node // stride))
    spans = (stride, stride * mesh["dp"])
    if math.prod(mesh.values()) > ranks_per_node and not all(nest(n, ranks_per_node) for n in spans):
        raise CommandError(f"That mesh lies unevenly on nodes of {ranks_per_node} ranks. Change one of them.")
    return per_node


def nest(first: int, second: int) -> bool:
    """Whether groups of so many consecutive ranks lie one inside the other."""
    return not max(first, second) % min(first, second)
