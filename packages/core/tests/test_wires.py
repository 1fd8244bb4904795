"""The contract of the `Wire` protocol, which a new wire can be added to."""

import math

import pytest
import torch

from gradkit.core import Residuals, Wire
from gradkit.core.transport.wires import CastWire, Int8Wire
from gradkit.core.transport.wires.protocol import payload_bytes
from testing.user_wire import Fp24Wire

WIRES = [
    (CastWire(torch.float32), 2**-23),
    (CastWire(torch.bfloat16), 2**-8),
    (CastWire(torch.float16), 2**-11),
    (Int8Wire(), 1 / 254),
    (Fp24Wire(), 2**-15),
]
pytestmark = pytest.mark.parametrize(("wire", "rounding"), WIRES, ids=["fp32", "bf16", "fp16", "int8", "own"])


def pack(wire, values, scale=1.0, residual=None):
    payload = torch.full((payload_bytes(wire, len(values)),), 255, dtype=torch.uint8)
    wire.pack(payload, values, scale, residual)
    return payload


def unpack(wire, payload, length):
    out = torch.full((length,), math.nan)
    wire.unpack_sum(out, payload[None], None, 1.0, True)
    return out


def draw(*shape):
    return torch.rand(shape, generator=torch.Generator().manual_seed(0)) * 2 - 1


def test_rows_are_scaled_summed_and_added(wire, rounding):
    assert isinstance(wire, Wire)
    values, out = draw(3, 601), torch.ones(601)
    own, *rows = (pack(wire, row, 0.5) for row in values)
    squares = wire.unpack_sum(out, torch.stack(rows), own, 2.0, False)
    torch.testing.assert_close(out.double(), 1 + values.double().sum(0), rtol=0, atol=3 * rounding)
    assert squares.item() == pytest.approx(out.double().square().sum().item(), rel=1e-6)


def test_payloads_can_be_cut_between_blocks(wire, rounding):
    values = draw(2 * wire.block + 1)
    payload = pack(wire, values)
    tail = unpack(wire, payload[wire.block_bytes :], wire.block + 1)
    assert torch.equal(tail, unpack(wire, payload, len(values))[wire.block :])


@pytest.mark.parametrize("bad", [math.nan, math.inf, -math.inf])
def test_non_finite_values_survive_and_leave_finite_residuals(wire, rounding, bad):
    values = draw(601)
    values[600] = bad
    residual = Residuals().at("hop", wire, values)
    out = unpack(wire, pack(wire, values, residual=residual), 601)
    assert not out[600].isfinite()
    torch.testing.assert_close(out[:512], values[:512], rtol=0, atol=rounding)
    if wire.error_feedback:
        assert residual.isfinite().all()
        torch.testing.assert_close(out[:512] + residual[:512], values[:512], rtol=0, atol=1e-7)
