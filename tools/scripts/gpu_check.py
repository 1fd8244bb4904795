"""Runs the GPU tests and the benchmarks from the source tree, within ten minutes, and writes a report."""

import argparse
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
GRADKIT = [sys.executable, "-m", "gradkit.tools"]


def jobs(gpus: int, folder: Path) -> list[tuple[str, list[str], int]]:
    """Each job's name, its command and its share of the ten minutes, in seconds."""

    def bench(suite: str, *flags: str) -> list[str]:
        return [*GRADKIT, "bench", suite, "--device", "cuda", "--json", str(folder / f"{suite}.json"), *flags]

    return [
        ("doctor", [*GRADKIT, "doctor"], 45),
        ("tests", [sys.executable, "-m", "pytest", "-q", "-m", "gpu"], 300),
        ("kernels", bench("kernels"), 70),
        *([("collectives", bench("collectives", "--ranks", str(gpus)), 55)] if gpus > 1 else []),
        ("step", bench("step", "--ranks", str(gpus)), 70),
        ("train", [*GRADKIT, "train", "--device", "cuda", "--steps", "50"], 45),
    ]


def run(command: list[str], seconds: float) -> tuple[str, str]:
    sources = [
        *ROOT.glob("[!.]*/src"),
        *ROOT.glob("packages/*/src"),
        *filter(None, [os.environ.get("PYTHONPATH")]),
    ]
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(map(str, sources))}
    process = subprocess.Popen(
        command,
        cwd=ROOT,
        env=environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
    )
    try:
        output = process.communicate(timeout=seconds)[0]
    except (subprocess.TimeoutExpired, KeyboardInterrupt) as error:
        os.killpg(process.pid, signal.SIGKILL)
        if isinstance(error, KeyboardInterrupt):
            raise
        return "ran out of time", process.communicate()[0]
    return "passed" if process.returncode == 0 else "failed", output


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=ROOT / "build/gpu-check", help="the report's folder")
    folder = parser.parse_args().out.resolve()
    try:
        import torch
    except ImportError:
        sys.exit(
            "gpu-check: this Python has no torch, so it finds no GPU. Pass VENV= or PYTHON= for one that has."
        )
    if not torch.cuda.is_available():
        sys.exit(f"gpu-check: torch {torch.__version__} finds no GPU, so nothing was checked.")
    folder.mkdir(parents=True, exist_ok=True)
    report, outcomes = [f"# {torch.cuda.device_count()} x {torch.cuda.get_device_name()}\n"], []
    deadline = time.monotonic()
    for name, command, seconds in jobs(torch.cuda.device_count(), folder):
        deadline += seconds  # what one job leaves, the next may use
        outcome, output = run(command, deadline - time.monotonic())
        print(f"{name}: {outcome}", flush=True)
        outcomes.append(outcome)
        report.append(f"## {name}: {outcome}\n\n```\n{output.rstrip()}\n```\n")
        (folder / "report.md").write_text("\n".join(report), encoding="utf-8")
    print(f"The report is {folder / 'report.md'}.")
    sys.exit(set(outcomes) != {"passed"})


if __name__ == "__main__":
    main()
