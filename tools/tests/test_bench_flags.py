"""What `gradkit bench` refuses before it measures anything."""

import pytest

from testing.command import gradkit

QUICK = ["--device=cpu", "--size=3000", "--repeats=2", "--threads=1"]


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--size=lots", "Cannot read the size"),
        ("--only=nothing", "Choose from accumulate"),
        ("--dtype=fp8", "Choose from bf16"),
        ("--backend=nowhere:Class", "Cannot load"),
        ("--backend=:Class", "Cannot load"),
        ("--backend=.here:Class", "Cannot load"),
        ("--size=1000000G", "out of memory"),
        ("--json=no/such/folder.json", "Cannot write"),
        ("--plot=picture.bmp", ".png"),
    ],
)
def test_bad_flags_of_kernels_get_one_line(flag, message):
    status, _, errors = gradkit("bench", "kernels", *QUICK, flag)
    assert (status, errors.count("\n")) == (1, 1)
    assert message in errors


@pytest.mark.parametrize("size", ["nan", "inf"])
def test_megabytes_must_be_finite(size):
    status, _, errors = gradkit("bench", "collectives", f"--megabytes={size}")
    assert (status, "Invalid value" in errors) == (2, True)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("training --width=10", "multiple of 4"),
        ("training --width=65536 --layers=1024", "out of memory"),
        ("training --peer=flat", "Choose from static"),
        ("diagnostics", "Start two or more"),
        ("step --peer=nobody", "Choose from default-wire"),
    ],
)
def test_bad_flags_of_other_suites_get_one_line(flags, message):
    status, _, errors = gradkit("bench", *flags.split(), "--ranks=1", "--device=cpu")
    assert (status, errors.count("\n"), message in errors) == (1, 1, True)
