"""What the table of formulas cannot know: the edges of tiles, both paths, and memory left untouched."""

import math
import mmap
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from gradkit.kernels import AdamWSettings, AdamWTensors, ReferenceBackend, int8_bytes, norm_from_power_sums

from .values import TRITON_SUM_ERROR, slow_except

pytest.importorskip("triton")

from gradkit.kernels.backends.triton import TritonBackend
from gradkit.kernels.ops.norms import triton as norms
from gradkit.kernels.triton import launch

DEVICE = "cpu" if launch.INTERPRETED else "cuda"
BF16, FP16, FP32, FP64 = torch.bfloat16, torch.float16, torch.float32, torch.float64
TRITON, REFERENCE = TritonBackend(), ReferenceBackend()
# (length, elements past an aligned address): whole tiles, tails, and an unaligned tensor among the rest.
SPANS = [(4096, 0), (1, 0), (4097, 1), (2047, 0), (8193, 0)]

interpreted = pytest.mark.skipif(not launch.INTERPRETED, reason="steers the interpreter")


class Memory:
    """Seeded tensors with margins, which show a write outside them."""

    def __init__(self):
        self.generator, self.blocks = torch.Generator().manual_seed(0), []

    def tensor(self, dtype, length, offset=0):
        values = torch.randn(length + 64, dtype=FP64, generator=self.generator)
        self.blocks.append((values.abs() * 50 if dtype == torch.uint8 else values).to(dtype).to(DEVICE))
        return self.blocks[-1][16 + offset :][:length]

    def column(self, dtype):
        return [self.tensor(dtype, *span) for span in SPANS]


def bits(tensor):
    if tensor.is_floating_point():
        tensor = tensor.masked_fill(tensor.isnan(), math.nan)
    return tensor.view(torch.uint8)


def assert_as_reference(run, tolerance=0, sum_dtype=FP64):
    found, expected = Memory(), Memory()
    rtol = 1e-13 if sum_dtype == FP64 else TRITON_SUM_ERROR
    torch.testing.assert_close(
        run(TRITON, found), run(REFERENCE, expected), rtol=rtol, atol=0, equal_nan=True
    )
    for ours, theirs in zip(found.blocks, expected.blocks, strict=True):
        if tolerance:
            slack = (
                tolerance * torch.finfo(ours.dtype).eps if ours.itemsize > 2 else torch.finfo(ours.dtype).eps
            )
            torch.testing.assert_close(ours, theirs, rtol=slack, atol=slack / 8)
        else:
            assert torch.equal(bits(ours), bits(theirs))


def test_serves_gpus_and_the_interpreted_cpu():
    served = [TRITON.serves(torch.device(name)) for name in ("cuda:1", "cpu", "meta")]
    assert served == [True, launch.INTERPRETED, False]


@pytest.mark.parametrize(
    ("dst", "src"),
    slow_except([(FP32, BF16)], [(FP32, BF16), (BF16, FP32), (FP16, FP64), (FP64, FP16)]),
    ids=str,
)
def test_elementwise_kernels_across_tiles(dst, src):
    def run(backend, memory):
        targets, sources = memory.column(dst), memory.column(src)
        backend.accumulate(targets, sources, 1 / 3, False)
        backend.add_cast(memory.column(dst), targets, sources, torch.tensor(0.7, device=DEVICE))
        backend.scale(sources, torch.tensor(-0.1, dtype=FP64, device=DEVICE))

    assert_as_reference(run)


@pytest.mark.parametrize("scale", [-0.0, 1e-314, math.inf, math.nan])
def test_a_float_arrives_with_all_its_bits(scale):
    assert_as_reference(lambda backend, memory: backend.scale([memory.tensor(FP64, 5)], scale))


@pytest.mark.parametrize("p", slow_except([2], [0, 0.5, 1, 2, 3, math.inf, -math.inf]))
@pytest.mark.parametrize("dtype", slow_except([BF16], [BF16, FP64]), ids=str)
def test_power_sums_across_tiles_and_rounds_of_merging(dtype, p, monkeypatch):
    monkeypatch.setattr(norms, "MERGE_TILING", (2, 1))
    monkeypatch.setattr(norms, "_WIDE_TILING", (128, 1))

    def run(backend, memory):
        odd = [memory.tensor(dtype, 3) for _ in range(5)]
        odd[0].zero_()
        odd[1].mul_(1e-30 if dtype == BF16 else 1e-300)
        odd[2][1], odd[3][2] = -math.inf, -math.nan
        odd[4].mul_(1e30 if dtype == BF16 else 1e300)
        groups = [memory.column(dtype), odd[:1], odd[:2], odd[1:3], odd[3:], odd[4:]]
        return norm_from_power_sums(backend.power_sums(groups, p), p)

    assert_as_reference(run, sum_dtype=dtype if p in (1, 2) else FP64)


@pytest.mark.parametrize("own", [False, True])
@pytest.mark.parametrize(("count", "stride", "dst"), [(1, 5001, FP32), (3, 5008, BF16), (3, 5001, FP64)])
def test_sum_rows_across_tiles(count, stride, dst, own):
    def run(backend, memory):
        rows = memory.tensor(BF16, count * stride).view(count, stride)[:, :5000]
        return backend.sum_rows(
            memory.tensor(dst, 5000), rows, memory.tensor(BF16, 5000) if own else None, 0.3, own
        )

    assert_as_reference(run, sum_dtype=dst)


