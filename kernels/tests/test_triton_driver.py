"""What reaches the CUDA driver, and what a warm call costs the host, without a GPU.

Triton's real compiler and C launcher run against the libcuda of `stub_driver/`, in a process of their own.
"""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from .stub_driver.calls import CALLS
from .test_triton_builds import declared_kernels

triton = pytest.importorskip("triton")

HERE = Path(__file__).parent
COMPILER = os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")  # as Triton looks for one
SCRATCH = [0, 0]  # Triton appends two pointers to scratch memory, of which ours need none

pytestmark = pytest.mark.skipif(not COMPILER, reason="needs a C compiler")
each_call = pytest.mark.parametrize("call", CALLS)


@pytest.fixture(scope="module")
def record(tmp_path_factory):
    folder, headers = (
        tmp_path_factory.mktemp("driver"),
        Path(triton.__file__).parent / "backends/nvidia/include",
    )
    options = ["-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", f"-I{headers}", "-o", folder / "libcuda.so.1"]
    subprocess.run([COMPILER, HERE / "stub_driver/libcuda.c", *options], check=True)
    environment = {
        **os.environ,
        "TRITON_INTERPRET": "0",
        "TRITON_LIBCUDA_PATH": str(folder),
        # First, so that a real driver is never loaded.
        "LD_LIBRARY_PATH": os.pathsep.join(filter(None, [str(folder), os.environ.get("LD_LIBRARY_PATH")])),
    }
    done = subprocess.run(
        [sys.executable, "-m", "stub_driver"], cwd=HERE, env=environment, capture_output=True
    )
    assert done.returncode == 0, done.stderr.decode()
    return json.loads(done.stdout)


def by_name(launch):
    """As the kernel reads it: the nth value in the driver's hands is its nth parameter."""
    signature = declared_kernels()[launch["kernel"]].fn.__annotations__
    names = [name for name, kind in signature.items() if kind is triton.language.int64]
    assert launch["parameters"][len(names) :] == SCRATCH
    parameters = dict(zip(names, launch["parameters"], strict=False))
    return {**{key: launch[key] for key in ("kernel", "grid", "block")}, "parameters": parameters}


def test_every_kernel_is_covered(record):
    launched = {each["kernel"] for rounds in record["launches"].values() for each in rounds["first"]["found"]}
    assert launched == set(declared_kernels())


@each_call
def test_the_driver_gets_the_right_grid_block_and_parameters(record, call):
    for name, seen in record["launches"][call].items():
        assert list(map(by_name, seen["found"])) == seen["expected"], name


@each_call
def test_launches_go_to_the_current_stream_of_the_tensors_device(record, call):
    for name, seen in record["launches"][call].items():
        assert {launch["stream"] for launch in seen["found"]} == {seen["stream"]}, name
        assert seen["current device"] == 0, name


@each_call
def test_each_device_loads_a_build_once(record, call):
    loaded = {
        name: [each["function"] for each in seen["found"]] for name, seen in record["launches"][call].items()
    }
    assert set(loaded.pop("other device")).isdisjoint(loaded["first"])
    assert list(loaded.values()) == [loaded["first"]] * len(loaded)


def test_other_dtypes_and_modes_get_other_builds(record):
    calls = [
        "squares",
        "magnitudes",
        "cubes",
        "least_magnitude",
        "sum_rows",
        "sum_rows_without_squares",
        "sum_int8",
    ]
    assert len({record["launches"][call]["again"]["found"][0]["function"] for call in calls}) == len(calls)


@pytest.mark.parametrize(
    ("call", "tables"), [("accumulate", 1), ("squares", 1), ("prepared_adamw", 2), ("sum_rows", 0)]
)
def test_a_table_is_uploaded_once_for_each_stream(record, call, tables):
    uploads = {name: seen["uploads"] for name, seen in record["launches"][call].items()}
    assert uploads == {**dict.fromkeys(uploads, tables), "again": 0}


@each_call
def test_a_warm_call_asks_the_driver_for_its_launches_alone(record, call):
    launches = len(record["launches"][call]["first"]["expected"])
    for cost in record["costs"][call]:
        assert cost["driver"] == {"cuCtxGetCurrent": launches, "cuLaunchKernelEx": launches}
        # Unprepared, it makes the 1 that the steps gain anew, and the allocator may put that anywhere.
        assert cost["uploads"] <= call.startswith("adamw")


@each_call
def test_a_warm_call_makes_few_python_calls(record, call):
    launches = len(record["launches"][call]["first"]["expected"])
    few, many = (cost["python"] for cost in record["costs"][call])
    assert many["gradkit"] <= few["gradkit"] + 5, "some work is done for each tensor"
    assert few["gradkit"] <= 80 * launches
    assert max(few["triton"], many["triton"]) <= 25 * launches, "Triton searches for the build again"
