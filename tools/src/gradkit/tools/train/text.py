"""Reading the text to train on."""

import codecs
from pathlib import Path

from gradkit.tools.errors import CommandError

# UTF-32's little-endian mark begins with UTF-16's, so it comes first.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8"),
)


def read_text(path: Path | None, encoding: str | None = None) -> str:
    """A file's text with plain newlines, or for None the language reference that ships with Python."""
    if path is None:
        from pydoc_data.topics import topics

        return "\n".join(topics[name] for name in sorted(topics))
    try:
        data = path.read_bytes()
    except OSError as error:
        raise CommandError(f"Cannot read {path}: {error.strerror}. Pass a text file to --text.") from None
    text = _decode(
        path, data, encoding or next((name for mark, name in _MARKS if data.startswith(mark)), "utf-8")
    )
    if "\0" in text:
        raise CommandError(f"{path} has NUL bytes. If it is text, name its --encoding, such as utf-16-le.")
    if not text.strip():
        raise CommandError(f"{path} is empty. Pass a file with text in it, or leave --text out.")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _decode(path: Path, data: bytes, encoding: str) -> str:
    try:
        return data.decode(encoding).removeprefix("\ufeff")
    except LookupError:
        raise CommandError(f"Unknown encoding {encoding!r}. Try utf-8, utf-16 or cp1252.") from None
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise CommandError(
            f"{path} is not {encoding} text: line {line} has the byte 0x{data[error.start]:02x}. "
            "Name its --encoding, such as cp1252."
        ) from None
