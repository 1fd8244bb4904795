"""Starts `gpu_checks` from the source tree, with nothing installed but torch. `--help` lists the flags."""

import importlib.util
import os
import sys
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]


def main() -> None:
    began = time.monotonic()
    if not importlib.util.find_spec("torch"):
        sys.exit(
            "gpu-check: this Python has no torch, so it finds no GPU. Pass VENV= or PYTHON= for one that has."
        )
    sources = [str(path) for path in (*ROOT.glob("[!.]*/src"), *ROOT.glob("packages/*/src"), ROOT)]
    sys.path[:0] = sources
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [*sources, os.environ.get("PYTHONPATH")]))

    from gpu_checks import command

    command.main(began)


if __name__ == "__main__":
    main()
