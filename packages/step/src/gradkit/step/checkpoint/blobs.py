"""The bytes of a generation's files. All are checked, and a large tensor is never in memory whole."""

import io
import struct
import sys
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

import torch
from torch import Tensor

from gradkit.step.checkpoint.errors import damaged
from gradkit.step.checkpoint.index import Location

WINDOW_BYTES = 1 << 20

_ZIP_HEADER = struct.Struct("<26xHH")  # it ends with the lengths of the name and of the padding that follow


class Blob:
    """The output of one `torch.save`."""

    def __init__(self, file: Path, location: Location) -> None:
        self._file, (_, self._offset, self.length, self._crc32) = file, location

    def content(self) -> bytes:
        return b"".join(self._windows([self.length]))

    def check(self) -> None:
        for _ in self._windows(_in_windows(self.length)):
            pass

    def start_of_elements(self, nbytes: int) -> int | None:
        """Where those of its one tensor lie. None unless they can be read as they are."""
        with self._file.open("rb") as stream:
            part = _Part(stream, self._offset, self.length)
            with zipfile.ZipFile(part) as archive:
                records = {info.filename.partition("/")[2]: info for info in archive.infolist()}
                data, order = records.get("data/0"), records.get("byteorder")
                if not (
                    data
                    and order
                    and data.file_size == nbytes
                    and archive.read(order) == sys.byteorder.encode()
                ):
                    return None
            part.seek(data.header_offset)
            return (
                data.header_offset
                + _ZIP_HEADER.size
                + int(sum(_ZIP_HEADER.unpack(part.read(_ZIP_HEADER.size))))
            )

    def elements(self, start: int, nbytes: int, dtype: torch.dtype) -> Iterator[Tensor]:
        """Vectors that follow each other."""
        sizes = [start, *_in_windows(nbytes), self.length - start - nbytes]
        for number, window in enumerate(self._windows(sizes)):
            if 0 < number < len(sizes) - 1:
                yield torch.frombuffer(window, dtype=torch.uint8).view(dtype)

    def _windows(self, sizes: list[int]) -> Iterator[bytearray]:
        checksum = length = 0
        with self._file.open("rb") as stream:
            stream.seek(self._offset)
            for size in sizes:
                length += stream.readinto(window := bytearray(size))
                checksum = zlib.crc32(window, checksum)
                yield window
        if (length, checksum) != (self.length, self._crc32):
            raise damaged(
                f"{self._file.name} is corrupted, for the checksum of {self.length} bytes at {self._offset} "
                "is wrong"
            )


class _Part(io.RawIOBase):
    """A stretch of a file, as a file."""

    def __init__(self, stream: BinaryIO, offset: int, length: int) -> None:
        self._stream, self._offset, self._length, self._position = stream, offset, length, 0

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._length)[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        self._stream.seek(self._offset + self._position)
        content = self._stream.read(max(0, min(len(buffer), self._length - self._position)))
        buffer[: len(content)] = content
        self._position += len(content)
        return len(content)


def _in_windows(nbytes: int) -> list[int]:
    return [min(WINDOW_BYTES, nbytes - done) for done in range(0, nbytes, WINDOW_BYTES)]
