"""Reading the text to train on."""

import io
import json
from pathlib import Path

from gradkit.tools.errors import CommandError
from gradkit.tools.limits import check_memory, memory_bytes

_COPIES = 4  # of the text, at least, as it is decoded and handed to the ranks
_FIRST_CHARACTERS = 1000
_FIRST_BYTES = 1 << 16  # which hold far more characters than that, in any encoding


def read_text(path: Path | None, encoding: str | None = None) -> str:
    """A file's text with plain newlines, or for None the language reference that ships with Python."""
    if path is None:
        from pydoc_data.topics import topics

        return "\n".join(topics[name] for name in sorted(topics))
    try:
        with path.open("rb") as file:
            _check_fits(path, path.stat().st_size)
            content = file.read(_FIRST_BYTES)
            _decode(path, content, encoding, _FIRST_CHARACTERS)  # so that a device is refused at once
            content += file.read(None if path.is_file() else memory_bytes() // _COPIES)  # a pipe may not end
    except OSError as error:
        raise CommandError(f"Cannot read {path}: {error.strerror}. Pass a text file to --text.") from None
    _check_fits(path, len(content))
    text = _decode(path, content, encoding).removeprefix("\ufeff")
    if not text.strip():
        raise CommandError(f"{path} is empty. Pass a file with text in it, or leave --text out.")
    return text


def _decode(path: Path, content: bytes, encoding: str | None, characters: int | None = None) -> str:
    encoding = encoding or json.detect_encoding(content)  # UTF-8, UTF-16 or UTF-32, by the first four bytes
    try:
        text = io.TextIOWrapper(io.BytesIO(content), encoding).read(characters)
    except LookupError:
        raise CommandError(f"Unknown encoding {encoding!r}. Try utf-8, utf-16 or cp1252.") from None
    except UnicodeDecodeError as error:
        line = 1 + error.object.count(b"\n", 0, error.start)
        raise CommandError(
            f"{path} is not {encoding} text: line {line} has the byte 0x{error.object[error.start]:02x}. "
            "Name its --encoding, such as cp1252."
        ) from None
    except UnicodeError as error:
        raise CommandError(f"{path} is not {encoding} text: {error}. Name another --encoding.") from None
    if "\0" in text:
        raise CommandError(f"{path} has NUL bytes. If it is text, name its --encoding.")
    return text


def _check_fits(path: Path, nbytes: int) -> None:
    check_memory(_COPIES * nbytes, str(path), "Pass a shorter --text.")
