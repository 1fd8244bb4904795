"""A call of each public kernel, and the launches that the driver must see, worked out by other means."""

import math

import torch

from gradkit import kernels
from gradkit.kernels.compact_tensor import compact_of
from gradkit.kernels.internal import (
    Momenta,
    PreparedAccumulate,
    PreparedMomenta,
    PreparedUpdate,
    StepScalars,
    UpdateTensors,
    split_master_,
    traced_kernel,
)
from gradkit.step.rules.muon.rule import DESCENT
from testing.adamw import PreparedAdamW

BF16, FP16, FP32, FP64, BYTES = torch.bfloat16, torch.float16, torch.float32, torch.float64, torch.uint8
HUGE = 2**32 + 8

# IEEE 754 doubles, written out.
ONE, TWO, THREE = 0x3FF0_0000_0000_0000, 0x4000_0000_0000_0000, 0x4008_0000_0000_0000
A_TENTH, MINUS_A_THIRD = 0x3FB9_9999_9999_999A, 0xBFD5_5555_5555_5555
MINUS_ZERO, MINUS_INF, LEAST = 0x8000_0000_0000_0000, 0xFFF0_0000_0000_0000, 1

CALLS = {}


def call(function):
    """Each returns what to run and the launches to expect, with `count` more tensors or rows."""
    CALLS[function.__name__] = function
    return function


def tensor(dtype, *shape):
    """On the current device. The stand-in's pages cost nothing until they are touched."""
    made = torch.empty(shape, dtype=dtype, device="cuda")
    assert made.data_ptr() > 2**32
    return made


def scalar(dtype, value):
    """The public functions hand the kernel a copy."""
    return tensor(dtype).fill_(value)


def column(dtype, count):
    return [tensor(dtype, length + 1)[1:] for length in (1, HUGE, 4096, *[5] * count)]


def tiles(tensors, tile):
    return sum(math.ceil(each.numel() / tile) for each in tensors)


def table(tile, *columns):
    lead = columns[0]
    firsts = [tiles(lead[:index], tile) for index in range(len(lead))]
    return [*firsts, *(each.numel() for each in lead), *(each.data_ptr() for one in columns for each in one)]


def launch(kernel, programs, threads, **parameters):
    values = {name: each.data_ptr() if torch.is_tensor(each) else each for name, each in parameters.items()}
    return {"kernel": kernel, "grid": [programs, 1, 1], "block": [threads, 1, 1], "parameters": values}


def elementwise(kernel, tile, columns, word, size):
    words, entries = table(tile, *columns), len(columns[0])
    return launch(
        kernel, tiles(columns[0], tile), 128, table=words, entries=entries, scalar=word, scalar_size=size
    )


@call
def accumulate(count):
    dst, src = column(FP32, count), column(BF16, count)
    expected = elementwise("accumulate_kernel", 2048, [dst, src], MINUS_A_THIRD, 0)
    return lambda: kernels.cast_scale_accumulate_(dst, src, -1 / 3), [expected]


