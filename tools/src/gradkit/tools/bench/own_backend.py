"""A user's back end: loading it, and entering it beside the built-in one."""

import importlib
import os
import sys
from dataclasses import replace

from gradkit import kernels
from gradkit.tools.bench.workload import OURS, Workload
from gradkit.tools.errors import CommandError


def load_backend(name: str) -> str | kernels.Backend:
    """A built-in one stays a name."""
    if ":" not in name:
        return name
    module, _, attribute = name.partition(":")
    sys.path.insert(0, os.getcwd())
    try:
        found = getattr(importlib.import_module(module), attribute)
    except (ImportError, AttributeError, TypeError, ValueError) as error:
        raise CommandError(f"Cannot load the back end {name!r}: {error}. Pass module:Class.") from None
    backend: kernels.Backend = found() if isinstance(found, type) else found
    return backend


def beside_built_in(backend: kernels.Backend, workload: Workload) -> Workload:
    """Adds gradkit's contender again, on `backend`, and holds it to the same tolerance."""
    inherits_name = backend.name in ("reference", "cpu", "triton")
    name = f"{type(backend).__name__ if inherits_name else backend.name} (yours)"
    ours = workload.contenders[OURS]

    def run() -> object:
        with kernels.use_backend(backend):
            return ours()

    def error_of(contender: str) -> float:
        if contender != name:
            return workload.error_of(contender)
        with kernels.use_backend(backend):
            return workload.error_of(OURS)

    contenders = {OURS: ours, name: run, **workload.contenders}
    return replace(
        workload, contenders=contenders, error_of=error_of, lossy={**workload.lossy, name: workload.tolerance}
    )
