"""Runs every Python example in the manual, the READMEs and the docstrings.

The line before a block may be `<!-- ranks: N -->`, to run it on N ranks, or `<!-- no-run: reason -->`.
"""

import doctest
import importlib
import os
import re
import sys
import types
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
PAGES = sorted(
    [
        *ROOT.glob("docs/*.md"),
        *ROOT.glob("README.md"),
        *ROOT.glob("[!.]*/README.md"),
        *ROOT.glob("packages/*/README.md"),
    ]
)
SOURCES = sorted([*ROOT.glob("[!.]*/src/gradkit/**/*.py"), *ROOT.glob("packages/*/src/gradkit/**/*.py")])
BLOCK = re.compile(
    r"(?:^<!-- (?P<note>[^\n]*) -->\n+)?^```python\n(?P<code>.*?)^```", re.MULTILINE | re.DOTALL
)


def examples():
    for page in PAGES:
        text = page.read_text(encoding="utf-8")
        for match in BLOCK.finditer(text):
            note, line = match["note"] or "", text.count("\n", 0, match.start("code"))
            if not note.startswith("no-run:"):
                size = int(note.removeprefix("ranks:")) if note.startswith("ranks:") else 0
                # The blank lines make a traceback point at the page's own line.
                yield pytest.param(
                    "\n" * line + match["code"], str(page), size, id=f"{page.relative_to(ROOT)}:{line}"
                )


def run_example(code, page, folder):
    module, before = types.ModuleType("example"), os.getcwd()
    sys.modules["example"] = module
    os.chdir(folder)
    try:
        exec(compile(code, page, "exec"), vars(module))
    finally:
        os.chdir(before)
        del sys.modules["example"]


@pytest.mark.parametrize(("code", "page", "size"), list(examples()))
def test_example_runs(code, page, size, ranks, tmp_path):
    for library in {"transformers", "lightning", "accelerate"} & set(
        re.findall(r"(?:from|import) (\w+)", code)
    ):
        pytest.importorskip(library)
    if size:
        ranks(size, run_example, code, page, tmp_path)
    else:
        run_example(code, page, tmp_path)


@pytest.mark.parametrize(
    "source", [path for path in SOURCES if ">>>" in path.read_text(encoding="utf-8")], ids=lambda p: p.stem
)
def test_docstring_examples(source):
    parts = source.with_suffix("").parts
    module = importlib.import_module(".".join(parts[len(parts) - parts[::-1].index("src") :]))
    failed, attempted = doctest.testmod(module)
    assert attempted
    assert not failed


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text(encoding="utf-8"), flags=re.DOTALL)
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", prose)
    assert [target for target in targets if not (page.parent / target).exists()] == []
