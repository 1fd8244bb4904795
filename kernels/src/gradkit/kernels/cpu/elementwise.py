"""The loops that cast, scale and add. The scalar has the dtype of the arithmetic, and widens the rest."""

from typing import Any

from gradkit.kernels.cpu.memory import load, store
from gradkit.kernels.cpu.processor import FETCHING
from gradkit.kernels.cpu.spans import over_span
from gradkit.kernels.cpu.vectors import Place, lanes_like

# Stores past the cache are merged in a few buffers, which shorter turns would flush half full.
_TURN = 256


@over_span(FETCHING.updating_streams, _TURN)
def accumulate(at: Place, dst: Any, src: Any, scale: float) -> None:
    store(dst, at, load(dst, at) + load(src, at) * scale, False)


@over_span(FETCHING.casting_streams, _TURN)
def cast(at: Place, dst: Any, src: Any, scale: float, streaming: bool) -> None:
    store(dst, at, load(src, at) * scale, streaming)


@over_span(FETCHING.casting_streams, _TURN)
def add_cast(at: Place, dst: Any, first: Any, second: Any, scale: float, streaming: bool) -> None:
    store(dst, at, (lanes_like(scale, load(first, at)) + load(second, at)) * scale, streaming)


@over_span(FETCHING.updating_streams, _TURN)
def scale(at: Place, tensor: Any, factor: float) -> None:
    store(tensor, at, load(tensor, at) * factor, False)
