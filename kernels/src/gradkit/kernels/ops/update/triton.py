"""A traced rule in two launches: each tensor's numbers in fp64, then the update.

Tensors have step counts of their own, and most GPUs are too slow in fp64 to take powers in every program.
"""

from collections.abc import Sequence

import torch
import triton.language as tl
from torch import Tensor

from gradkit.kernels.backend import Scalar, compute_dtype
from gradkit.kernels.float_bits import float_bits
from gradkit.kernels.formats import triton as formats
from gradkit.kernels.ops.update.api import UpdateTensors
from gradkit.kernels.tracing.program import MOST_OPTIONS, Program
from gradkit.kernels.triton.launch import (
    DTYPES,
    device_function,
    keeping_denormals,
    kernel,
    launch,
    register_budget,
)
from gradkit.kernels.triton.programs import calls_libdevice, results_of
from gradkit.kernels.triton.scalars import read_flag, read_scalar
from gradkit.kernels.triton.tables import Table, Tile, locate, operands_of, word_of
from gradkit.kernels.triton.tiles import Position, load, over_tile, pointer_to, wide_for

# 8 values a thread: one 128-bit access of a 16-bit tensor, with up to six tensors in registers. 8-bit
# state gets 64-bit accesses, since 16 values a thread would take 200 registers.
_TILE = 1024
_ENTRIES_A_PROGRAM = 128
# For up to two 8-bit moments, and for more. Left alone, ptxas may stop at 48 or 64, and spill.
_REGISTERS_FOR_CODES = 128, 168

# The table's columns: weights, gradients, masters, each moment, steps, any scales, and any random offsets.
_MOMENTS = tl.constexpr(3)


# fmt: off
@kernel
def numbers_kernel(
    numbers: tl.int64, table: tl.int64, entries: tl.int64, sizes: tl.int64,
    w0: tl.int64, w1: tl.int64, w2: tl.int64, w3: tl.int64, w4: tl.int64, w5: tl.int64, w6: tl.int64,
    w7: tl.int64, w8: tl.int64, w9: tl.int64, w10: tl.int64, w11: tl.int64, w12: tl.int64, w13: tl.int64,
    w14: tl.int64, w15: tl.int64,
    LISTING: tl.constexpr, OPTIONS: tl.constexpr, STEPS: tl.constexpr, WIDE: tl.constexpr, TILE: tl.constexpr,
) -> None:
    # fmt: on
    """Each `w` is an option, as `read_scalar` takes it. `sizes` has two bits for each."""
    words = w0, w1, w2, w3, w4, w5, w6, w7, w8, w9, w10, w11, w12, w13, w14, w15
    # Lanes past the end repeat the last entry, and so write the same values again.
    entry = tl.minimum(tl.program_id(0) * TILE + tl.arange(0, TILE), entries - 1)
    count = tl.full((TILE,), 0, tl.float64)
    if STEPS:
        step = word_of(Tile(pointer_to(table, tl.int64), entries, entry), STEPS)
        count = tl.load(pointer_to(step, tl.float32)).to(tl.float64) + 1
    inputs: tl.tuple = (count,)
    for index in tl.static_range(OPTIONS):
        inputs += (tl.broadcast_to(read_scalar(words[index], (sizes >> 2 * index & 3) * 4), (TILE,)),)
    results = results_of(LISTING, inputs, numbers)
    for index in tl.static_range(len(results)):
        tl.store(pointer_to(numbers, WIDE) + entry * len(results) + index, results[index])


