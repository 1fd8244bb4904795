"""Reading the text to train on."""

import codecs
import json
from collections.abc import Iterator
from io import BufferedReader
from pathlib import Path

from gradkit.tools.errors import CommandError
from gradkit.tools.limits import check_memory

_BLOCK_BYTES = 1 << 20
_COPIES = 4  # of the text, at least, as it is decoded and handed to the ranks


def read_text(path: Path | None, encoding: str | None = None) -> str:
    """A file's text with plain newlines, or for None the language reference that ships with Python."""
    if path is None:
        from pydoc_data.topics import topics

        return "\n".join(topics[name] for name in sorted(topics))
    try:
        with path.open("rb") as file:
            text = "".join(_decoded_blocks(path, file, encoding)).removeprefix("\ufeff")
    except OSError as error:
        raise CommandError(f"Cannot read {path}: {error.strerror}. Pass a text file to --text.") from None
    if not text.strip():
        raise CommandError(f"{path} is empty. Pass a file with text in it, or leave --text out.")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _decoded_blocks(path: Path, file: BufferedReader, encoding: str | None) -> Iterator[str]:
    """Checked one by one, so that a device or a pipe with no end is refused early."""
    encoding, lines = encoding or json.detect_encoding(file.peek()), 1  # UTF-8, UTF-16 or UTF-32
    try:
        "x".encode(encoding)  # also refuses codecs that are not for text, such as hex
        for text in codecs.iterdecode(_blocks(path, file), encoding):
            if "\0" in text:
                raise CommandError(f"{path} has NUL bytes. If it is text, name its --encoding.")
            yield text
            lines += text.count("\n")
    except LookupError:
        raise CommandError(f"Unknown encoding {encoding!r}. Try utf-8, utf-16 or cp1252.") from None
    except UnicodeDecodeError as error:
        line = lines + error.object.count(b"\n", 0, error.start)
        raise CommandError(
            f"{path} is not {encoding} text: line {line} has the byte 0x{error.object[error.start]:02x}. "
            "Name its --encoding, such as cp1252."
        ) from None
    except UnicodeError as error:
        raise CommandError(f"{path} is not {encoding} text: {error}. Name another --encoding.") from None


def _blocks(path: Path, file: BufferedReader) -> Iterator[bytes]:
    size = 0
    while block := file.read(_BLOCK_BYTES):
        size += len(block)
        check_memory(_COPIES * max(size, path.stat().st_size), str(path), "Pass a shorter --text.")
        yield block
