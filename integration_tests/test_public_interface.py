"""The public interface is a promise, and public_interface.txt is its record.

After adding to it, run this file as a script to record the addition. Nothing released may leave the record.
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

ROOT = Path(__file__).parent.parent
RECORD = Path(__file__).with_name("public_interface.txt")
reference = SimpleNamespace(**runpy.run_path(str(ROOT / "tools/scripts/api_reference.py")))


def names():
    for module in reference.MODULES:
        for entry in reference.entries(module):
            yield f"{module}.{entry.signature}"
            yield from (f"{module}.{entry.name} extends {base}" for base in entry.bases)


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


def interface():
    return [*names(), *flags()]


def recorded():
    return RECORD.read_text(encoding="utf-8").splitlines()


def test_nothing_is_removed_or_changed():
    lost = sorted(set(recorded()) - set(interface()))
    assert lost == [], "Users rely on these. A signature may only gain an optional argument, at its end."


def test_additions_are_recorded():
    new = sorted(set(interface()) - set(recorded()))
    assert new == [], "If these are meant to last, run `python integration_tests/test_public_interface.py`."


def test_the_reference_is_current():
    is_current = reference.PAGE.read_text(encoding="utf-8") == reference.page()
    assert is_current, "Run `python tools/scripts/api_reference.py`."


def test_everything_public_is_documented():
    entries = [entry for module in reference.MODULES for entry in reference.entries(module)]
    assert [entry.name for entry in entries if not entry.doc] == []
    pages = ROOT / "docs/command.md", ROOT / "docs/benchmarks.md"
    in_use, in_manual = "\n".join(flags()), "\n".join(page.read_text(encoding="utf-8") for page in pages)
    assert set(re.findall(r"--[\w-]+", in_use)) - set(re.findall(r"--[\w-]+", in_manual)) == set()


@pytest.mark.parametrize("name", [f"gradkit.{part}" for part in reference.PARTS])
def test_the_parsed_signatures_are_those_that_python_sees(name):
    module = importlib.import_module(name)
    assert module.__all__ == reference.exports(name)
    for entry in reference.entries(name):
        if entry.arguments is not None:
            parsed = [argument.partition("=")[0].strip("*/") for argument in entry.arguments]
            seen = inspect.signature(attrgetter(entry.name)(module)).parameters
            assert list(filter(None, parsed)) == [each for each in seen if each != "self"], entry.name


if __name__ == "__main__":
    RECORD.write_text("\n".join(interface()) + "\n", encoding="utf-8")
