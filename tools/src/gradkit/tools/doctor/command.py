"""The report of `gradkit doctor`."""

import contextlib
import platform
from importlib import metadata

from gradkit.tools.errors import CommandError

PACKAGES = ("kernels", "core", "norms", "clip", "grad-buffers", "comm-hooks", "step", "tools")
LIBRARIES = ("torch", "numba", "triton", "transformers", "lightning")


def doctor() -> None:
    """Show versions, devices and back ends, and check each kernel against the reference."""
    import torch
    import torch.distributed as dist

    ours = _versions("gradkit", *(f"gradkit-{name}" for name in PACKAGES))
    libraries = _versions(*LIBRARIES)
    print(f"Python {platform.python_version()} on {platform.system()} {platform.machine()}")
    print(
        ", ".join(f"{name} {version}" for name, version in ours.items()) or "gradkit runs from a source tree"
    )
    print(", ".join(f"{name} {libraries.get(name, '(not installed)')}" for name in LIBRARIES))
    print("Collectives:", ", ".join(filter(dist.is_backend_available, ("gloo", "nccl"))) or "none")
    if torch.backends.mps.is_available():
        print("The Apple GPU (mps) has no float64 and no streams, so gradkit refuses it. Train on the CPU.")
    for warning in installation_warnings(ours):
        print(f"Warning: {warning}")

    _check_kernels()


def _check_kernels() -> None:
    # These come only after the versions are shown, which may say why an import fails.
    import torch

    from gradkit import kernels
    from gradkit.tools.kernel_table import KERNELS, disagreement

    devices = {torch.device("cpu"): f"{torch.get_num_threads()} threads"}
    for index in range(torch.cuda.device_count()):
        devices[torch.device("cuda", index)] = torch.cuda.get_device_name(index)
    failures = []
    for device, detail in devices.items():
        backend = kernels.backend_for(device).name
        print(f"{device} ({detail}): the {backend} back end")
        if backend == "reference":
            continue
        for name, check in KERNELS.items():
            problem = disagreement(check, device)
            print(f"  {name}: {problem or 'agrees with the reference'}", flush=True)
            if problem:
                failures.append(f"{name} on {device}")
    if failures:
        raise CommandError(
            f"{', '.join(failures)} failed. Until that is solved, train under use_backend('reference')."
        )


def installation_warnings(ours: dict[str, str]) -> list[str]:
    warnings = []
    if "gradkit" in ours and len(ours) > 1:
        warnings.append(
            "the root wheel and single packages are both installed. They own the same files, so removing one "
            f"breaks the other. Run `pip uninstall {' '.join(ours)}`, then install one or the other."
        )
    if len(set(ours.values())) > 1:
        warnings.append("the packages have different versions. Install them all from one release.")
    return warnings


def _versions(*names: str) -> dict[str, str]:
    found = {}
    for name in names:
        with contextlib.suppress(metadata.PackageNotFoundError):
            found[name] = metadata.version(name)
    return found