@pytest.mark.parametrize(("length", "offset"), [(4096, 0), (5000, 0), (3073, 4)])
def test_int8_across_tiles(length, offset):
    def run(backend, memory):
        size = int8_bytes(length)
        rows = memory.tensor(torch.uint8, 2 * size, offset).view(2, size)
        values, residual = memory.tensor(FP32, length), memory.tensor(FP32, length)
        values[:256], residual[:257] = -0.0, -0.0
        values[256:512] *= 1e-42
        values[512:768] = torch.arange(256).clamp(max=254)  # halves, under the scale below
        backend.pack_int8(rows[0], values, 0.5, None)
        backend.pack_int8(rows[1], values, 0.5, residual)
        return backend.sum_int8(memory.tensor(FP32, length), rows, rows[0], 0.3, False)

    assert_as_reference(run, sum_dtype=FP32)


def adamw_tensors(make, weight, steps, amsgrad=False):
    wide = FP64 if weight == FP64 else FP32
    weights, masters = make(weight), make(wide) if weight != wide else None
    for narrow, master in list(zip(weights, masters or (), strict=False))[1:]:
        narrow.copy_(master)  # the first weight stays as if set from outside
    return AdamWTensors(
        weights,
        make(weight),
        make(wide),
        [tensor.abs_() for tensor in make(wide)],
        [torch.tensor(float(step), device=DEVICE) for step in steps],
        masters,
        [tensor.abs_() for tensor in make(wide)] if amsgrad else None,
    )


@pytest.mark.parametrize(
    ("weight", "amsgrad"), slow_except([(BF16, False)], [(BF16, False), (FP32, True), (FP64, False)]), ids=str
)
def test_adamw_across_tiles_with_a_step_count_for_each_tensor(weight, amsgrad):
    def run(backend, memory):
        tensors = adamw_tensors(memory.column, weight, [0, 1, 7, 1000, 10**6], amsgrad)
        backend.adamw(tensors, AdamWSettings(lr=0.01, maximize=amsgrad), 0.3, None)

    assert_as_reference(run, tolerance=16)


@pytest.mark.slow
def test_adamw_with_more_tensors_than_one_program_has_coefficients_for():
    def run(backend, memory):
        tensors = adamw_tensors(lambda dtype: list(memory.tensor(dtype, 130).split(1)), FP32, range(130))
        backend.adamw(tensors, AdamWSettings(lr=0.01, beta1=0.0), 1.0, None)

    assert_as_reference(run, tolerance=16)


def test_launches_from_several_threads():
    def work(value):
        tensor = torch.ones(9000, device=DEVICE)
        TRITON.accumulate([tensor], [tensor], value, False)
        return tensor.unique().tolist()

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(work, [1.0, 2.0, 3.0, 4.0])) == [[2], [3], [4], [5]]


@pytest.fixture
def accessed(monkeypatch):
    """The addresses that the interpreter loads from or stores to."""
    from triton.runtime.interpreter import interpreter_builder

    addresses = set()

    def watch(name, mask_index):
        access = getattr(interpreter_builder, name)

        def watched(*args, **kwargs):
            addresses.update(args[0].data[args[mask_index].data.astype(bool)].tolist())
            return access(*args, **kwargs)

        monkeypatch.setattr(interpreter_builder, name, watched)

    watch("create_masked_load", 1)
    watch("create_masked_store", 2)
    return addresses


@interpreted
@pytest.mark.parametrize("idle", [False, True])
def test_a_factor_of_one_and_a_skipped_step_touch_no_memory(accessed, idle):
    memory = Memory()
    TRITON.scale([memory.tensor(FP32, 9)], torch.tensor(1.0 if idle else 2.0))
    tensors = adamw_tensors(lambda dtype: [memory.tensor(dtype, 9)], BF16, [0])
    TRITON.adamw(tensors, AdamWSettings(), 1.0, torch.tensor(idle))
    assert [block[16:].data_ptr() in accessed for block in memory.blocks] == [not idle] * 6


@interpreted
def test_the_last_tile_past_two_to_the_31_elements(monkeypatch):
    from triton.runtime.interpreter import interpreter_builder

    from gradkit.kernels.triton import interpreter

    def last_program_only(function, programs, *arguments, interpret=interpreter.interpret):
        monkeypatch.setattr(interpreter_builder, "set_grid_idx", lambda *_: None)
        monkeypatch.setattr(interpreter_builder, "grid_idx", (programs - 1, 0, 0))
        interpret(function, 1, *arguments)

    def untouched(dtype, length):  # pages that nothing touches cost nothing
        pages = mmap.mmap(
            -1, length * dtype.itemsize, getattr(mmap, "MAP_NORESERVE", 0x4000) | mmap.MAP_PRIVATE
        )
        return torch.frombuffer(pages, dtype=dtype)

    monkeypatch.setattr(interpreter, "interpret", last_program_only)
    length = 2**31 + 8
    first, second, payload = (
        untouched(BF16, length),
        untouched(FP16, length),
        untouched(torch.uint8, int8_bytes(length)),
    )
    first[-1] = 127
    TRITON.accumulate([second], [first], 2.0, False)
    TRITON.pack_int8(payload, second, 1.0, None)
    TRITON.sum_int8(first, payload[None], None, 0.25, False)
    assert (first[-1], second[-1]) == (190, 254)  # 190.5 rounds to even in bf16
