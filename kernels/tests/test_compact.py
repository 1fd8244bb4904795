"""Compact sums on every back end, against what `compact.py` says the bits mean, worked out in fp64."""

import copy
import math
import pickle

import pytest
import torch

from gradkit import kernels
from gradkit.kernels import GradkitError
from gradkit.kernels.internal import (
    Momenta,
    PreparedAccumulate,
    PreparedMomenta,
    PreparedPowerSums,
    StepScalars,
    compact_over,
    compact_zeros,
)
from testing.adamw import PreparedAdamW
from testing.user_backend import StrictBackend

from .narrow_state import INT8, assert_same, everything, fresh
from .values import BF16, FP16, FP32, FP64, assert_same_bits, label, random, slow_except

LENGTHS = [1, 64, 70, 2048, 4099]  # either side of a block and of a Triton tile


def compact(length, device="cpu"):
    """It does not begin its memory, and padding follows it."""
    return compact_zeros(128 + length + -length % 64, device, {64 + length})[64 : 64 + length]


def rounded(values):
    """To 11 bits, and to multiples of 2^-24 of the unit that puts a block's largest between 2^14 and 2^15."""
    values = values.detach().cpu().float().double().flatten()
    blocks = torch.nn.functional.pad(values, (0, -len(values) % 64)).view(-1, 64)
    largest = blocks.nan_to_num(0, 0, 0).abs().amax(1, keepdim=True)
    unit = (largest.frexp().exponent - 15).clamp(min=-126)
    step = torch.exp2(torch.maximum(blocks.frexp().exponent - 11, unit - 24).double())
    return ((blocks / step).round() * step).flatten()[: len(values)].float()


def held(tensor):
    """Read from the bytes, with no kernel."""
    powers = torch.exp2(tensor.exponents.cpu().double() - 127).repeat_interleave(64)
    return (tensor.codes.cpu().double().flatten() * powers[: tensor.numel()]).float()


def holding(values):
    tensor = compact(len(values), values.device)
    kernels.cast_scale_accumulate_(tensor, values, overwrite=True)
    return tensor


