"""The int8 wire format."""

import math

import pytest
import torch

from gradkit.kernels import int8_bytes, pack_int8_, sum_int8_, use_backend

from .values import BF16, FP16, FP32, LENGTHS, assert_same_bits, exact, label, random, slow_except, sum_error


def packed(values, scale=1.0, residual=None):
    payload = torch.full((int8_bytes(len(values)),), 0xAB, dtype=torch.uint8, device=values.device)
    pack_int8_(payload, values, scale, residual=residual)
    return payload


def unpacked(payload, length):
    values = torch.full((length,), math.nan, device=payload.device)
    sum_int8_(values, payload[None], overwrite=True)
    return values


def decoded(payload, length):
    """The values in fp64, read as the format's description says."""
    frames = payload.cpu().view(-1, 1040)
    scales = frames[:, 1024:].contiguous().view(FP32).double().repeat_interleave(256, 1)
    return (frames[:, :1024].view(torch.int8) * scales).flatten()[:length]


@pytest.mark.parametrize("feedback", [False, True])
@pytest.mark.parametrize("dtype", slow_except([FP32], [FP32, BF16, FP16]), ids=label)
def test_packing_is_within_half_a_scale_and_alike_on_every_back_end(device, dtype, feedback):
    for length in LENGTHS[1:] if dtype == FP32 else LENGTHS[1:5]:
        values = random(length + 1, dtype, device)[1:]
        residual = random(length, FP32, device) / 100 if feedback else None
        reference_residual = residual.cpu().clone() if feedback else None
        wanted = exact(values) * 0.3 + (exact(residual) if feedback else 0)
        payload = packed(values, 0.3, residual)

        largest = torch.cat([block.abs().max().expand(len(block)) for block in wanted.split(256)])
        lost = wanted - decoded(payload, length)
        assert (lost.abs() <= largest / 127 * 0.5001).all()
        with use_backend("reference"):
            assert torch.equal(payload.cpu(), packed(values.cpu(), 0.3, reference_residual))
        if feedback:
            assert ((exact(residual) - lost).abs() <= largest * 3e-7).all()
            assert torch.equal(residual.cpu(), reference_residual)


@pytest.mark.slow_when_interpreted
@pytest.mark.parametrize("overwrite", [False, True])
@pytest.mark.parametrize(
    ("dtype", "count", "with_own"), [(FP32, 2, True), (BF16, 3, False), (FP16, 1, False)]
)
def test_rows_add_in_order_and_return_the_squares_as_stored(device, dtype, count, with_own, overwrite):
    for length in LENGTHS[1:] if dtype == FP32 and overwrite else (1, 1031):
        with use_backend("reference"):
            payloads = [packed(random(length)) for _ in range(count + 1)]
        rows = torch.nn.functional.pad(torch.stack(payloads), (4, 8)).to(device)[:, 4:-8]
        dst = random(length, dtype, device)
        total = sum(decoded(row, length).float() for row in rows[not with_own :]) * 0.3
        expected = (total if overwrite else dst.cpu().float() + total).to(dtype)
        squares = sum_int8_(dst, rows[1:], 0.3, own=rows[0] if with_own else None, overwrite=overwrite)
        assert torch.equal(dst.cpu(), expected)
        assert squares.item() == pytest.approx(
            exact(dst).square().sum().item(), rel=sum_error(device, dtype, 1e-13)
        )


def test_ties_round_to_even(device):
    values = torch.tensor([127, 0.5, 1.5, 2.5, -0.5, -1.5, -126.5], device=device)
    assert unpacked(packed(values), 7).tolist() == [127, 0, 2, 2, 0, -2, -126]


@pytest.mark.parametrize("magnitude", [0.0, 2.0**-149, 2.0**-142, 1e-38, 3e38])
def test_extreme_blocks_lose_nothing_that_the_residual_does_not_keep(device, magnitude):
    values = torch.tensor([magnitude, -magnitude, 0.0], device=device)
    residual = torch.zeros_like(values)
    assert_same_bits(unpacked(packed(values, residual=residual), 3) + residual + 0.0, values + 0.0)


@pytest.mark.parametrize("poison", [math.nan, math.inf, -math.inf])
def test_nan_and_inf_survive_and_do_not_poison_the_next_step(device, poison):
    values, residual = random(600, FP32, device), torch.zeros(600, device=device)
    values[300] = poison
    finite = unpacked(packed(values, residual=residual), 600).isfinite()
    assert finite.tolist() == [True] * 256 + [False] * 256 + [True] * 88
    assert not residual[256:512].any()
    values[300] = 0
    assert unpacked(packed(values, residual=residual), 600).isfinite().all()


def test_error_feedback_delivers_what_one_step_rounds_away(device):
    values = torch.tensor([127.0, 0.25], device=device)
    residual = torch.zeros_like(values)
    assert sum(unpacked(packed(values), 2)[1] for _ in range(8)) == 0
    assert sum(unpacked(packed(values, residual=residual), 2)[1] for _ in range(8)) == 2


def test_no_values_take_no_bytes(device):
    empty = torch.empty(0, device=device)
    assert sum_int8_(empty, packed(empty)[None]).item() == 0
