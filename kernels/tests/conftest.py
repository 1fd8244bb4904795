import contextlib
import importlib.util

import pytest
import torch

from gradkit.kernels import use_backend
from testing.interpreter import patching_once_a_launch

# Triton's interpreter is on only where there is no GPU.
BACK_ENDS = [pytest.param(("reference", "cpu"), id="reference"), pytest.param(("cpu", "cpu"), id="cpu")]
if torch.cuda.is_available():
    BACK_ENDS += [
        pytest.param((name, "cuda"), id=f"{name}-gpu", marks=pytest.mark.gpu)
        for name in ("reference", "triton")
    ]
else:
    BACK_ENDS.append(pytest.param(("triton", "cpu"), id="triton"))


@pytest.fixture(params=BACK_ENDS)
def device(request):
    """Runs the test once on each back end, and gives the device that its tensors belong on."""
    backend, device = request.param
    with use_backend(backend):
        yield device


@pytest.fixture(params=[each for each in BACK_ENDS if "reference" not in each.id])
def fused_device(request):
    """As `device`, without the reference."""
    backend, device = request.param
    with use_backend(backend):
        yield device


@pytest.fixture(scope="module", autouse=True)
def _quick_interpreter():
    is_interpreted = not torch.cuda.is_available() and importlib.util.find_spec("triton")
    with patching_once_a_launch() if is_interpreted else contextlib.nullcontext():
        yield


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """`slow_when_interpreted` makes slow only the case in Triton's interpreter, which takes far longer."""
    for item in items:
        is_interpreted = hasattr(item, "callspec") and item.callspec.params.get("device") == ("triton", "cpu")
        if is_interpreted and item.get_closest_marker("slow_when_interpreted"):
            item.add_marker(pytest.mark.slow)


def pytest_configure(config):
    config.addinivalue_line("markers", "slow_when_interpreted: slow on Triton's interpreter alone")