@device_function
def _update(
    at: Position,
    operands: tl.tuple,
    scales: tl.tuple,
    own: tl.tensor,
    counter: tl.tensor,
    LISTING: tl.constexpr,
    SIGNED: tl.constexpr,
) -> None:
    weights, grads, masters = operands[:3]
    WIDE: tl.constexpr = own.dtype.element_ty
    # All loads come first: the compiler cannot move one above a store that might alias it.
    inputs: tl.tuple = formats.load_value(weights, masters, at, WIDE), load(grads, at, WIDE)
    for index in tl.static_range(len(scales)):
        inputs += (formats.load_moment(operands[_MOMENTS + index], scales[index], at, WIDE),)

    results = results_of(LISTING, inputs, own)

    for_mean, for_variance, for_weight = formats.random_bits(counter + at.offsets.to(tl.uint32))
    formats.store_value(weights, masters, at, results[0], for_weight)
    for index in tl.static_range(len(scales)):
        # What a rule makes of the zeros past the end must not count in a block's scale.
        values = results[1 + index] if at.FAST else tl.where(at.offsets < at.length, results[1 + index], 0)
        random = for_mean if SIGNED[index] else for_variance
        formats.store_moment(operands[_MOMENTS + index], scales[index], at, values, random)


@kernel
def update_kernel(
    table: tl.int64,
    entries: tl.int64,
    numbers: tl.int64,
    skip: tl.int64,
    LISTING: tl.constexpr,
    NUMBERS: tl.constexpr,
    SIGNED: tl.constexpr,
    SCALES: tl.constexpr,
    IS_RANDOM: tl.constexpr,
    DTYPES: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    if read_flag(skip):
        return
    STEPS: tl.constexpr = len(DTYPES)
    tile = locate(table, entries, TILE)
    operands = operands_of(tile, DTYPES)
    scales: tl.tuple = ()
    for index in tl.static_range(STEPS - _MOMENTS):
        scales += (formats.scales_of(tile, STEPS + 1 + index) if SCALES else tile.start,)
    counter = tl.full((), 0, tl.uint32)
    if IS_RANDOM:
        step = tl.load(pointer_to(word_of(tile, STEPS), tl.float32))
        counter = formats.first_counter(word_of(tile, STEPS + 1 + SCALES) + tile.start, step)
    own = pointer_to(numbers, wide_for(DTYPES[0])) + tile.entry * NUMBERS
    over_tile(_update, operands, (scales, own, counter, LISTING, SIGNED), tile.length, TILE)


def traced_update(
    tensors: UpdateTensors, program: Program, options: Sequence[Scalar], skip: Tensor | None
) -> None:
    weights, grads, masters, moments, steps, scales, random_offsets = tensors
    columns = [weights, grads, masters or weights, *moments]
    table = Table([*columns, steps or weights, *scales], _TILE)  # the weights fill columns that are not read
    table.append(random_offsets)
    words, wide, count = table.upload(), compute_dtype(weights[0]), len(program.numbers.results)
    numbers = torch.empty((table.entries, count), dtype=wide, device=table.device)
    given, sizes = [0] * MOST_OPTIONS, 0
    for index, option in enumerate(options):
        if isinstance(option, Tensor):
            given[index], sizes = option.data_ptr(), sizes | option.itemsize // 4 << 2 * index
        else:
            given[index] = float_bits(option)
    launch(
        numbers_kernel,
        table.device,
        -(-table.entries // _ENTRIES_A_PROGRAM),
        *(numbers, words, table.entries, sizes),
        *given,
        LISTING=tuple(program.numbers),
        OPTIONS=len(options),
        STEPS=len(columns) if program.reads_step else 0,
        WIDE=DTYPES[wide],
        TILE=_ENTRIES_A_PROGRAM,
    )
    launch(
        update_kernel,
        table.device,
        table.tiles,
        *(words, table.entries, numbers, skip),
        LISTING=tuple(program.elements),
        NUMBERS=count,
        SIGNED=program.signed,
        SCALES=len(scales),
        IS_RANDOM=bool(random_offsets),
        DTYPES=table.dtypes[: len(columns)],
        TILE=_TILE,
        **(keeping_denormals() if calls_libdevice(program.elements) else {}),  # it slows the encoders' roots
        **(register_budget(_REGISTERS_FOR_CODES[len(scales) > 2]) if scales else {}),
    )
