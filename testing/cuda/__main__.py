"""Runs Python on the stand-ins for CUDA, as in `python -m testing.cuda 2.11.0 script.py`."""

import argparse
import os
import platform
import sys
from pathlib import Path

from testing.cuda.build import set_up

HERE = Path(__file__).resolve().parent

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("torch", help="a version that PyPI has. It is installed below this Python's environment")
parser.add_argument("arguments", nargs=argparse.REMAINDER, help="for Python")
flags = parser.parse_args()
if (sys.platform, platform.machine()) != ("linux", "x86_64"):
    sys.exit("The stand-ins for CUDA need Linux on x86-64.")
folder = Path(sys.prefix, "cuda", flags.torch)
set_up(folder, flags.torch)

for name, first in [
    ("PYTHONPATH", [HERE / "startup", folder / "site", HERE.parents[1]]),
    ("LD_LIBRARY_PATH", [folder / "lib"]),  # first, so that a real driver is never loaded
]:
    os.environ[name] = os.pathsep.join(map(str, filter(None, [*first, os.environ.get(name)])))
os.environ.update(CUDA_STAND_INS=str(folder / "lib"), TRITON_LIBCUDA_PATH=str(folder / "lib"))
os.environ.update(OMP_NUM_THREADS="1", TRITON_CACHE_DIR=str(folder / "triton-cache"))
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # or each rank would compile torch's sources again
os.execv(sys.executable, [sys.executable, *flags.arguments])
