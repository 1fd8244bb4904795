"""A user's back end: loading it, and entering it beside the built-in one."""

from collections.abc import Sequence
from dataclasses import replace

import torch

from gradkit import kernels
from gradkit.tools.bench.harness.workload import OURS, Workload
from gradkit.tools.bench.own.loading import load
from gradkit.tools.bench.workloads.kernels import BENCHMARKS
from gradkit.tools.errors import CommandError, cause_of
from gradkit.tools.kernel_table import KERNELS, disagreement


def load_backend(name: str) -> str | kernels.Backend:
    """A built-in one stays a name."""
    if ":" not in name:
        return name
    found = load(name, "back end")
    try:
        backend: kernels.Backend = found() if isinstance(found, type) else found
    except Exception as error:  # the user's own code runs here
        raise CommandError(
            f"Cannot load the back end {name!r}: {cause_of(error)}. "
            "Pass module:Class, for a class that takes no arguments."
        ) from None
    return backend


def name_of(backend: kernels.Backend) -> str:
    inherits_name = backend.name in ("reference", "cpu", "triton")
    return f"{type(backend).__name__ if inherits_name else backend.name} (yours)"


def check_kernels(backend: kernels.Backend, only: Sequence[str], device: torch.device) -> None:
    """A workload uses only some arguments, and a whole step cannot show a lost bit.

    With `only`, it checks the kernels of those workloads.
    """
    wanted = {BENCHMARKS[name].check for name in only or BENCHMARKS}
    with kernels.use_backend(backend):
        for name, check in KERNELS.items():
            if check in wanted and (fault := disagreement(check, device)):
                raise CommandError(f"{name}: {name_of(backend)} {fault} A wrong result is not timed.")


def beside_built_in(backend: kernels.Backend, workload: Workload) -> Workload:
    """Adds gradkit's contender again, on `backend`, and holds it to the same tolerance."""
    name = name_of(backend)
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
