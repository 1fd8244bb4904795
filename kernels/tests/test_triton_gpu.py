"""What only a GPU shows: streams, host waits, CUDA graphs and very long tensors."""

import math
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from gradkit.kernels import (
    AdamWSettings,
    AdamWTensors,
    adamw_,
    add_cast_,
    cast_scale_accumulate_,
    int8_bytes,
    pack_int8_,
    power_sums,
    scale_,
    sum_int8_,
    sum_of_squares,
    sum_rows_,
    use_backend,
)
from gradkit.tools.bench.torch_private import keep_gpu_busy

pytestmark = pytest.mark.gpu
pytest.importorskip("triton")

BF16, FP32 = torch.bfloat16, torch.float32
LENGTHS = [1, 5000, 1 << 18]


class Step:
    """Every kernel once, on seeded tensors. Any one that runs early, late or on a wrong table shows."""

    def __init__(self, device="cuda"):
        generator = torch.Generator().manual_seed(0)

        def column(dtype):
            return [torch.rand(length, generator=generator).to(device, dtype) for length in LENGTHS]

        self.grads, self.totals, self.wire = column(BF16), column(FP32), column(BF16)
        self.masters, self.means, self.variances = column(FP32), column(FP32), column(FP32)
        self.weights = [master.to(BF16) for master in self.masters]
        self.steps = [torch.zeros((), device=device) for _ in LENGTHS]
        self.payload = torch.zeros(int8_bytes(LENGTHS[-1]), dtype=torch.uint8, device=device)
        self.lr = torch.tensor(0.01, device=device)
        self.skip = torch.tensor(False, device=device)
        self.norms = torch.zeros(3, dtype=torch.float64, device=device)

    def run(self):
        cast_scale_accumulate_(self.totals, self.grads, 0.5)
        add_cast_(self.wire, self.totals, self.grads, self.lr)
        scale_(self.totals, self.lr)
        pack_int8_(self.payload, self.wire[-1])
        self.norms[0].copy_(sum_int8_(self.totals[-1], self.payload[None]))
        self.norms[1].copy_(sum_rows_(self.totals[1], self.wire[1][None], own=self.grads[1]))
        self.norms[2].copy_(sum_of_squares(self.totals))
        tensors = AdamWTensors(
            self.weights, self.totals, self.means, self.variances, self.steps, self.masters
        )
        adamw_(tensors, AdamWSettings(self.lr), factor=self.lr, skip=self.skip)

    def results(self):
        return [tensor.cpu() for tensor in (*self.totals, *self.masters, *self.steps, self.norms)]


def assert_identical(step, other):
    torch.testing.assert_close(step.results(), other.results(), rtol=0, atol=0)


@pytest.fixture
def expected():
    """One step on the default stream, which also compiles the kernels."""
    step = Step()
    step.run()
    torch.cuda.synchronize()
    return step


def test_a_step_is_the_reference_s(expected):
    step = Step()
    with use_backend("reference"):
        step.run()
    torch.testing.assert_close(expected.results(), step.results(), rtol=1e-6, atol=1e-8)


def test_the_host_never_waits(expected):
    step = Step()
    torch.cuda.set_sync_debug_mode("error")
    try:
        step.run()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert_identical(step, expected)


def test_kernels_queue_behind_the_work_of_a_side_stream_on_another_thread(expected):
    step, stream = Step(), torch.cuda.Stream()
    late = [grad.clone() for grad in step.grads]
    for grad in step.grads:
        grad.fill_(math.nan)
    torch.cuda.synchronize()

    def work():
        with torch.cuda.stream(stream):
            keep_gpu_busy(0.5)
            for grad, values in zip(step.grads, late, strict=True):
                grad.copy_(values)
            step.run()

    with ThreadPoolExecutor(1) as pool:
        pool.submit(work).result()
    stream.synchronize()
    assert_identical(step, expected)


def test_tables_survive_a_host_that_runs_far_ahead():
    values = torch.ones(3000, 4, device="cuda")  # more tables than are cached
    scale_(values, 2.0)
    keep_gpu_busy(0.5)
    for index, row in enumerate(values):
        scale_(row, float(index))
    assert values.tolist() == [[2.0 * index] * 4 for index in range(3000)]


def test_kernels_follow_their_tensors_to_another_device(expected):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    step = Step("cuda:1")
    step.run()
    assert torch.cuda.current_device() == 0
    assert_identical(step, expected)


@pytest.mark.usefixtures("expected")
def test_a_graph_replays_with_new_scalars_after_other_tables_have_come_and_gone():
    eager, captured, graph = Step(), Step(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured.run()
    for lr, skip in [(0.01, False), (0.5, True), (1.0, False)]:
        for row in torch.ones(1100, 4, device="cuda"):
            scale_(row, 2.0)
        for step in (eager, captured):
            step.lr.fill_(lr)
            step.skip.fill_(skip)
        eager.run()
        graph.replay()
        assert_identical(captured, eager)
    assert captured.steps[0].item() == 2


def test_past_two_to_the_31_elements():
    length = 2**31 + 8
    if torch.cuda.mem_get_info()[0] < 15 * length:
        pytest.skip("needs 30 GiB of free GPU memory")
    first, second = (torch.zeros(length, dtype=BF16, device="cuda") for _ in range(2))
    first[-1] = 127
    cast_scale_accumulate_(second, first, 2.0)
    scale_(second, 0.5)
    add_cast_(second, first, second)
    assert sum_of_squares(second).item() == 254**2
    assert power_sums([[second]], math.inf)[0, 0].item() == 254
    assert sum_rows_(first, second[None], -0.25).item() == 63.5**2
    payload = torch.empty(int8_bytes(length), dtype=torch.uint8, device="cuda")
    pack_int8_(payload, second)
    assert sum_int8_(first, payload[None], overwrite=True).item() == 254**2
    del second, payload
    torch.cuda.empty_cache()

    weight, mean, variance = (torch.zeros(length, device="cuda") for _ in range(3))
    steps = [torch.zeros((), device="cuda")]
    adamw_(AdamWTensors([weight], [first], [mean], [variance], steps), AdamWSettings(lr=0.5))
    assert weight[-2:].tolist() == pytest.approx([0, -0.5])
