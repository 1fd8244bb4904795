"""Writes docs/api.md from the signatures and docstrings of the public names.

It parses the source and imports nothing, so no version of Python, torch or a framework changes the page.
"""

import ast
import functools
import re
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parents[2]
PAGE = ROOT / "docs/api.md"
PARTS = ("kernels", "core", "norms", "clip", "grad_buffers", "comm_hooks", "step")
MODULES = [f"gradkit.{name}" for name in (*PARTS, "step.huggingface", "step.lightning")]

_STAGES = "ClipAdaptive|ClipNorm|LossScale|ReportNorms|SkipNonFinite|TokenMean"
# Members that look public, but that only gradkit itself or a framework calls.
INTERNAL = re.compile(
    r"Mesh\.(__init__|team|known)"
    r"|Transport\.(channel|channels|prepare_gather|reclaim|send)"
    r"|Residuals\.(at|tensors)"
    r"|(Gradients|ShardView)\.__init__"
    rf"|({_STAGES})\.(prepare|after_step|discard|nothing_to_discard|state_dict|load_state_dict)"
    r"|(ComposedTrainer|ComposedStrategy)\.(?!__init__)\w+"
    r"|ReferenceBackend\.\w+"  # listed once, under Backend
)

INTRODUCTION = """\
<!-- Written by tools/scripts/api_reference.py. Edit the docstrings, and run it. -->

# API reference

**Only what this page lists is [promised](contributing.md#promises-to-users)**, under the module named here,
together with the flags of [the command](command.md) and the [stage protocol](stages.md).
Any other module, name or member may change in any release, even if it has no underscore. A class that extends
one of torch's or a framework's also has that class's interface. The types are in the source's annotations.
"""


class Entry(NamedTuple):
    name: str  # within its module, as in "Mesh.size"
    arguments: list[str] | None  # None for what is not called
    doc: str
    bases: tuple[str, ...] = ()

    @property
    def signature(self) -> str:
        return self.name if self.arguments is None else f"{self.name}({', '.join(self.arguments)})"


@functools.cache
def parse(module: str) -> ast.Module:
    path = module.replace(".", "/")
    patterns = [
        f"{part}/src/{path}{end}" for part in ("kernels", "packages/*") for end in (".py", "/__init__.py")
    ]
    (file,) = (file for pattern in patterns for file in ROOT.glob(pattern))
    return ast.parse(file.read_text(encoding="utf-8"))


def exports(module: str) -> list[str]:
    assignments = (node for node in parse(module).body if isinstance(node, ast.Assign))
    return next(ast.literal_eval(n.value) for n in assignments if ast.unparse(n.targets[0]) == "__all__")


def definition(module: str, name: str) -> tuple[str, ast.ClassDef | ast.FunctionDef] | None:
    """Follows imports to the module that defines a name. None if gradkit does not define it."""
    for node in parse(module).body:
        if isinstance(node, ast.ClassDef | ast.FunctionDef) and node.name == name:
            return module, node
        is_ours = isinstance(node, ast.ImportFrom) and node.module.startswith("gradkit.")
        if is_ours and name in [alias.name for alias in node.names]:
            return definition(node.module, name)
    return None


def arguments_of(function: ast.FunctionDef) -> list[str]:
    def shown(argument: ast.arg, default: ast.expr | None) -> str:
        return argument.arg if default is None else f"{argument.arg}={ast.unparse(default)}"

    args = function.args
    positional = args.posonlyargs + args.args
    listed = list(map(shown, positional, [None] * (len(positional) - len(args.defaults)) + args.defaults))
    if args.posonlyargs:
        listed.insert(len(args.posonlyargs), "/")
    if args.vararg or args.kwonlyargs:
        listed.append(f"*{args.vararg.arg if args.vararg else ''}")
    listed += map(shown, args.kwonlyargs, args.kw_defaults)
    listed += [f"**{args.kwarg.arg}"] if args.kwarg else []
    return [argument for argument in listed if argument not in ("self", "cls")]


