"""The public functions that pack and sum rows, and their checks."""

from typing import TYPE_CHECKING, Literal, overload

import torch
from torch import Tensor
from torch.autograd.graph import increment_version

from gradkit.kernels.backend import int8_bytes
from gradkit.kernels.calls.checks import FLOATS, check_all_fake_or_none, check_tensor
from gradkit.kernels.calls.column import is_plain
from gradkit.kernels.calls.overlap import overlap
from gradkit.kernels.errors import ArgumentError, DtypeError
from gradkit.kernels.selection import backend_of, check_mode
from gradkit.kernels.torch_private import untraced

_BYTES = frozenset({torch.uint8})
_UP_TO_FP32 = FLOATS - {torch.float64}


if TYPE_CHECKING:  # so that the API reference finds the definition with the docstring

    @overload
    def sum_rows_(
        dst: Tensor,
        rows: Tensor,
        scale: float = 1.0,
        *,
        own: Tensor | None = None,
        overwrite: bool = False,
        squares: Literal[True] = True,
    ) -> Tensor: ...
    @overload
    def sum_rows_(
        dst: Tensor,
        rows: Tensor,
        scale: float = 1.0,
        *,
        own: Tensor | None = None,
        overwrite: bool = False,
        squares: bool,
    ) -> Tensor | None: ...


@untraced
def sum_rows_(
    dst: Tensor,
    rows: Tensor,
    scale: float = 1.0,
    *,
    own: Tensor | None = None,
    overwrite: bool = False,
    squares: bool = True,
) -> Tensor | None:
    """`dst += (own + rows[0] + rows[1] + ...) * scale`, summed in that order in fp32 or wider.

    `own` is one more row that lies elsewhere, as the one that a rank does not send to itself. Returns the
    fp64 sum of squares of `dst` as stored. With `squares=False` it saves that work, and returns None.

    >>> dst = torch.empty(2)
    >>> sum_rows_(dst, torch.tensor([[1.0, 2.0], [2.0, 2.0]], dtype=torch.bfloat16), overwrite=True)
    tensor(25., dtype=torch.float64)
    """
    return _sum(dst, rows, scale, own, overwrite, squares, packed=False)


if TYPE_CHECKING:

    @overload
    def sum_int8_(
        dst: Tensor,
        rows: Tensor,
        scale: float = 1.0,
        *,
        own: Tensor | None = None,
        overwrite: bool = False,
        squares: Literal[True] = True,
    ) -> Tensor: ...
    @overload
    def sum_int8_(
        dst: Tensor,
        rows: Tensor,
        scale: float = 1.0,
        *,
        own: Tensor | None = None,
        overwrite: bool = False,
        squares: bool,
    ) -> Tensor | None: ...


@untraced
def sum_int8_(
    dst: Tensor,
    rows: Tensor,
    scale: float = 1.0,
    *,
    own: Tensor | None = None,
    overwrite: bool = False,
    squares: bool = True,
) -> Tensor | None:
    """As `sum_rows_`, for rows of bytes that `pack_int8_` wrote."""
    return _sum(dst, rows, scale, own, overwrite, squares, packed=True)


@untraced
def pack_int8_(
    payload: Tensor, values: Tensor, scale: float = 1.0, *, residual: Tensor | None = None
) -> None:
    """Writes `values * scale + residual` to `payload`, and what rounding lost to `residual`.

    `payload` has `int8_bytes(len(values))` bytes. Each block of 256 values is stored as multiples of
    `max|x| / 127`, rounded to nearest even. A block with a NaN or inf unpacks as non-finite throughout, and
    leaves a residual of zero.
    """
    _check_vector("values", values, _UP_TO_FP32, values, values.numel())
    _check_vector("payload", payload, _BYTES, values, int8_bytes(values.numel()))
    _check_apart("payload", payload, values)
    if residual is not None:
        _check_vector("residual", residual, frozenset({torch.float32}), values, values.numel())
        _check_apart("residual", residual, values, payload)
    if values.numel():
        _check_frames_aligned(payload)
        backend_of(values).pack_int8(payload, values, float(scale), residual)
        increment_version([payload] if residual is None else [payload, residual])


def _sum(
    dst: Tensor, rows: Tensor, scale: float, own: Tensor | None, overwrite: bool, squares: bool, packed: bool
) -> Tensor | None:
    _check_vector("dst", dst, _UP_TO_FP32 if packed else FLOATS, dst, dst.numel())
    dtypes, length = (_BYTES, int8_bytes(dst.numel())) if packed else (FLOATS, dst.numel())
    check_tensor("rows", rows, dtypes)
    if rows.dim() != 2 or rows.shape[0] == 0:
        raise ArgumentError(f"rows must be a matrix of one row or more, not of shape {tuple(rows.shape)}.")
    _check_vector("each of rows", rows[0], dtypes, dst, length)
    _check_apart("dst", dst, rows)
    if own is not None:
        _check_vector("own", own, dtypes, dst, length)
        _check_apart("dst", dst, own)
        if own.dtype != rows.dtype:
            raise DtypeError(f"own is {own.dtype} and rows are {rows.dtype}. Give them one dtype.")
    if not dst.numel():
        return dst.new_zeros((), dtype=torch.float64) if squares else None
    if packed:
        _check_frames_aligned(rows, own)
    backend = backend_of(dst)
    method = backend.sum_int8 if packed else backend.sum_rows
    options = {"squares": False} if not squares and _takes_squares(method) else {}
    total = method(dst, rows, own, float(scale), overwrite, **options)
    increment_version(dst)
    return total if squares else None


def _takes_squares(method: object) -> bool:
    """Asks the very function that will be called: an override or a wrapper may lack the keyword."""
    return "squares" in (getattr(method, "__kwdefaults__", None) or ())


def _check_vector(
    name: str, tensor: Tensor, dtypes: frozenset[torch.dtype], lead: Tensor, length: int
) -> None:
    check_tensor(name, tensor, dtypes)
    check_mode(tensor)
    if type(tensor) is not type(lead):
        check_all_fake_or_none({name: tensor, "another argument": lead})
    if tensor.shape != (length,) or not is_plain(tensor) or tensor.device != lead.device:
        raise ArgumentError(
            f"{name} must be a contiguous vector of {length} elements on {lead.device}, but has shape "
            f"{tuple(tensor.shape)} and strides {tensor.stride()} on {tensor.device}."
        )


def _check_apart(name: str, output: Tensor, *others: Tensor) -> None:
    if any(overlap(output, other) for other in others):
        raise ArgumentError(f"{name} shares memory with another argument. Give it memory of its own.")


def _check_frames_aligned(*payloads: Tensor | None) -> None:
    for payload in payloads:
        if payload is not None and any(
            n % 4 for n in (int(payload.storage_offset()), *payload.stride()[:-1])
        ):
            raise ArgumentError(
                "An int8 payload holds fp32 scales, so it must start at a multiple of 4 bytes."
            )
