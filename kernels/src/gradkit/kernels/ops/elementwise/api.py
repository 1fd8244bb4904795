"""The public functions that cast, scale and add, and the prepared accumulation."""

from collections.abc import Sequence

from torch import Tensor

from gradkit.kernels.backend import Scalar
from gradkit.kernels.calls import checks
from gradkit.kernels.calls.checks import Tensors, checked_columns, checked_scalar, tensor_list
from gradkit.kernels.calls.column import Column
from gradkit.kernels.calls.launches import launches, real_view
from gradkit.kernels.calls.prepared import Prepared
from gradkit.kernels.selection import backend_of
from gradkit.kernels.torch_private import untraced


@untraced
def cast_scale_accumulate_(
    dst: Tensors, src: Tensors, scale: Scalar = 1.0, *, overwrite: bool = False
) -> None:
    """`dst += src * scale`, computed in fp32 or wider. With `overwrite`, `dst` is not read.

    `dst` and `src` are tensors, or equally long lists, of any floating-point dtypes and any strides.

    >>> import torch
    >>> total = torch.ones(2)
    >>> cast_scale_accumulate_(total, torch.tensor([2.0, 4.0], dtype=torch.bfloat16), 0.5)
    >>> total
    tensor([2., 3.])
    """
    dst = tensor_list("dst", dst)
    PreparedAccumulate(once=True)(
        dst, tensor_list("src", src), checked_scalar("scale", scale, dst), overwrite
    )


class PreparedAccumulate:
    """`cast_scale_accumulate_` into the same tensors step after step. The caller checks the scale."""

    def __init__(self, *, once: bool = False) -> None:
        self._prepared = Prepared(checked_columns, read=1, once=once)

    def __call__(self, dst: Sequence[Tensor], src: Sequence[Tensor], scale: Scalar, overwrite: bool) -> None:
        for (targets, sources), _ in self._prepared.bind({"dst": dst, "src": src})[1]:
            backend_of(targets[0], sources[0]).accumulate(targets, sources, scale, overwrite)


@untraced
def add_cast_(dst: Tensors, first: Tensors, second: Tensors, scale: Scalar = 1.0) -> None:
    """`dst = (first + second) * scale`, with one rounding to the dtype of `dst`.

    It takes an accumulator and the last gradient to the wire format without writing the accumulator.
    """
    columns = checked_columns({"dst": dst, "first": first, "second": second}, written=1)
    scale = checked_scalar("scale", scale, columns[0])
    for (targets, firsts, seconds), _ in launches(columns, written=1):
        backend_of(targets[0], firsts[0], seconds[0]).add_cast(targets, firsts, seconds, scale)


@untraced
def scale_(tensors: Tensors, factor: Scalar) -> None:
    """`tensor *= factor`, in fp32 or wider. For a factor of 1, the fused back ends touch no memory."""
    tensors = tensor_list("tensors", tensors, checks.FLOATS_AND_COMPLEX)
    checks.check_writable("tensors", tensors)
    factor = checked_scalar("factor", factor, tensors)
    if not tensors.dtypes <= checks.FLOATS:
        tensors = Column(map(real_view, tensors))
    for (targets,), _ in launches([tensors], written=1):
        backend_of(targets[0]).scale(targets, factor)
