"""The table through which one launch reaches many tensors.

For n entries it is one int64 vector: each entry's first tile, each entry's length, then n addresses for each
column, then whatever else the launcher appends. The addresses of compact columns' exponents stand before
all that, counting backwards, so that they move no other word.
"""

import functools
from array import array
from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from gradkit.kernels.calls.column import Column
from gradkit.kernels.compact import COMPACT
from gradkit.kernels.triton import tiles
from gradkit.kernels.triton.launch import DTYPES, device_function
from gradkit.kernels.triton.tiles import Operand, operand_at, pointer_to

# Every replay of a CUDA graph copies from the host again, and nothing tells us when the graph is gone.
_captured: list[Tensor] = []


class Table:
    """Equally long columns of tensors, cut into tiles by the lengths in the first."""

    def __init__(self, columns: Sequence[Sequence[Tensor]], tile: int) -> None:
        lead = Column.of(columns[0])
        self.device, self.entries = lead[0].device, len(lead)
        self.first_tiles, first_tile_words = _tiling(lead.length_words, tile)
        self.tiles = self.first_tiles[-1]
        words, dtypes = [first_tile_words, lead.length_words], []
        self._before = b""
        for number, column in enumerate(map(Column.of, (lead, *columns[1:]))):
            words.append(column.address_words)
            (stored_as,) = column.formats
            dtypes.append(DTYPES[stored_as])
            if stored_as is COMPACT:
                self._before = column.exponent_words + self._before.rjust(8 * number * self.entries, b"\0")
        self._content, self.dtypes = b"".join(words), tuple(dtypes)  # a kernel gets them for `operands_of`

    def append(self, words: Sequence[int]) -> int:
        """Adds words at the end, and returns the index of the first."""
        self._content += array("q", words).tobytes()
        return len(self._content) // 8 - len(words)

    def upload(self) -> Tensor:
        """The table on the device, for kernels on the current stream."""
        words = self._uploaded(self._before + self._content)
        return words[len(self._before) // 8 :] if self._before else words

    def _uploaded(self, content: bytes) -> Tensor:
        if self.device.type != "cuda":
            return _on_host(content)
        with torch.cuda.device(self.device.index):
            if not torch.cuda.is_current_stream_capturing():
                return _upload_once(content, self.device, torch.cuda.current_stream().cuda_stream)
            # A graph gets its own copy: a cached table may be evicted, and this one is empty until a replay.
            pinned = _pinned(content)
            _captured.append(pinned)
            return pinned.to(self.device, non_blocking=True)


@functools.lru_cache(maxsize=1024)
def _tiling(length_words: bytes, tile: int) -> tuple[list[int], bytes]:
    first_tiles = list(accumulate((-(-length // tile) for length in array("q", length_words)), initial=0))
    return first_tiles, array("q", first_tiles[:-1]).tobytes()


@functools.lru_cache(maxsize=1024)
def _upload_once(content: bytes, device: torch.device, stream: int) -> Tensor:
    """Addresses mostly repeat from step to step, and then no copy stands between two kernels.

    The key is the whole content, so a hit is never stale. It includes the stream, so a table is read only
    after its copy, and its memory is reused only after its readers. torch's host allocator keeps the pinned
    block until the copy has run.
    """
    return _pinned(content).to(device, non_blocking=True)


def _on_host(content: bytes) -> Tensor:
    return torch.frombuffer(bytearray(content), dtype=torch.int64)


def _pinned(content: bytes) -> Tensor:
    words = _on_host(content)
    return torch.empty_like(words, pin_memory=True).copy_(words)


class Tile(NamedTuple):
    """A program's share of one entry of a table."""

    words: tl.tensor
    entries: tl.tensor
    entry: tl.tensor
    start: tl.tensor = 0
    length: tl.tensor = 0


@device_function
def locate(table: tl.tensor, entries: tl.tensor, TILE: tl.constexpr) -> Tile:
    words, tile = pointer_to(table, tl.int64), tl.program_id(0)
    entry = tl.full((), 0, tl.int32)
    end = entries.to(tl.int32)
    while end - entry > 1:
        middle = (entry + end) >> 1
        reached = tl.load(words + middle) <= tile
        entry = tl.where(reached, middle, entry)
        end = tl.where(reached, end, middle)
    start = (tile.to(tl.int64) - tl.load(words + entry)) * TILE
    length = tl.minimum(tl.load(words + entries + entry) - start, TILE)
    return Tile(words, entries, entry, start, length.to(tl.int32))


@device_function
def word_of(tile: Tile, COLUMN: tl.constexpr) -> tl.tensor:
    return tl.load(tile.words + (2 + COLUMN) * tile.entries + tile.entry)


@device_function
def operands_of(tile: Tile, DTYPES: tl.constexpr) -> tl.tuple:
    """Where the tile starts in each of the first columns."""
    operands: tl.tuple = ()
    for column in tl.static_range(len(DTYPES)):
        exponents = word_of(tile, -3 - column) if DTYPES[column] == tiles.COMPACT else tile.start * 0
        operands += (operand_at(word_of(tile, column), DTYPES[column], tile.start, exponents),)
    return [Operand(*each) for each in operands]  # Triton 3.6 loses the names of fields in a sum of tuples
