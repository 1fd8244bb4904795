import pytest
import torch

from gradkit import kernels
from gradkit.tools.kernel_table import KERNELS
from testing.command import gradkit


class NeverScales(kernels.ReferenceBackend):
    name = "idle"

    def scale(self, tensors, factor):
        pass


def test_every_kernel_agrees():
    status, output, _ = gradkit("doctor")
    assert (status, "Warning" in output) == (0, False)
    assert "the cpu back end" in output
    assert output.count("agrees with the reference") == len(KERNELS) * (1 + torch.cuda.device_count())


def test_a_wrong_kernel_is_named():
    with kernels.use_backend(NeverScales()):
        status, output, errors = gradkit("doctor")
    assert (status, "scale: FAILED" in output, "scale on cpu" in errors) == (1, True, True)


def test_an_apple_gpu_is_pointed_out_and_never_chosen(monkeypatch):
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    with kernels.use_backend("reference"):
        status, output, _ = gradkit("doctor")
    assert (status, "gradkit refuses it" in output) == (0, True)
    for command in (["train"], ["bench", "kernels"]):
        status, _, errors = gradkit(*command, "--device=mps")
        assert (status, "'mps' is not one of 'auto', 'cpu', 'cuda'" in errors) == (2, True)


@pytest.mark.slow
def test_the_root_wheel_beside_a_package_is_pointed_out(tmp_path, monkeypatch):
    for name in ("gradkit", "gradkit_clip"):
        (tmp_path / f"{name}-0.1.0.dist-info").mkdir()
        (tmp_path / f"{name}-0.1.0.dist-info/METADATA").write_text(f"Name: {name}\nVersion: 0.1.0\n")
    monkeypatch.syspath_prepend(tmp_path)
    assert "pip uninstall gradkit gradkit-clip" in gradkit("doctor")[1]
