import os

import pytest


def pytest_runtest_setup(item):
    if item.get_closest_marker("stand_ins") and "CUDA_STAND_INS" not in os.environ:
        pytest.skip("needs the stand-ins for CUDA")
