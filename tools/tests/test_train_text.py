"""`--text`: every way to save a text gives the same one, or a line that says why not."""

import contextlib
import os
import threading

import pytest

from gradkit.tools.errors import CommandError
from gradkit.tools.train.text import read_text

TEXT = "Déjà vu, all over again.\n" * 20
MARK = "\ufeff"


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    ("saved_as", "named"),
    [("utf-8-sig", None), ("utf-16", None), ("utf-32", None), ("utf-16-le", None), ("cp1252", "cp1252")],
)
def test_the_text_is_the_same_however_it_was_saved(tmp_path, newline, saved_as, named):
    (tmp_path / "text").write_bytes(TEXT.replace("\n", newline).encode(saved_as))
    assert read_text(tmp_path / "text", named) == TEXT


@pytest.mark.parametrize("saved_as", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
@pytest.mark.parametrize("is_named", [False, True])
def test_a_mark_is_no_part_of_the_text(tmp_path, saved_as, is_named):
    text = "\N{GRINNING FACE}a" * 30_000  # so long that the first read ends inside a character
    (tmp_path / "text").write_bytes((MARK + text).encode(saved_as))
    assert read_text(tmp_path / "text", saved_as if is_named else None) == text


@pytest.mark.parametrize(
    ("content", "named", "cause"),
    [
        (TEXT.encode() * 500 + b"caf\xe9\n", None, "not utf-8 text: line 10001 has the byte 0xe9"),
        (TEXT.encode() * 500 + b"\0", None, "NUL bytes"),
        ("café".encode()[:-1], None, "line 1 has the byte 0xc3"),
        (TEXT.encode("shift_jis", "ignore") + "日本語".encode("shift_jis"), None, "not utf-8 text"),
        (TEXT.encode("utf-16-be"), "utf-16", "not utf-16 text"),
        (MARK.encode(), None, "is empty"),
    ],
    ids=["late byte", "late NUL", "cut short", "Shift JIS", "no byte order", "only a mark"],
)
def test_what_cannot_be_known_is_refused_and_never_guessed(tmp_path, content, named, cause):
    (tmp_path / "text").write_bytes(content)
    with pytest.raises(CommandError, match=cause):
        read_text(tmp_path / "text", named)


def write_to_pipe(pipe, content, times):
    with contextlib.suppress(BrokenPipeError), pipe.open("wb") as file:
        for _ in range(times):
            file.write(content)


def test_a_text_is_read_unless_it_would_fill_the_memory(tmp_path, monkeypatch):
    text = "a" + "é\r\n" * 600_000  # reads end inside both of these

    def read_through_a_pipe(name, times=1):
        os.mkfifo(pipe := tmp_path / name)
        threading.Thread(target=write_to_pipe, args=[pipe, text.encode(), times], daemon=True).start()
        return read_text(pipe)

    assert read_through_a_pipe("first") == text.replace("\r", "")
    monkeypatch.setattr(os, "sysconf", {"SC_PHYS_PAGES": 9, "SC_PAGE_SIZE": 1 << 20}.get)
    (tmp_path / "file").write_bytes(text.encode())
    with pytest.raises(CommandError, match="shorter --text"):
        read_text(tmp_path / "file")
    with pytest.raises(CommandError, match="shorter --text"):
        read_through_a_pipe("second")
    with pytest.raises(CommandError, match="shorter --text"):
        read_through_a_pipe("endless", times=10**9)