def flattened(module: str, node: ast.ClassDef) -> tuple[list[ast.stmt], list[str]]:
    """A class's body and bases, with each unexported base of gradkit's replaced by its own."""
    body, bases = list(node.body), []
    for base in map(ast.unparse, node.bases):
        found = definition(module, base)
        if found and not any(base in exports(each) for each in MODULES):
            inherited, further = flattened(*found)
            body, bases = body + inherited, bases + further
        elif base != "ABC":
            bases.append(base)
    return body, bases


def class_entries(module: str, node: ast.ClassDef) -> Iterator[Entry]:
    body, bases = flattened(module, node)
    methods: dict[str, ast.FunctionDef] = {}
    for member in body:
        if isinstance(member, ast.FunctionDef) and not INTERNAL.fullmatch(f"{node.name}.{member.name}"):
            methods.setdefault(member.name, member)
    arguments = arguments_of(methods["__init__"]) if "__init__" in methods else None
    if any(ast.unparse(decorator).startswith("dataclass") for decorator in node.decorator_list):
        fields = (field for field in body if isinstance(field, ast.AnnAssign))
        arguments = [f.target.id + (f"={ast.unparse(f.value)}" if f.value else "") for f in fields]

    paragraphs = (ast.get_docstring(node) or "").split("\n\n")
    attributes = [text for text in paragraphs if text.startswith("Attributes:\n")]
    doc = "\n\n".join(text for text in paragraphs if text not in attributes)
    yield Entry(node.name, arguments, doc, tuple(bases))
    for name, text in (item for section in attributes for item in section_items(section)):
        yield Entry(f"{node.name}.{name}", None, text)
    for name, method in methods.items():
        if not name.startswith("_"):
            is_property = "property" in map(ast.unparse, method.decorator_list)
            arguments = None if is_property else arguments_of(method)
            yield Entry(f"{node.name}.{name}", arguments, ast.get_docstring(method) or "")


def entries(module: str) -> Iterator[Entry]:
    for name in exports(module):
        home, node = definition(module, name)
        if isinstance(node, ast.ClassDef):
            yield from class_entries(home, node)
        else:
            yield Entry(name, arguments_of(node), ast.get_docstring(node) or "")


def section_items(section: str) -> Iterator[tuple[str, str]]:
    """The names and texts under "Args:" or "Attributes:"."""
    for item in re.split(r"\n(?=\S)", textwrap.dedent(section.partition("\n")[2])):
        name, _, text = item.partition(": ")
        yield name, " ".join(text.split())


def markdown(paragraph: str) -> str:
    if paragraph.startswith(">>>"):  # it runs as a doctest, with its module's names, so not from this page
        return f"```text\n{paragraph}\n```"
    if paragraph.startswith("Args:\n"):
        return "\n".join(f"- `{name}`: {text}" for name, text in section_items(paragraph))
    return paragraph


def section(entry: Entry) -> Iterator[str]:
    if "." in entry.name:
        yield f"#### `{entry.signature}`"
    else:
        yield f"### `{entry.name}`"
        if entry.arguments is not None:
            yield f"```text\n{textwrap.fill(entry.signature, 100, subsequent_indent='    ')}\n```"
    if entry.bases:
        yield f"Extends {', '.join(f'`{base}`' for base in entry.bases)}."
    yield from map(markdown, entry.doc.split("\n\n"))


def page() -> str:
    links = (f"- [`{module}`](#{module.replace('.', '')})" for module in MODULES)
    blocks = [INTRODUCTION.rstrip(), "\n".join(links)]
    for module in MODULES:
        blocks += [f"## `{module}`", ast.get_docstring(parse(module))]
        blocks += [block for entry in entries(module) for block in section(entry)]
    return "\n\n".join(blocks) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