def wide_ranging(length, dtype, device):
    """Each block has a size of its own, from below fp32's normal numbers to its largest."""
    sizes = torch.exp2(torch.randint(-145, 120, (-(-length // 64),)).double()).repeat_interleave(64)
    values = random(length, FP64) * (1 if dtype == FP16 else sizes[:length])
    return values.to(device, dtype)


@pytest.mark.parametrize("dtype", slow_except([BF16], [BF16, FP16, FP32, FP64]), ids=label)
def test_a_sum_is_rounded_once_for_each_term(device, dtype):
    sums, prepared = [compact(length, device) for length in LENGTHS], PreparedAccumulate()
    expected, terms = [None] * len(sums), [wide_ranging(length, dtype, device) for length in LENGTHS]
    for index in range(3):
        prepared(sums, terms, 0.3, index == 0)
        for at, term in enumerate(terms):
            term = term.cpu().to(torch.promote_types(dtype, FP32)) * 0.3
            expected[at] = rounded(term if index == 0 else expected[at] + term)
            assert_same_bits(held(sums[at]), expected[at])
        terms = [term.roll(1) for term in terms]


def test_no_gradient_is_too_small_or_too_large(device):
    sizes = torch.exp2(torch.arange(-149.0, 128))
    values = (sizes[:, None] * torch.tensor([1.0, -1.0]).repeat(32)).flatten()
    values[-1] = torch.finfo(BF16).max
    assert_same_bits(holding(values.to(device)).clone(), values)


def test_nan_and_inf_stay_and_leave_their_neighbours_alone(device):
    values = random(200) * 1e-12
    values[[3, 70, 71, 199]] = torch.tensor([math.nan, math.inf, -math.inf, math.inf])
    total = holding(values.to(device))
    kernels.cast_scale_accumulate_(total, torch.zeros(200, device=device))
    assert_same_bits(held(total), rounded(values) + 0)
    assert (held(total).isfinite() == values.isfinite()).all()
    assert not kernels.sum_of_squares(total).isfinite()


def test_what_was_in_the_memory_does_not_count(device):
    flat = compact_over(torch.full((500,), 255, dtype=torch.uint8, device=device), 192, {70})
    flat[128:].zero_()
    kernels.cast_scale_accumulate_(flat[:70], (values := random(70) * 1e-20).to(device), overwrite=True)
    assert_same_bits(flat[:70].clone(), rounded(values))
    assert not flat[128:].any()


def sum_rows(total, random_like, overwrite):
    rows = torch.stack([random_like(BF16) for _ in range(3)])
    return kernels.sum_rows_(total, rows[1:], 0.3, own=rows[0], overwrite=overwrite)


def sum_int8(total, random_like, overwrite):
    rows = total.new_empty((2, kernels.int8_bytes(len(total))), dtype=torch.uint8)
    for row in rows:
        kernels.pack_int8_(row, random_like(FP32))
    return kernels.sum_int8_(total, rows, 0.3, overwrite=overwrite, squares=overwrite)


def add_cast(total, random_like, overwrite):
    return kernels.add_cast_(total, random_like(FP32) if overwrite else total, random_like(BF16), 0.3)


def scale(total, random_like, overwrite):
    return kernels.scale_(total, 0.3 if overwrite else total.new_tensor(2.0**-130, dtype=FP64))


@pytest.mark.slow_when_interpreted
@pytest.mark.parametrize("overwrite", [True, False])
@pytest.mark.parametrize("write", [sum_rows, sum_int8, add_cast, scale])
def test_other_kernels_write_what_they_would_in_fp32_rounded(device, write, overwrite):
    for length in (70, 4099):
        total = holding(random(length, FP32, device) * 2**20)
        plain, results = total.clone(), []
        for target in (plain, total):
            torch.manual_seed(1)
            results.append(write(target, lambda dtype: random(length, dtype, device), overwrite))  # noqa: B023
        assert_same_bits(held(total), rounded(plain))
        if results[0] is not None:
            assert results[1].item() == pytest.approx(held(total).double().square().sum().item(), rel=4e-7)


def norms(grads):
    orders = (0, 1, 2, 3, math.inf, -math.inf)
    prepared = PreparedPowerSums()
    found = [kernels.norm_from_power_sums(prepared(grads, p), p) for p in orders]
    return [norm.float().bfloat16() for norm in found]  # the order of a sum follows the dtype


def packs(grads):
    results = [torch.empty_like(grad, dtype=BF16) for grad in grads]
    kernels.add_cast_(results, grads, [torch.ones_like(each) for each in results], 0.3)
    for grad in grads:
        results += [grad.new_empty(kernels.int8_bytes(len(grad)), dtype=torch.uint8), torch.ones_like(grad)]
        kernels.pack_int8_(results[-2], grad, 0.3, residual=results[-1])
    return results


def updates(grads, lean):
    tensors = fresh([random(len(grad), BF16, grad.device) for grad in grads], *[INT8 if lean else FP32] * 2)
    given = type(tensors)(**vars(tensors) | {"grads": grads})
    if not lean:
        given = kernels.AdamWTensors(*list(vars(given).values())[:7])
    prepared = PreparedAdamW(lean=lean)
    for _ in range(2):
        prepared(given, kernels.AdamWSettings(lr=0.1, eps=0.5), StepScalars.of(0.5, None))
    return everything(tensors)


def adamw(grads):
    return updates(grads, lean=False)


def lean_adamw(grads):
    return updates(grads, lean=True)


def muon(grads):
    momenta, directions = ([torch.ones_like(grad) for grad in grads] for _ in range(2))
    tensors = Momenta(grads, momenta, None, directions, None, [0] * len(grads))
    PreparedMomenta()(tensors, 0.75, True, StepScalars.of(0.5, None))
    return momenta + directions


@pytest.mark.slow_when_interpreted
@pytest.mark.parametrize("read", [norms, packs, adamw, lean_adamw, muon])
def test_kernels_read_it_as_they_read_its_values_in_fp32(device, read):
    grads, results = [holding(random(length, FP32, device)) for length in (70, 2048, 4099)], []
    for given in (grads, [held(grad).to(device) for grad in grads]):
        torch.manual_seed(1)
        results.append(read(given))
    assert_same(*results)


def test_a_prepared_call_follows_its_tensors():
    first, second = ([holding(torch.full((70,), value)) for _ in range(2)] for value in (1.0, 1e9))
    results, prepared = [torch.zeros(70), torch.zeros(70)], PreparedAccumulate()
    for sources in (first, first, second, [second[0], torch.ones(70)], first):
        prepared(results, sources, 1.0, True)
        assert_same(results, [source.clone() for source in sources])
    for targets in (first, second):
        prepared(targets, results, 3.0, True)
        assert all((held(target) == 3).all() for target in targets)


def test_a_users_back_end_is_never_given_one():
    total = holding(torch.ones(70))
    with kernels.use_backend(backend := StrictBackend()):
        for read in (packs, adamw, norms):
            read([total])
        kernels.scale_(total, 2.0)
    assert backend.used == {"accumulate"}  # for the counts of steps
    assert (held(total) == 2).all()


def bump(matrix):
    matrix[1:3, 5:9] += 1000


# Each is given a 6 x 35 matrix, and may return something.
OPERATIONS = {
    "arithmetic": lambda matrix: matrix.t() @ (matrix * 2),
    "a reduction": lambda matrix: matrix[1:].amax(0),
    "a cast": lambda matrix: matrix.t().bfloat16(),
    "a list": lambda matrix: torch.tensor(matrix[2].tolist()),
    "a new tensor": lambda matrix: matrix.new_ones(3) + torch.zeros_like(matrix)[0, :3],
    "a clamp": lambda matrix: matrix.clamp_(-0.5, 0.5),
    "a clamp of a column": lambda matrix: matrix[:, 3].clamp_(min=0),
    "an index": bump,
    "a row of zeros": lambda matrix: matrix[2].zero_(),
    "a copy that broadcasts": lambda matrix: matrix.copy_(torch.arange(35)),
    "a sum with itself": lambda matrix: matrix.add_(matrix),
    "out": lambda matrix: torch.mul(matrix, torch.arange(35.0), out=matrix),
    "data": lambda matrix: matrix.data.reshape(-1).mul_(4),
    "a sparse term": lambda matrix: matrix.add_(torch.eye(6, 35).to_sparse(1)),
    "lists": lambda matrix: torch._foreach_mul_(list(matrix[:2]), [2.0, 4.0]),
    "norms of lists": lambda matrix: torch.stack(torch._foreach_norm(list(matrix))),
    "a kernel on some rows": lambda matrix: kernels.scale_([matrix[1], matrix[3:]], 8.0),
    "a kernel's norm of some rows": lambda matrix: kernels.sum_of_squares([matrix[1], matrix[:, 2]]),
    "copies": lambda matrix: copy.deepcopy(matrix) + pickle.loads(pickle.dumps(matrix)),
}


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("name", OPERATIONS)
def test_torchs_operations_see_its_values(name, mode):
    flat = compact_zeros(384, "cpu", {64 + 210})
    whole = flat.copy_(random(384).bfloat16().index_fill_(0, torch.arange(274, 320), 0)).clone()
    with mode():
        found, expected = (OPERATIONS[name](each[64:274].view(6, 35)) for each in (flat, whole))
    assert_same_bits(held(flat), rounded(whole))
    if isinstance(expected, torch.Tensor):
        torch.testing.assert_close(found.clone(), expected, rtol=2**-11, atol=0)


def test_a_write_counts_in_every_view():
    flat = compact_zeros(128, "cpu")
    for write in (lambda view: view.add_(1), lambda view: kernels.scale_(view, 2.0)):
        before = flat._version
        write(flat[64:])
        assert flat._version > before


@pytest.mark.parametrize(
    "use",
    [lambda t: t.data_ptr(), lambda t: t.numpy(), lambda t: t.view(torch.int32), torch.from_dlpack],
    ids=["address", "array", "bits", "dlpack"],
)
def test_nothing_takes_its_memory_for_fp32(use):
    with pytest.raises(GradkitError, match=r"compact_sums=True.*clone\(\)"):
        use(compact(64))
    with pytest.raises(RuntimeError, match="data pointer"):
        torch.Tensor.data_ptr(compact(64))
