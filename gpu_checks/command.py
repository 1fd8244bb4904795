"""Checks gradkit on this machine's GPUs, within ten minutes, and writes a report."""

import argparse
import platform
import signal
import sys
from importlib import metadata
from pathlib import Path

import torch

from gpu_checks.commands import ROOT
from gpu_checks.parts import PARTS, Job, all_jobs
from gpu_checks.report import Report
from gpu_checks.schedule import Settings, run_jobs
from testing.ranks import PRELOAD


def main(began: float) -> None:
    """`began` is when the process did, by `time.monotonic`, since importing torch counts toward the limit."""
    parser = _parser()
    flags = parser.parse_args()
    if not min(flags.seconds, flags.patience, flags.worlds) > 0:
        parser.error("--seconds, --patience and --worlds must be above 0")
    kind, folder = flags.device, flags.out.resolve()
    gpus = torch.cuda.device_count() if kind == "cuda" and torch.cuda.is_available() else 0
    jobs = [job for job in all_jobs(kind, gpus, folder, short=flags.short) if _is_wanted(job, flags)]
    if not jobs:
        parser.error("no check is left. --all --list shows them all")
    if flags.list:
        print(*jobs, sep="\n")
        return
    if kind == "cuda" and not gpus:
        sys.exit(f"gpu-check: torch {torch.__version__} finds no GPU, so nothing was checked.")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        report = Report(folder / "report.md", _machine(gpus, flags.short), jobs)
    except OSError as error:
        sys.exit(f"gpu-check: cannot write to {folder}: {error.strerror}. Pass another --out.")
    print(f"Running {len(jobs)} checks. The report is {folder / 'report.md'}.", flush=True)
    settings = Settings(kind, gpus, folder, began + flags.seconds, flags.patience, flags.worlds, flags.short)
    PRELOAD.extend(["gpu_checks.schedule", "torch.distributed.checkpoint"])
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that no rank is left on the GPU
    try:
        run_jobs(jobs, settings, report)
    except KeyboardInterrupt:
        print("Interrupted.")
    print(report.summary())
    sys.exit(not report.passed)


def _is_wanted(job: Job, flags: argparse.Namespace) -> bool:
    if job.part in flags.skip or flags.match not in str(job):
        return False
    if flags.only:
        return job.part in flags.only
    return flags.all or bool(flags.match) or job.is_default


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__, epilog=f"The parts are {', '.join(PARTS)}.")
    add = parser.add_argument
    for flag, meaning in [("--only", "run only these parts"), ("--skip", "leave these parts out")]:
        add(flag, nargs="+", action="extend", default=[], choices=PARTS, metavar="PART", help=meaning)
    add("--all", action="store_true", help="every part, which takes far longer than ten minutes")
    add("--match", default="", metavar="TEXT", help="run only the checks whose line in --list has this text")
    add("--list", action="store_true", help="name the checks, and run none")
    add("--device", choices=["cuda", "cpu"], default="cuda", help="cpu runs the same checks on gloo")
    add("--short", action="store_true", help="toy sizes, and fewer checks on 4 ranks")
    add("--out", type=Path, default=ROOT / "build/gpu-check", help="the report's folder")
    add("--seconds", type=float, default=570, help="for the whole run (default: %(default)s)")
    add(
        "--patience",
        type=float,
        default=120,
        help="seconds until a check counts as hung (default: %(default)s)",
    )
    add("--worlds", type=int, default=1, help="groups of ranks that run side by side (default: %(default)s)")
    return parser


def _machine(gpus: int, short: bool) -> str:
    versions = [f"Python {platform.python_version()}", f"torch {torch.__version__}"]
    versions += [f"Triton {found.version}" for found in metadata.distributions(name="triton")][:1]
    if gpus:
        versions.append(f"NCCL {'.'.join(map(str, torch.cuda.nccl.version()))}")
        where = f"{gpus} x {torch.cuda.get_device_name(0)}"
    else:
        where = "No GPU was used. The ranks ran on gloo, with no streams, and each replay was an eager step"
    return f"{where}. {', '.join(versions)}.{' Toy sizes.' * short}"
