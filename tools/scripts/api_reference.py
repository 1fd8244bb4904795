"""Writes docs/api.md from the public names' signatures and docstrings. With --check, it only compares.

griffe reads the source and imports nothing, so no version of torch or a framework changes the page.
"""

import argparse
import re
import sys
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import griffe

ROOT = Path(__file__).resolve().parents[2]
PAGE = ROOT / "docs/api.md"
PARTS = ("kernels", "core", "norms", "clip", "grad_buffers", "comm_hooks", "step")
MODULES = [f"gradkit.{name}" for name in (*PARTS, "step.huggingface", "step.lightning", "tools")]

_STAGES = "ClipAdaptive|ClipNorm|LossScale|ReportNorms|SkipNonFinite|TokenMean"
# Members that look public, but that only gradkit itself or a framework calls.
INTERNAL = re.compile(
    r"Mesh\.(__init__|team|known)"
    r"|Transport\.(channel|channels|prepare_gather|reclaim|send|sums_in_place)"
    r"|Residuals\.(at|tensors)"
    r"|(Gradients|ShardView)\.__init__"
    rf"|({_STAGES})\.(prepare|after_step|discard|nothing_to_discard|state_dict|load_state_dict)"
    r"|(ComposedTrainer|ComposedStrategy)\.(?!__init__)\w+"
    r"|ReferenceBackend\.\w+"  # listed once, under Backend
)

INTRODUCTION = """\
<!-- Written by tools/scripts/api_reference.py. Edit the docstrings, and run it. -->

# API reference

**Only what this page lists is [promised](internals/contributing.md#promises-to-users)**, under the module
named here, together with the flags of [the command](command.md) and the [stage protocol](stages.md).
Any other module, name or member may change in any release, even if it has no underscore. A class that extends
one of torch's or a framework's also has that class's interface. The types are in the source's annotations."""

GRADKIT = griffe.load(
    "gradkit",
    search_paths=[ROOT / "kernels/src", *ROOT.glob("packages/*/src"), ROOT / "tools/src"],
    allow_inspection=False,
)
LOADED = GRADKIT.modules_collection
EXPORTED = {name for module in MODULES for name in LOADED[module].exports}


class Entry(NamedTuple):
    name: str  # within its module, as in "Mesh.size"
    arguments: str | None  # None for what is not called
    doc: str
    bases: list[str] | None = None  # None for what is no class


def entries(module: str) -> Iterator[Entry]:
    for name in LOADED[module].exports:
        # A submodule of the same name would hide it, so it is looked up where it was imported from.
        found = LOADED[LOADED[module].imports.get(name, f"{module}.{name}")]
        yield from class_entries(found) if found.is_class else [Entry(name, arguments(found), doc(found))]


def class_entries(cls: griffe.Class) -> Iterator[Entry]:
    members, bases = flattened(cls)
    members = {name: each for name, each in members.items() if not INTERNAL.fullmatch(f"{cls.name}.{name}")}
    yield Entry(cls.name, arguments(members.get("__init__")), doc(cls), bases)
    for section in sections(cls):
        if section.kind == "attributes":
            yield from (Entry(f"{cls.name}.{each.name}", None, one_line(each)) for each in section.value)
    for name, member in members.items():
        if not name.startswith("_") and (member.is_function or "property" in member.labels):
            yield Entry(f"{cls.name}.{name}", arguments(member), doc(member))


def flattened(cls: griffe.Class) -> tuple[dict[str, griffe.Object], list[str]]:
    """A class's members and bases, with each unexported base of gradkit's replaced by its own."""
    members, bases = dict(cls.members), []
    for base in cls.bases:
        if base.canonical_path.startswith("gradkit.") and base.canonical_name not in EXPORTED:
            inherited, further = flattened(LOADED[base.canonical_path])
            members |= {name: member for name, member in inherited.items() if name not in members}
            bases += further
        elif base.canonical_name != "ABC":
            bases.append(str(base))
    return members, bases


def arguments(function: griffe.Object | None) -> str | None:
    """With no annotations, which name private types."""
    if function is None or not function.is_function:
        return None
    kept = [each for each in function.parameters if each.name not in ("self", "cls")]
    bare = (griffe.Parameter(each.name, kind=each.kind, default=each.default) for each in kept)
    return griffe.Function("", parameters=griffe.Parameters(*bare)).signature()


def sections(obj: griffe.Object) -> list[griffe.DocstringSection]:
    return (
        obj.docstring.parse("google", warnings=False, returns_multiple_items=False) if obj.docstring else []
    )


def one_line(item: griffe.DocstringElement) -> str:
    return " ".join(item.description.split())


def doc(obj: griffe.Object) -> str:
    blocks = []
    for section in sections(obj):
        if section.kind == "parameters":
            blocks.append("\n".join(f"- `{each.name}`: {one_line(each)}" for each in section.value))
        elif section.kind == "returns":
            blocks += [f"Returns: {one_line(each)}" for each in section.value]
        elif section.kind == "raises":
            blocks += [f"Raises `{each.annotation}`: {one_line(each)}" for each in section.value]
        elif section.kind != "attributes":
            # An example runs as a doctest, with its module's names, so it is not marked as Python here.
            blocks.append(re.sub(r"(?m)^>>>.*(\n.+)*", "```text\n\\g<0>\n```", section.value))
    return "\n\n".join(blocks)


def markdown(entry: Entry) -> Iterator[str]:
    signature = entry.name + (entry.arguments or "")
    if "." in entry.name:
        yield f"#### `{signature}`"
    else:
        yield f"### `{entry.name}`"
        if entry.arguments:
            yield f"```text\n{textwrap.fill(signature, 100, subsequent_indent='    ')}\n```"
    if entry.bases:
        yield f"Extends {', '.join(f'`{base}`' for base in entry.bases)}."
    yield entry.doc


def page() -> str:
    blocks = [INTRODUCTION, "\n".join(f"- [`{module}`](#{module.replace('.', '')})" for module in MODULES)]
    for module in MODULES:
        blocks += [f"## `{module}`", doc(LOADED[module])]
        blocks += [block for entry in entries(module) for block in markdown(entry)]
    return "\n\n".join(blocks) + "\n"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true", help="fail if the page is out of date")
    if not parser.parse_args().check:
        PAGE.write_text(page(), encoding="utf-8")
    elif PAGE.read_text(encoding="utf-8") != page():
        sys.exit("docs/api.md is out of date. Run `python tools/scripts/api_reference.py`.")