def compact(length):
    return compact_of(tensor(FP16, length), tensor(BYTES, -(-length // 64)), {length})


@call
def prepared_accumulate_from_compact_sums(count):
    dst = column(BF16, count)
    src, prepared = [compact(len(each)) for each in dst], PreparedAccumulate()
    expected = elementwise("accumulate_kernel", 2048, [dst, [each.codes for each in src]], ONE, 0)
    before = [each.exponents.data_ptr() for each in src] + [0] * len(dst)
    expected["parameters"]["table"] = before + expected["parameters"]["table"], len(before)
    return lambda: prepared(dst, src, 1.0, True), [expected]


@call
def add_cast(count):
    columns, scale = [column(dtype, count) for dtype in (BF16, FP32, BF16)], scalar(FP64, 0.1)
    return lambda: kernels.add_cast_(*columns, scale), [
        elementwise("add_cast_kernel", 2048, columns, "float64(0.1)", 8)
    ]


def scale(count, factor, word, size):
    values = column(FP16, count)
    return lambda: kernels.scale_(values, factor), [elementwise("scale_kernel", 4096, [values], word, size)]


# The first bits that this build meets are 1, on which Triton would specialise it if it were allowed to.
CALLS["scale_by_the_least_float"] = lambda count: scale(count, 5e-324, LEAST, 0)
CALLS["scale_by_minus_zero"] = lambda count: scale(count, -0.0, MINUS_ZERO, 0)
CALLS["scale_by_a_tensor"] = lambda count: scale(count, scalar(BF16, 0.5), "float32(0.5)", 4)


def power_sums(count, dtype, p, p_bits):
    values = column(dtype, count)
    tile, threads, merging, words_a_part = (1024, 128, 128, 2) if p == 3 else (8192, 256, 512, 1)
    programs, entries = tiles(values, tile), len(values)
    words = [*table(tile, values), 0, tiles(values[:2], tile), programs]
    shared = {"parts": f"float64[{programs * words_a_part}]", "table": words, "p_bits": p_bits}
    return lambda: kernels.power_sums([values[:2], values[2:]], p), [
        launch("measure_kernel", programs, threads, entries=entries, **shared),
        launch("merge_kernel", 2, merging, sums="float64[2, 2]", bounds_index=3 * entries, **shared),
    ]


CALLS["squares"] = lambda count: power_sums(count, FP16, 2, TWO)
CALLS["magnitudes"] = lambda count: power_sums(count, FP32, 1, ONE)
CALLS["cubes"] = lambda count: power_sums(count, FP32, 3, THREE)
CALLS["least_magnitude"] = lambda count: power_sums(count, FP32, -math.inf, MINUS_INF)


def row_sum(dst, squares, **parameters):
    programs = tiles([dst], 4096)
    parts = f"float64[{programs}]" if squares else 0
    target = {"dst": getattr(dst, "codes", dst), "exponents": getattr(dst, "exponents", 0)}
    adding = launch("sum_rows_kernel", programs, 256, parts=parts, **target, length=len(dst), **parameters)
    return [adding, launch("total_kernel", 1, 512, total="float64[]", parts=parts, count=programs)][
        : 1 + squares
    ]


@call
def sum_rows(count):
    dst, own, rows = tensor(FP32, HUGE), tensor(BF16, HUGE), tensor(BF16, 2, HUGE + 3)[:, 3:]
    expected = row_sum(
        dst, True, first=own, others=rows, stride=2 * (HUGE + 3), other_count=2, scale_bits=A_TENTH
    )
    return lambda: kernels.sum_rows_(dst, rows, 0.1, own=own), expected


@call
def sum_rows_without_squares(count):
    dst, rows = tensor(BF16, 4097), tensor(BF16, 1, 4097)
    expected = row_sum(dst, False, first=rows, others=rows, stride=0, other_count=0, scale_bits=ONE)
    return lambda: kernels.sum_rows_(dst, rows, overwrite=True, squares=False), expected


@call
def sum_rows_into_compact_sums(count):
    dst, rows = compact(4097), tensor(BF16, 1, 4097)
    expected = row_sum(dst, True, first=rows, others=rows, stride=0, other_count=0, scale_bits=ONE)
    return lambda: kernels.sum_rows_(dst, rows), expected


@call
def sum_int8(count):
    dst, rows = tensor(FP32, 5000), tensor(BYTES, 3 + count, 5200)
    expected = row_sum(
        dst, True, first=rows, others=rows[1], stride=5200, other_count=2 + count, scale_bits=TWO
    )
    return lambda: kernels.sum_int8_(dst, rows, 2, overwrite=True), expected


@call
def pack_int8(count):
    payload, values, residual = tensor(BYTES, (2**22 + 1) * 1040), tensor(FP32, HUGE), tensor(FP32, HUGE)
    addresses = {"payload": payload, "values": values, "exponents": 0, "residual": residual}
    expected = launch("pack_int8_kernel", 2**20 + 1, 256, **addresses, length=HUGE, scale_bits=A_TENTH)
    return lambda: kernels.pack_int8_(payload, values, 0.1, residual=residual), [expected]


def traced(columns, words, numbers, options, sizes, skip):
    """The two launches of an update. `options` are in the order that its arithmetic first needs them."""
    entries = len(columns[0])
    shared = {
        "numbers": f"float32[{entries}, {numbers}]",
        "table": table(1024, *columns) + words,
        "entries": entries,
    }
    given = {f"w{index}": word for index, word in enumerate(options + [0] * (16 - len(options)))}
    return [
        launch("numbers_kernel", math.ceil(entries / 128), 128, **shared, sizes=sizes, **given),
        launch("update_kernel", tiles(columns[0], 1024), 128, **shared, skip=skip),
    ]


def adamw(count, on_device, prepared=None):
    weights, (grads, means, variances, masters) = column(BF16, count), (column(FP32, count) for _ in range(4))
    steps, entries = [tensor(FP32) for _ in weights], len(weights)
    lr, factor, skip = (
        (scalar(FP32, 0.5), scalar(FP64, 3), scalar(torch.bool, False)) if on_device else (0.1, 3.0, None)
    )
    tensors = kernels.AdamWTensors(weights, grads, means, variances, steps, masters)
    settings = kernels.AdamWSettings(lr, 0.5, 0.75, eps=2**-30, weight_decay=0.25, maximize=on_device)
    rate, decay = (lr if prepared else "float32(0.5)") if on_device else A_TENTH, 0x3FD0 << 48
    scale = (factor if prepared else "float64(3.0)") if on_device else THREE
    options = [scale, 0x3FE8 << 48, 0x3E10 << 48, 0x3FE0 << 48, rate, decay]
    columns = weights, grads, masters, means, variances, steps
    updates = traced(columns, [], 8, options, 0b01_00_00_00_10 * on_device, skip if on_device else 0)
    advance = ("float32(1.0)", 4) if on_device else (ONE, 0)
    counting = elementwise("accumulate_kernel", 2048, [steps], *advance)
    counting["parameters"]["table"] += ["float32(1.0)"] * entries  # each step gains the same 1
    expected = [*updates, counting]
    if prepared:
        return lambda: prepared(tensors, settings, StepScalars.of(factor, skip)), expected
    return lambda: kernels.adamw_(tensors, settings, factor=factor, skip=skip), expected


CALLS["adamw_with_floats"] = lambda count: adamw(count, False)
CALLS["adamw_with_tensors"] = lambda count: adamw(count, True)
CALLS["prepared_adamw"] = lambda count: adamw(count, True, PreparedAdamW())


@call
def split_master(count):
    value, weight, master, step = (
        tensor(FP32, HUGE),
        tensor(BF16, HUGE),
        tensor(torch.int8, HUGE),
        tensor(FP32),
    )
    addresses = {"value": value, "weight": weight, "master": master, "step": step}
    expected = launch(
        "masters_kernel", tiles([value], 1024), 128, **addresses, length=HUGE, random_offset=2**31 + 5
    )
    return lambda: split_master_(value, weight, master, step, 2**32 + 2**31 + 5), [expected]


@call
def push_momenta(count):
    grads, momenta, directions = (column(dtype, count) for dtype in (FP32, torch.int8, BF16))
    scales, steps = [tensor(FP32, -(-len(each) // 64)) for each in grads], [tensor(FP32) for _ in grads]
    tensors, scalars = (
        Momenta(grads, momenta, scales, directions, steps, [9] * len(grads)),
        StepScalars.of(0.1, None),
    )
    words = [*table(1024, momenta, grads, directions, scales, steps), *tensors.random_offsets]
    numbers = {"factor_word": A_TENTH, "factor_size": 0, "momentum_bits": 0x3FE0 << 48, "skip": 0}
    expected = launch(
        "push_momenta_kernel", tiles(grads, 1024), 128, table=words, entries=len(grads), **numbers
    )
    prepared = PreparedMomenta()
    return lambda: prepared(tensors, 0.5, True, scalars), [expected]


@call
def descend(count):
    weights, masters, directions = (column(dtype, count) for dtype in (BF16, FP32, BF16))
    skip, kernel = tensor(torch.bool), traced_kernel(DESCENT, {"lr": 0.1, "weight_decay": 2.0})
    tensors, prepared = UpdateTensors(weights, directions, masters, [], None), PreparedUpdate([])
    expected = traced((weights, directions, masters, weights), [], 2, [A_TENTH, TWO], 0, skip)
    return lambda: prepared(tensors, kernel, StepScalars(1.0, skip, 1.0)), expected
