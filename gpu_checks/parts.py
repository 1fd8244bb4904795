"""The parts that `--only` picks from."""

import importlib.util
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from gpu_checks.checks import (
    buffers,
    capture,
    checkpoints,
    fsdp,
    hooks,
    kernels,
    muon,
    offload,
    rules,
    step,
    streams,
    timings,
)
from gpu_checks.commands import ROOT, Command
from gpu_checks.trial import Check


class Job(NamedTuple):
    part: str
    work: Check | Command
    ranks: int = 1

    @property
    def is_timed(self) -> bool:
        return self.part.startswith("time-")

    @property
    def is_default(self) -> bool:
        named = _BY_DEFAULT.get((self.part, self.ranks), ())
        return self.part in _WHOLE_BY_DEFAULT or self.work.name in named

    def __str__(self) -> str:
        if isinstance(self.work, Command):
            return f"{self.part}: {self.work.name}"
        return f"{self.part} on {self.ranks} rank{'s' * (self.ranks > 1)}: {self.work.name}"


# Each part's checks, and the numbers of ranks that they run on.
CHECKS: dict[str, tuple[Callable[[int], list[Check]], tuple[int, ...]]] = {
    "kernels": (kernels.checks, (1,)),
    "rules": (rules.checks, (1,)),
    "streams": (streams.checks, (1, 2, 4)),
    "buffers": (buffers.checks, (2, 4)),
    "hooks": (hooks.checks, (2, 4)),
    "fsdp": (fsdp.checks, (2, 4)),
    "step": (step.checks, (1, 2, 4)),
    "muon": (muon.checks, (2, 4)),
    "offload": (offload.checks, (1, 2)),
    "capture": (capture.checks, (1, 2)),
    "checkpoints": (checkpoints.checks, (2, 4)),
    "time-kernels": (timings.of_kernels, (1,)),
    "time-step": (timings.of_the_step, (1,)),
    "time-compiled": (timings.beside_compiled_peers, (1,)),
}
PARTS = [*CHECKS, "tests", "doctor", "train", "time-ranks"]

# With no part named: what only a real GPU can show, and then one check of each route, on at most two ranks.
_WHOLE_BY_DEFAULT = ("kernels", "rules", "time-kernels", "time-step")
_BY_DEFAULT = {
    ("step", 1): ["no buffers", "all-reduce, bf16 wire, bf16 weights", "all-reduce, compact_sums=True"],
    ("offload", 1): ["no buffers, AdamW, int8 state"],
    ("capture", 1): ["all-reduce"],
    ("streams", 2): ["direct, bf16 wire"],
    ("hooks", 2): ["bf16_hook, gradient_as_bucket_view"],
    ("fsdp", 2): ["FSDP2, bf16 wire: composed step"],
    ("step", 2): [
        "all-reduce",
        "ZeRO-2, bf16 wire, bf16 weights",
        "ZeRO-1, int8 wire",
        "ZeRO-1, large, overlap_gather=True",
        "LossScale, TokenMean and SkipNonFinite: ZeRO-2, static_graph=True",
    ],
    ("muon", 2): ["ZeRO-1, matmul_dtype=None"],
    ("capture", 2): ["ZeRO-1"],
    ("checkpoints", 2): ["async_save_checkpoint on ZeRO-1; load on FSDP2"],
}


def all_jobs(kind: str, gpus: int, folder: Path, *, short: bool) -> list[Job]:
    jobs = [
        Job(part, check, ranks)
        for part, (checks, sizes) in CHECKS.items()
        for ranks in sizes
        for check in checks(ranks)
    ]
    if short:  # four ranks are the dearest, so they keep only what two cannot do
        on_two = {(job.part, job.work.name) for job in jobs if job.ranks == 2}
        jobs = [job for job in jobs if job.ranks != 4 or (job.part, job.work.name) not in on_two]

    def gradkit(name: str, *flags: str, gpus: int = 0) -> Command:
        return Command(
            f"gradkit {name}", ["-m", "gradkit.tools", *name.split(), *flags], ("typer", "rich"), gpus
        )

    def bench(suite: str) -> Command:
        flags = ["--device", kind, "--ranks", str(gpus), "--json", str(folder / f"{suite}.json")]
        return gradkit(f"bench {suite}", *flags, gpus=2)

    return [
        *jobs,
        Job("tests", _gpu_tests()),
        Job("doctor", gradkit("doctor")),
        Job("train", gradkit("train", "--device", kind, "--steps", "2" if short else "50")),
        Job("time-ranks", bench("collectives")),
        Job("time-ranks", bench("step")),
    ]


def marked_tests() -> list[str]:
    """Only these are collected, since other files import libraries that no GPU test needs."""
    files = [
        file
        for tests in ("*tests", "[!.]*/tests", "packages/*/tests")
        for file in ROOT.glob(f"{tests}/**/*.py")
    ]
    marked = {file for file in files if "pytest.mark.gpu" in file.read_text(encoding="utf-8")}
    folders = {file.parent for file in marked if file.name == "conftest.py"}
    paths = folders | {file for file in marked if file.parent not in folders}
    return sorted(str(path.relative_to(ROOT)) for path in paths)


def _gpu_tests() -> Command:
    flags = ["-q", "-m", "gpu", "--tb=short", "--no-summary", "-p", "gpu_checks.early_failures"]
    flags += ["--continue-on-collection-errors"]
    if importlib.util.find_spec("xdist"):
        flags += ["-n", "2", "--dist", "loadfile"]
    packages = ("pytest", "hypothesis", "numpy", "numba")
    return Command("pytest -m gpu", ["-m", "pytest", *flags, *marked_tests()], packages, gpus=1)
