import pytest
import torch

from gradkit.kernels import use_backend


@pytest.fixture(
    params=[
        pytest.param(("reference", "cpu"), id="reference"),
        pytest.param(("cpu", "cpu"), id="cpu"),
        pytest.param(("triton", "cpu"), id="triton"),
        pytest.param(("reference", "cuda"), id="reference-gpu", marks=pytest.mark.gpu),
        pytest.param(("triton", "cuda"), id="triton-gpu", marks=pytest.mark.gpu),
    ]
)
def device(request):
    """Runs the test once on each back end, and gives the device that its tensors belong on."""
    backend, device = request.param
    if request.param == ("triton", "cpu") and torch.cuda.is_available():
        pytest.skip("Triton's interpreter is off where there is a GPU")
    with use_backend(backend):
        yield device


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)
