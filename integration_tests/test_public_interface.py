"""The public interface is a promise, and released_interface/ is its record.

The record has a stub for each public module, and the command's flags. At a release, run this file as a script
to renew it.
"""

import enum
import importlib
import inspect
import re
import runpy
from operator import attrgetter
from pathlib import Path
from types import SimpleNamespace

import pytest
import typer

from gradkit.tools.cli import app

griffe = pytest.importorskip("griffe")

ROOT = Path(__file__).parent.parent
RECORD = Path(__file__).with_name("released_interface")
HEADER = "# Written by test_public_interface.py.\n# ruff: noqa\n# fmt: off"
reference = SimpleNamespace(**runpy.run_path(str(ROOT / "tools/scripts/api_reference.py")))


def stub(module):
    """What the reference lists, as if the module itself defined it all."""
    lines = [HEADER]
    for entry in reference.entries(module):
        owner, _, name = entry.name.rpartition(".")
        indent = "    " if owner else ""
        if entry.bases is not None:
            lines.append(f"class {name}({', '.join(entry.bases)}):")
            lines.append(f"    def __init__{entry.arguments}: ..." if entry.arguments else "    ...")
        elif entry.arguments:
            lines.append(f"{indent}def {name}{entry.arguments}: ...")
        else:
            lines.append(f"{indent}{name}: object")
    return "\n".join(lines) + "\n"


def loaded(module, text):
    found = griffe.visit(module, RECORD / f"{module}.pyi", text)
    # griffe lets an argument go if `**options` would swallow it, and ours only pass theirs on.
    for member in found.members.values():
        for function in filter(attrgetter("is_function"), [member, *member.members.values()]):
            for parameter in function.parameters:
                if parameter.kind is griffe.ParameterKind.var_keyword:
                    parameter.kind = griffe.ParameterKind.keyword_only
    return found


def released(module):
    return (RECORD / f"{module}.pyi").read_text(encoding="utf-8")


def breaking_changes(module, text):
    return list(griffe.find_breaking_changes(loaded(module, released(module)), loaded(module, text)))


def commands(command, path):
    yield path
    for name, child in sorted(getattr(command, "commands", {}).items()):
        yield from commands(child, f"{path} {name}")
    for option in command.params:
        # From the function, since Typer's own form of a default depends on its version.
        default = inspect.signature(command.callback).parameters[option.name].default
        for flag in (f"{path} {name}" for name in [*option.opts, *option.secondary_opts]):
            if isinstance(default, enum.Enum):
                yield f"{flag}={default.value!r}"
                yield from (f"{flag} takes {choice.value}" for choice in type(default))
            else:
                yield f"{flag}={default!r}"


def flags():
    return list(commands(typer.main.get_command(app), "gradkit"))


@pytest.mark.parametrize("module", reference.MODULES)
def test_no_released_name_is_removed_or_changed(module):
    assert [change.explain() for change in breaking_changes(module, stub(module))] == []


@pytest.mark.parametrize(
    ("old", "new", "kinds"),
    [
        ("def save_checkpoint(", "def write_checkpoint(", ["OBJECT_REMOVED"]),
        ("def shard_state_dict(", "def _shard_state_dict(", ["OBJECT_REMOVED"]),
        ("    rule_state:", "    state_of_rule:", ["OBJECT_REMOVED"]),
        ("def consolidate_state_dict(to=None", "def consolidate_state_dict(", ["PARAMETER_REMOVED"]),
        ("optimizer, *, zero_stage=0, ", "optimizer, *, ", ["PARAMETER_REMOVED"]),  # beside **buffer_options
        (", **buffer_options", "", ["PARAMETER_REMOVED"]),
        ("load_checkpoint(path, model,", "load_checkpoint(model, path,", ["PARAMETER_MOVED"] * 2),
        ("__init__(clipping=0.01,", "__init__(clipping=0.02,", ["PARAMETER_CHANGED_DEFAULT"]),
        ("def muon_groups(model,", "def muon_groups(model, rate,", ["PARAMETER_ADDED_REQUIRED"]),
        ("SkipsError(GradkitError, RuntimeError)", "SkipsError(GradkitError)", ["CLASS_REMOVED_BASE"]),
        ("def muon_groups(model,", "def muon_groups(model, rate=None,", []),
    ],
)
def test_a_planted_change_is_caught_unless_it_only_adds(old, new, kinds):
    text = released("gradkit.step")
    assert old in text
    assert [change.kind.name for change in breaking_changes("gradkit.step", text.replace(old, new))] == kinds


def test_no_released_flag_default_or_choice_is_removed_or_changed():
    recorded = (RECORD / "flags.txt").read_text(encoding="utf-8").splitlines()
    assert sorted(set(recorded) - set(flags())) == []


def test_everything_public_has_a_docstring():
    entries = [entry for module in reference.MODULES for entry in reference.entries(module)]
    assert [entry.name for entry in entries if not entry.doc] == []


def test_every_flag_is_in_the_manual():
    in_use = "\n".join(flags())
    in_manual = "\n".join(page.read_text(encoding="utf-8") for page in ROOT.glob("docs/*.md"))
    assert set(re.findall(r"--[\w-]+", in_use)) - set(re.findall(r"--[\w-]+", in_manual)) == set()


@pytest.mark.parametrize("name", [f"gradkit.{part}" for part in reference.PARTS])
def test_the_parsed_signatures_are_those_that_python_sees(name):
    module, parsed = importlib.import_module(name), loaded(name, stub(name))
    assert module.__all__ == list(parsed.members)
    for entry in reference.entries(name):
        if entry.arguments:
            seen = inspect.signature(attrgetter(entry.name)(module)).parameters
            listed = [parameter.name for parameter in parsed[entry.name].parameters]
            assert listed == [each for each in seen if each != "self"], entry.name


if __name__ == "__main__":
    for module in reference.MODULES:
        (RECORD / f"{module}.pyi").write_text(stub(module), encoding="utf-8")
    (RECORD / "flags.txt").write_text("\n".join(flags()) + "\n", encoding="utf-8")
