"""Finds the machine instructions that a thread executes on a whole, aligned tile.

Of all ways from a kernel's entry to an exit, that is the one which moves the most bytes in 128-bit accesses,
since the masked path has none. Where several do, the longest counts. Two kinds of branch are never taken:

- One that leads back, so the body of each loop counts once.
- One that leads to a call. Our kernels call only the slow parts of IEEE division and square root.

An instruction under a predicate counts, since it is issued whether or not the predicate holds.
"""

import re
from typing import NamedTuple

_LABEL = re.compile(r"(\S+):")
_INSTRUCTION = re.compile(r"/\*[0-9a-f]+\*/\s+(@\S+\s+)?([\w.]+)(.*);")


class Instruction(NamedTuple):
    opcode: str
    is_conditional: bool
    target: str | None  # the label that a branch goes to


class Path(NamedTuple):
    """What one thread does. Paths compare in the order of these fields."""

    wide_bytes: int = 0
    instructions: int = 0
    barriers: int = 0

    def after(self, opcode):
        is_wide = opcode.startswith(("LDG", "STG")) and ".128" in opcode
        return Path(
            self.wide_bytes + 16 * is_wide, self.instructions + 1, self.barriers + opcode.startswith("BAR")
        )


def parse(sass):
    """The instructions in nvdisasm's listing, and the index at which each label stands."""
    instructions, labels = [], {}
    for line in map(str.strip, sass.splitlines()):
        if label := _LABEL.fullmatch(line):
            labels[label[1]] = len(instructions)
        elif found := _INSTRUCTION.match(line):
            predicate, opcode, operands = found.groups()
            if opcode.startswith("BRA"):  # it may have a second condition among its operands
                target = re.search(r"`\((.+)\)", operands)[1]
                instructions.append(Instruction(opcode, bool(predicate) or "," in operands, target))
            else:
                instructions.append(Instruction(opcode, bool(predicate), None))
    return instructions, labels


def aligned_path(sass):
    instructions, labels = parse(sass)
    best = {}  # for each instruction from which an exit can be reached, the way there
    for index, (opcode, is_conditional, target) in reversed(list(enumerate(instructions))):
        ways = []
        if opcode == "EXIT":
            ways.append(Path())
        if target:
            ways.append(best.get(labels[target]))  # an earlier instruction has no way yet
        if is_conditional or not opcode.startswith(("EXIT", "BRA", "CALL", "RET")):
            ways.append(best.get(index + 1))
        if ways := [way for way in ways if way is not None]:
            best[index] = max(ways).after(opcode)
    if 0 not in best:
        raise ValueError("Every way through this kernel takes a call or a backward branch.")
    return best[0]
