"""Bad arguments raise, naming the cause, before anything is written."""

import math
from dataclasses import replace

import pytest
import torch

from gradkit.kernels import (
    AdamWSettings,
    AdamWTensors,
    GradkitError,
    adamw_,
    add_cast_,
    cast_scale_accumulate_,
    pack_int8_,
    power_sums,
    scale_,
    sum_int8_,
    sum_of_squares,
    sum_rows_,
)


def ones(*shape, **options):
    return torch.ones(shape, **options)


def payload(*shape):
    return torch.zeros(shape, dtype=torch.uint8)


def freed():
    tensor = ones(4)
    tensor.untyped_storage().resize_(0)
    return tensor


class Wrapper(torch.Tensor):
    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        return NotImplemented


def adamw(first, *, settings=None, skip=None, **second):
    """An update of the sound weight `first`, and of a second one with the given faults."""
    columns = {name: [ones(4), ones(4)] for name in ("grads", "exp_avgs", "exp_avg_sqs")}
    columns |= {"weights": [first, ones(4)], "steps": [ones(), ones()]}
    for name, tensor in second.items():
        columns.setdefault(name, [ones(4), None])[1] = tensor
    adamw_(AdamWTensors(**columns), replace(AdamWSettings(), **settings or {}), skip=skip)


SHARED = ones(4)

# Each call gets a tensor of four ones, which it must leave alone.
BAD_CALLS = [
    ("equally many", lambda x: cast_scale_accumulate_([x, ones(4)], [ones(4)])),
    (r"src\[1\] is of shape \(2, 2\)", lambda x: cast_scale_accumulate_([x, ones(4)], [ones(4), ones(2, 2)])),
    ("on meta", lambda x: cast_scale_accumulate_([x, ones(4)], [ones(4), ones(4, device="meta")])),
    (r"second\[0\]", lambda x: add_cast_(x, ones(4), ones(1))),
    (r"src\[1\] is torch.int64", lambda x: cast_scale_accumulate_([x, ones(4)], [ones(4), ones(4).long()])),
    ("complex64", lambda x: cast_scale_accumulate_(x, ones(4, dtype=torch.complex64))),
    ("to_dense", lambda x: cast_scale_accumulate_(x, ones(4).to_sparse())),
    ("NoneType", lambda x: scale_([x, None], 2.0)),
    ("not float", lambda x: cast_scale_accumulate_(x, 2.0)),
    ("to_local", lambda x: scale_([x, torch.Tensor._make_wrapper_subclass(Wrapper, (4,))], 2.0)),
    ("freed", lambda x: scale_([x, freed()], 2.0)),
    ("freed", lambda x: sum_of_squares(freed())),
    ("share memory", lambda x: scale_([x, ones(1).expand(4)], 2.0)),
    ("share memory", lambda x: scale_([x, ones(4).unfold(0, 2, 1)], 2.0)),
    ("not str", lambda x: scale_(x, "2")),
    ("0-d tensor", lambda x: scale_(x, ones(4))),
    ("Move factor", lambda x: scale_(x, ones(device="meta"))),
    ("order", lambda x: power_sums([[x]], -1.0)),
    ("order", lambda x: power_sums([[x]], math.nan)),
    ("one call a device", lambda x: sum_of_squares([x, ones(4, device="meta")])),
    ("matrix", lambda x: sum_rows_(x, ones(4))),
    ("matrix", lambda x: sum_rows_(x, ones(0, 4))),
    ("4 elements", lambda x: sum_rows_(x, ones(2, 5))),
    ("contiguous", lambda x: sum_rows_(x, ones(4, 2).t())),
    ("contiguous", lambda x: sum_rows_(x[::2], ones(2, 2))),
    ("one dtype", lambda x: sum_rows_(x, ones(2, 4), own=ones(4).half())),
    ("shares memory", lambda x: sum_rows_(x, ones(2, 4), own=x)),
    ("1040 elements", lambda x: sum_int8_(x, payload(1, 4))),
    ("multiple of 4", lambda x: sum_int8_(x, payload(2, 1041)[:, :1040])),
    ("multiple of 4", lambda x: pack_int8_(payload(1041)[1:], ones(4), residual=x)),
    ("float64", lambda x: pack_int8_(payload(1040), ones(4).double(), residual=x)),
    ("shares memory", lambda x: pack_int8_(payload(1040), x, residual=x)),
    (r"grads\[1\]", lambda x: adamw(x, grads=ones(5))),
    ("need masters", lambda x: adamw(x, weights=ones(4).bfloat16())),
    ("take none", lambda x: adamw(x, masters=ones(4))),
    ("exp_avgs must be float32", lambda x: adamw(x, exp_avgs=ones(4).half())),
    ("share memory", lambda x: adamw(x, exp_avgs=SHARED, exp_avg_sqs=SHARED)),
    ("steps", lambda x: adamw(x, steps=ones(2))),
    ("skip", lambda x: adamw(x, skip=ones())),
    ("skip", lambda x: adamw(x, skip=False)),
    ("beta1", lambda x: adamw(x, settings={"beta1": 1.0})),
    ("eps", lambda x: adamw(x, settings={"eps": math.nan})),
]


@pytest.mark.parametrize(("message", "call"), BAD_CALLS, ids=[message for message, _ in BAD_CALLS])
def test_bad_arguments_raise_before_any_write(message, call):
    tensor = ones(4)
    with pytest.raises(GradkitError, match=message):
        call(tensor)
    assert (tensor.tolist(), tensor._version) == ([1] * 4, 0)
