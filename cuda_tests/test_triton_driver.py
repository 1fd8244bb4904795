"""What reaches the CUDA driver, and what a warm call costs the host. The kernels get no values here."""

import pytest
import torch
import triton

from gradkit import kernels
from gradkit.kernels.backends.triton import TritonBackend
from gradkit.kernels.triton import tables
from testing.triton_builds import declared_kernels

from .driver.calls import CALLS
from .driver.watching import Driver

SCRATCH = [0, 0]  # Triton appends two pointers to scratch memory, of which ours need none
MANY = 130  # more than one program of AdamW's coefficients takes

pytestmark = pytest.mark.stand_ins
each_call = pytest.mark.parametrize("call", CALLS)


def rounds_of(driver, call):
    """Device 0 is the current one throughout, and the tensors lie on another."""

    def made_on(device, count):
        with torch.cuda.device(device):
            made = call(count)
            torch.cuda.synchronize()  # other streams read its scalars
        return made

    def seen(run, expected, stream):
        with torch.cuda.stream(stream), torch.cuda.device(0):
            found, uploads = driver.launches(run)
            current = torch.cuda.current_device()
        facts = {"stream": stream.cuda_stream, "uploads": uploads, "current device": current}
        return {"found": found, "expected": expected, **facts}

    tables._upload_once.cache_clear()  # or an earlier call at the same addresses may have uploaded these
    few, stream = made_on(1, 0), torch.cuda.Stream(1)
    return {
        "first": seen(*few, stream),
        "other tensors": seen(*made_on(1, MANY), stream),
        "again": seen(*few, stream),
        "other stream": seen(*few, torch.cuda.Stream(1)),
        "other device": seen(*made_on(2, 0), torch.cuda.Stream(2)),
    }


@pytest.fixture(scope="module")
def record(tmp_path_factory):
    driver, launches, costs = Driver(tmp_path_factory.mktemp("driver") / "calls.jsonl"), {}, {}
    with kernels.use_backend(TritonBackend()):
        for name, call in CALLS.items():
            launches[name] = rounds_of(driver, call)
            costs[name] = [driver.cost(call(count)[0]) for count in (0, MANY)]
            torch.cuda.empty_cache()
    return {"launches": launches, "costs": costs}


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
    assert few["gradkit"] <= 85 * launches
    assert max(few["triton"], many["triton"]) <= 25 * launches, "Triton searches for the build again"
