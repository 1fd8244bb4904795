"""Files in Numba's cache that a crash or a full disk has left incomplete."""

import numba
import pytest
import torch

from gradkit.kernels import scale_, use_backend
from gradkit.kernels.cpu import compiling


@pytest.mark.filterwarnings("error")
def test_a_kernel_is_compiled_again_and_its_files_are_replaced(tmp_path, monkeypatch):
    def load_and_run():
        monkeypatch.setattr(compiling, "_compiled", {})
        with use_backend("cpu"):
            scale_(values := torch.ones(3), 2.0)
        assert values.tolist() == [2.0] * 3
        (kernel,) = compiling._compiled.values()
        return "loaded" if kernel.stats.cache_hits else "compiled"

    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))
    assert load_and_run() == "compiled"
    for pattern, kept in (("*.nb?", 0), ("*.nbi", 0.5), ("*.nbc", 0.5)):
        for file in tmp_path.rglob(pattern):
            file.write_bytes(file.read_bytes()[: int(file.stat().st_size * kept)])
        assert [load_and_run(), load_and_run()] == ["compiled", "loaded"]
