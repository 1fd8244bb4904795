"""Runs every Python example in docs/, the READMEs and the docstrings, and checks their links.

The line before a block may be `<!-- ranks: N -->`, to run it on N ranks, or `<!-- no-run: reason -->`.
`<!-- slow -->` and `<!-- ranks: N, slow -->` leave it to `make test-slow`.
"""

import doctest
import importlib
import os
import re
import sys
import types
from pathlib import Path
from urllib.parse import unquote

import pytest

ROOT = Path(__file__).parent.parent
PAGES = sorted(
    [
        *ROOT.glob("docs/**/*.md"),
        ROOT / "README.md",
        ROOT / "CHANGELOG.md",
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
            if note.startswith("no-run:"):
                continue
            ranks = re.match(r"ranks: (\d+)", note)
            yield pytest.param(
                "\n" * line + match["code"],  # so that a traceback points at the page's own line
                str(page),
                int(ranks[1]) if ranks else 0,
                id=f"{page.relative_to(ROOT)}:{line}",
                marks=[pytest.mark.slow] if note.endswith("slow") else [],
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


def outside_blocks(page):
    return re.sub(r"^ *```.*?^ *```", "", page.read_text(encoding="utf-8"), flags=re.DOTALL | re.MULTILINE)


def anchors(page):
    """As GitHub makes them from headings: lower case, no punctuation, and a number on each repeat."""
    found = set()
    for heading in re.findall(r"^#{1,6} +(.+?) *$", outside_blocks(page), re.MULTILINE):
        words = re.sub(r"\[([^\]]*)\]\([^)]*\)", r"\1", heading)
        anchor = slug = re.sub(r"[^\w\- ]", "", words.lower()).replace(" ", "-")
        repeats = 0
        while anchor in found:
            repeats += 1
            anchor = f"{slug}-{repeats}"
        found.add(anchor)
    return found


def broken_links(page):
    broken = []
    for link in re.findall(r"\]\((?!https?:)([^)]+)", re.sub(r"`[^`\n]*`", "", outside_blocks(page))):
        name, _, anchor = unquote(link).partition("#")
        target = page.parent / name if name else page
        if anchor and target.is_dir():  # GitHub shows a folder's README
            target /= "README.md"
        if not target.exists() or (anchor and target.suffix == ".md" and anchor not in anchors(target)):
            broken.append(link)
    return broken


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_somewhere(page):
    assert broken_links(page) == []


def test_a_broken_link_would_be_noticed(tmp_path):
    (tmp_path / "README.md").write_text(
        "## `train()` and [`eval()`](x.md)\n## Unit-wise (AGC)\n"
        "## no_sync\n## no_sync\n```sh\n# comment\n```\n"
    )
    good = [
        "#here",
        "README.md#train-and-eval",
        "README.md#unit-wise-agc",
        "README.md#no_sync-1",
        ".#no_sync",
    ]
    bad = ["#no_sync", "README.md#no_sync-2", "README.md#comment", "README.md#here", ".#here", "gone.md"]
    page = tmp_path / "page.md"
    page.write_text("# Here\n" + " ".join(f"[`a`]({link})" for link in good + bad))
    assert broken_links(page) == bad
