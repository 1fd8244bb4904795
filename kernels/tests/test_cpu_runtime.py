"""The Numba back end among threads, forks, other processors and the disk cache."""

import os
import shutil
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numba
import pytest
import torch
from torch.utils.data import DataLoader

import gradkit.kernels
from gradkit.kernels import (
    cast_scale_accumulate_,
    norm_from_power_sums,
    power_sums,
    scale_,
    sum_of_squares,
    sum_rows_,
    use_backend,
)
from gradkit.kernels.cpu import compiling

from .values import BF16, FP32

LENGTH = 2**20 + 3  # enough for four threads


@pytest.fixture
def set_threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


def run_python(code, **environment):
    command = [sys.executable, "-c", code]
    result = subprocess.run(
        command, env=os.environ | environment, capture_output=True, text=True, timeout=120
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return result


def test_no_bit_depends_on_the_number_of_threads(set_threads):
    rows, small = torch.randn(2, LENGTH).bfloat16(), [torch.randn(700) for _ in range(900)]
    results = []
    for count in (1, 2, 3):
        set_threads(count)
        dst = torch.zeros(LENGTH)
        cast_scale_accumulate_(dst, rows[0], 0.3)
        results.append([dst, sum_rows_(dst, rows), *(power_sums([small, [dst]], p) for p in (2.0, 3.0))])
    assert all(all(map(torch.equal, result, results[0])) for result in results[1:])


@pytest.mark.parametrize("p", [2.0, 1.0, 3.0])
def test_spans_of_very_different_magnitudes_merge(p):
    values = torch.zeros(LENGTH, dtype=torch.float64)
    values[[5, -5]] = torch.tensor([3e-300, 4e-301], dtype=torch.float64)
    norms = norm_from_power_sums(power_sums([[values], [values, values.new_full((1,), 1e300)]], p), p)
    assert norms.tolist() == pytest.approx([(3**p + 0.4**p) ** (1 / p) * 1e-300, 1e300], rel=1e-12, abs=0)


def test_several_threads_call_at_once(set_threads):
    set_threads(3)

    def work(value):
        dst, src = torch.zeros(LENGTH), torch.full((LENGTH,), value, dtype=BF16)
        for _ in range(20):
            cast_scale_accumulate_(dst, src)
        return sum_of_squares(dst).item()

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(work, range(8))) == [(20 * value) ** 2 * LENGTH for value in range(8)]


def test_python_runs_while_a_kernel_does(set_threads):
    set_threads(1)
    dst, src = torch.zeros(2**24), torch.ones(2**24, dtype=BF16)
    cast_scale_accumulate_(dst, src)
    view, stop = dst.numpy(), threading.Event()

    def work():
        for _ in range(500):
            if not stop.is_set():
                cast_scale_accumulate_(dst, src)

    worker = threading.Thread(target=work)
    worker.start()
    while worker.is_alive() and not stop.is_set():
        # The middle is ahead of the end only during a pass, and only if that pass began before the read.
        if view[2**23] > view[-1]:
            stop.set()
    worker.join()
    assert stop.is_set()


def squares_and_helpers(values):
    torch.set_num_threads(1)
    sum_of_squares(values)
    alone = threading.active_count()
    torch.set_num_threads(2)
    return sum_of_squares(values).item(), threading.active_count() - alone


def test_a_forked_worker_starts_threads_of_its_own_as_torch_allows(set_threads):
    set_threads(2)
    values = torch.ones(LENGTH, dtype=FP32)
    assert sum_of_squares(values).item() == LENGTH
    options = {"num_workers": 1, "multiprocessing_context": "fork", "timeout": 60}
    loader = DataLoader([values], batch_size=None, collate_fn=squares_and_helpers, **options)
    assert list(loader) == [(LENGTH, 1)]


# Prints the result, and how many kernels came from disk.
DOUBLE = """
import torch
from gradkit.kernels import scale_
from gradkit.kernels.cpu.compiling import _compiled
values = torch.full((1,), 3.0)
scale_(values, 2.0)
print(values.item(), sum(len(kernel.stats.cache_hits) for kernel in _compiled.values()))
"""


@pytest.fixture
def install(tmp_path):
    """A copy of the package, and the environment that runs it."""
    package = tmp_path / "gradkit" / "kernels"
    shutil.copytree(
        Path(gradkit.kernels.__file__).parent, package, ignore=shutil.ignore_patterns("__pycache__")
    )
    return package, {"PYTHONPATH": str(tmp_path), "NUMBA_CACHE_DIR": ""}


@pytest.mark.slow
def test_the_disk_cache_is_used_until_any_source_file_changes(install):
    package, environment = install
    assert run_python(DOUBLE, **environment).stdout == "6.0 0\n"
    assert run_python(DOUBLE, **environment).stdout == "6.0 1\n"
    loops = package / "ops" / "elementwise" / "cpu.py"
    loops.write_text(loops.read_text().replace("* rest", "+ rest"))
    assert run_python(DOUBLE, **environment).stdout == "5.0 0\n"


@pytest.mark.slow
def test_an_install_with_nowhere_to_write_works_after_one_warning(install):
    package, environment = install
    blocked = package / "cpu" / "__pycache__"
    blocked.touch()  # a file in the folder's place stops root too, whom permissions do not
    result = run_python(DOUBLE, **environment, HOME=str(blocked), XDG_CACHE_HOME=str(blocked))
    assert result.stdout == "6.0 0\n"
    assert result.stderr.count("Set NUMBA_CACHE_DIR") == 1


@pytest.mark.slow
def test_a_processor_without_fp16_instructions_or_settings_of_its_own_computes_alike(tmp_path):
    large = Path(__file__).with_name("test_cpu_loops.py")
    streaming = f"{large}::test_large_outputs_match_the_reference_bit_for_bit"
    rounding = f"{Path(__file__).with_name('test_formulas.py')}::test_all_16_bit_values_and_ties"
    arguments = [
        f"{rounding}[cpu-float16]",
        f"{streaming}[on a cache line-torch.float16]",
        "-p",
        "no:cacheprovider",
    ]
    code = f"import pytest; raise SystemExit(pytest.main({arguments}))"
    run_python(
        code, NUMBA_CPU_NAME="generic", NUMBA_CACHE_DIR=str(tmp_path), PYTEST_DISABLE_PLUGIN_AUTOLOAD="1"
    )


@pytest.mark.filterwarnings("error")
def test_files_that_a_crash_left_incomplete_are_replaced(tmp_path, monkeypatch):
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
