"""How a user describes a kernel. It imports no torch, since `gradkit --help` loads it."""

from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import torch


@dataclass(frozen=True)
class Kernel:
    """A kernel of your own, for `gradkit bench kernel` and `speed_test`.

    Args:
        run: Any callable. It writes into its arguments, returns tensors, or both.
        reference: The same in plain torch. It runs on fp64 copies for the check, and is timed beside `run`,
            eagerly and under `torch.compile`.
        arguments: `arguments(shape, dtype, device)` returns the tensors and numbers that both are called
            with. It is also asked for short vectors, such as the shape `(7,)`.
        tolerance: The relative error allowed beyond one rounding. By default it is the `eps` of the narrowest
            float among the tensors, and at least 1e-5.
        nbytes: `nbytes(*arguments)` gives the bytes that a call must read plus write. By default each tensor
            counts whole: once if it is only read or only written, and twice if both.

    >>> import torch
    >>> double = Kernel(
    ...     run=lambda x: x.add_(x),
    ...     reference=lambda x: x.mul_(2),
    ...     arguments=lambda shape, dtype, device: [torch.randn(shape, dtype=dtype, device=device)],
    ... )
    """

    run: Callable[..., Any]
    reference: Callable[..., Any]
    arguments: "Callable[[tuple[int, ...], torch.dtype, torch.device], Sequence[Any]]"
    _: KW_ONLY
    tolerance: float | None = None
    nbytes: Callable[..., int] | None = None
