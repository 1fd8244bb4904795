"""Which back end runs. The built-in ones import every operation, so they are loaded by name when needed."""

import importlib
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch

from gradkit.kernels.backend import Backend
from gradkit.kernels.compact import Compact
from gradkit.kernels.devices import check_device
from gradkit.kernels.errors import ArgumentError
from gradkit.kernels.torch_private import is_fake, makes_stand_ins, untraced

_BUILT_IN = {"cpu": "cpu", "cuda": "triton"}
_LIBRARIES = {"cpu": "numba", "triton": "triton", "reference": "torch"}
# All that a user's back end must have.
_REQUIRED = ("accumulate", "add_cast", "scale", "power_sums", "sum_rows", "pack_int8", "sum_int8", "adamw")

# Not per thread: autograd hooks and reductions run on threads that the caller never sees.
_chosen: Backend | None = None
# By name, from their first use. Tests on a GPU that is not real enter a "triton" of their own.
loaded: dict[str, Backend] = {}
_defaults: dict[str, Backend] = {}  # by type of device
_CPU = torch.device("cpu")


@contextmanager
def use_backend(backend: str | Backend) -> Iterator[Backend]:
    """Runs all kernels of this process on "triton", "cpu", "reference" or a `Backend` of your own.

    >>> with use_backend("reference"):
    ...     backend_for("cpu").name
    'reference'
    """
    global _chosen
    previous, _chosen = _chosen, _resolve(backend)
    try:
        yield _chosen
    finally:
        _chosen = previous


@untraced
def backend_for(device: torch.device | str) -> Backend:
    """The back end that would run on `device` now."""
    device = torch.device(device)
    if _chosen is None:
        return _default(device)
    serves = getattr(_chosen, "serves", None)
    if serves is not None and not serves(device):
        raise ArgumentError(
            f"The {_chosen.name!r} back end cannot run on {device} tensors. Leave use_backend() out, and the "
            "back end follows the device. (Triton runs on the CPU only with TRITON_INTERPRET=1.)"
        )
    return _chosen


def backend_of(tensor: torch.Tensor, *others: torch.Tensor) -> Backend:
    """`others` are the operands beside it that may be compact, which a user's back end is never given."""
    # A fake tensor names a real device but has no memory for a compiled kernel to touch.
    if is_fake(tensor):
        return _load("reference")
    check_mode(tensor)
    if _chosen is None:
        return _default(_CPU if tensor.is_cpu else tensor.device)
    is_ours = uses_only_addresses(_chosen) or _chosen is loaded.get("reference")
    if not is_ours and any(isinstance(each, Compact) for each in (tensor, *others)):
        return _default(tensor.device)
    return backend_for(tensor.device)


def built_in_kernel(name: str, tensor: torch.Tensor) -> Any:
    """One that `Backend` does not ask for. Where the chosen back end lacks it, the device's default runs."""
    return getattr(backend_of(tensor), name, None) or getattr(_default(tensor.device), name)


def check_mode(tensor: torch.Tensor) -> None:
    """Work on a real tensor would write values that were never computed, or through a null address."""
    if makes_stand_ins() and not (is_fake(tensor) or tensor.is_meta):
        raise ArgumentError(
            "These are real tensors, but FakeTensorMode, functionalization or make_fx is on, and gradkit's "
            "kernels need real memory beside them. Leave the mode, or build the model under FakeTensorMode "
            "too."
        )


def uses_only_addresses(backend: Backend) -> bool:
    """Not inherited, and not passed on by a wrapper, whose own kernels expect what `Backend` promises."""
    return bool(vars(type(backend)).get("uses_only_addresses"))


def check_served(tensors: Sequence[torch.Tensor]) -> None:
    """Raises now, not after the launches for other devices, if the chosen back end refuses a tensor."""
    if _chosen is not None:
        for tensor in {tensor.device: tensor for tensor in tensors}.values():
            backend_of(tensor)


@untraced
def _resolve(backend: str | Backend) -> Backend:
    if not isinstance(backend, str):
        if isinstance(backend, type) or not all(hasattr(backend, name) for name in _REQUIRED):
            raise ArgumentError(
                f"{backend!r} is not a back end. Pass an instance of a subclass of ReferenceBackend, "
                "which supplies the kernels that you do not replace."
            )
        return backend
    if backend not in _LIBRARIES:
        raise ArgumentError(f"Unknown back end {backend!r}. Choose 'triton', 'cpu' or 'reference'.")
    try:
        return _load(backend)
    except ImportError as error:
        raise ArgumentError(_how_to_install(backend, error)) from error


def _load(name: str) -> Backend:
    if name not in loaded:
        module = importlib.import_module(f"gradkit.kernels.backends.{name}")
        loaded[name] = getattr(module, f"{name.title()}Backend")()
    return loaded[name]


def _default(device: torch.device) -> Backend:
    if device.type not in _defaults:
        trouble = _why_not_fused(device)
        _defaults[device.type] = _load("reference" if trouble else _BUILT_IN.get(device.type, "reference"))
        if trouble:
            warnings.warn(f"{trouble} Until then gradkit uses its slower reference kernels.", stacklevel=2)
    return _defaults[device.type]


def _why_not_fused(device: torch.device) -> str | None:
    """What keeps the device from its own back end, if it has one."""
    check_device(device)
    try:
        backend: Any = _load(_BUILT_IN.get(device.type, "reference"))
    except ImportError as error:
        return _how_to_install(_BUILT_IN[device.type], error)
    return backend.why_it_cannot_build(device) if device.type == "cuda" else None


def _how_to_install(name: str, error: ImportError) -> str:
    library = _LIBRARIES[name]
    return f"The {name!r} back end needs {library} ({error}). Run `pip install {library}`."
