"""Which back end runs, and what happens when its library is missing."""

import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch

from gradkit.kernels import (
    GradkitError,
    ReferenceBackend,
    backend_for,
    cast_scale_accumulate_,
    scale_,
    use_backend,
)


def test_the_default_follows_the_device():
    assert [backend_for(device).name for device in ("cpu", "cuda", "meta")] == ["cpu", "triton", "reference"]


def test_a_choice_nests_and_ends_with_its_block():
    with use_backend("reference"):
        with pytest.raises(KeyError), use_backend("cpu"):
            raise KeyError
        assert backend_for("cpu").name == "reference"
    assert backend_for("cpu").name == "cpu"


@pytest.mark.parametrize("backend", ["cuda", object(), ReferenceBackend], ids=["name", "object", "class"])
def test_what_is_no_back_end_is_refused(backend):
    with pytest.raises(GradkitError, match="back end"), use_backend(backend):
        pass


def test_a_back_end_needs_the_eight_released_kernels_and_no_more():
    released = ["accumulate", "add_cast", "scale", "power_sums", "sum_rows", "pack_int8", "sum_int8", "adamw"]
    own = SimpleNamespace(name="own", **{name: getattr(ReferenceBackend(), name) for name in released})
    with use_backend(own):
        assert backend_for("cpu") is own
    del own.sum_int8
    with pytest.raises(GradkitError, match="not a back end"), use_backend(own):
        pass


def test_a_back_end_refuses_a_device_that_it_does_not_serve_before_any_write():
    tensors = [torch.ones(3), torch.ones(3, device="meta")]
    with use_backend("cpu"), pytest.raises(GradkitError, match="cannot run on meta"):
        scale_(tensors, 2.0)
    assert tensors[0].tolist() == [1] * 3


def test_a_back_end_of_your_own_gets_one_plain_launch_for_each_pairing_of_dtypes():
    launches = []

    class Recording(ReferenceBackend):
        name = "recording"

        def accumulate(self, dst, src, scale, overwrite):
            assert all(tensor.is_contiguous() and tensor.numel() for tensor in (*dst, *src))
            launches.append((len(dst), src[0].dtype))
            super().accumulate(dst, src, scale, overwrite)

    dst = [torch.zeros(3), torch.zeros(0), torch.zeros(2, 3).t(), torch.zeros(3)]
    src = [torch.ones_like(tensor) for tensor in dst[:3]] + [torch.ones(3).half()]
    with use_backend(Recording()):
        cast_scale_accumulate_(dst, src)
        scale_(dst, 2.0)
    assert launches == [(2, torch.float32), (1, torch.float16)]
    assert all((tensor == 2).all() for tensor in dst)


WITH_ONLY_TORCH = """
import sys, warnings
sys.modules["numpy"] = None
import pytest, torch
loaded = set(sys.modules)
import gradkit.kernels as kernels
assert not {"numba", "llvmlite", "triton"} & (set(sys.modules) - loaded)

sys.modules["numba"] = sys.modules["triton"] = None
with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    values = torch.ones(2)
    for _ in range(2):
        kernels.scale_(values, 2.0)
        assert kernels.backend_for("cuda").name == "reference"
assert values.tolist() == [4, 4]
first, second = (str(warning.message) for warning in caught)
assert "pip install numba" in first and "pip install triton" in second
with pytest.raises(kernels.GradkitError, match="pip install numba"), kernels.use_backend("cpu"):
    pass
"""


def test_with_only_torch_the_reference_runs_after_one_warning():
    # Any import of Numba fails here too, since it needs NumPy.
    subprocess.run([sys.executable, "-c", WITH_ONLY_TORCH], check=True, timeout=120)
