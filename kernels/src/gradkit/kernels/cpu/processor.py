"""How the loops fetch memory, which differs by processor. It changes no value that they write."""

from typing import NamedTuple

import numba
from llvmlite import binding


class Fetching(NamedTuple):
    """Loops that read few tensors keep more loads in flight by reading several parts of a span in turn."""

    reducing_streams: int
    casting_streams: int
    updating_streams: int
    scaling_streams: int
    bytes_ahead: int  # for software prefetches: the processor's own stop at every page


# One Ice Lake core reads 12 GB/s from one stream, and 15.5 from eight.
_USUAL = Fetching(
    reducing_streams=8, casting_streams=8, updating_streams=1, scaling_streams=1, bytes_ahead=2048
)
# Those settings cost a Zen 3 core up to a third of its bandwidth.
_ZEN = Fetching(
    reducing_streams=4, casting_streams=2, updating_streams=2, scaling_streams=4, bytes_ahead=1024
)

NAME: str = numba.config.CPU_NAME or binding.get_host_cpu_name()
FETCHING = _ZEN if NAME.startswith("znver") else _USUAL
