"""Narrow wires on every path: range, non-finite values and error feedback."""

import math
from contextlib import nullcontext

import torch

from gradkit.grad_buffers import GradBuffers
from testing.buffers import assert_gradients, every_path, give, weights
from testing.layouts import by_rank

WIRES = (None, torch.bfloat16, torch.float16, torch.int8)


def fp16_wire_divides_first():
    for path in every_path().values():
        model = weights(2)
        buffers = GradBuffers(model, wire=torch.float16, **path)
        give(model, [by_rank(100000, 0)])
        assert_gradients(buffers, model, [50000], 2**-11)


def test_an_fp16_wire_divides_before_it_rounds(ranks):
    ranks(2, fp16_wire_divides_first, timeout=60)


def non_finite_values_arrive_and_leave_no_trace():
    for path in every_path().values():
        for wire in WIRES:
            model = weights(1024, 5)
            buffers = GradBuffers(model, wire=wire, **path)
            for poison, quiet in ((math.nan, False), (math.inf, False), (-math.inf, True)):
                # An overflowed step has huge finite values too, here in the shard that has no NaN.
                gradient = torch.linspace(-1, 1, 1024) * (1e4 if wire == torch.float16 else 1e30)
                gradient[3] = by_rank(1.0, poison)
                with buffers.no_sync() if quiet else nullcontext():
                    give(model, [gradient, 1])
                assert not buffers.full_grad(model[0])[3].isfinite(), wire
                assert_gradients(buffers, model[1:], [1], note=wire)
                buffers.zero()
                give(model, [by_rank(1, 3), None])
                assert_gradients(buffers, model, [2, 0], note=wire)
                buffers.zero()


def test_non_finite_values_arrive_and_leave_no_trace(ranks):
    ranks(2, non_finite_values_arrive_and_leave_no_trace, timeout=60)


def int8_feeds_its_error_back():
    for path in every_path().values():
        model = weights(512)
        buffers = GradBuffers(model, wire=torch.int8, **path)
        gradient = torch.full([512], 0.003)  # under half a step of its block
        gradient[::256] = 1
        total = 0
        for _ in range(30):
            give(model, [gradient])
            total += buffers.full_grad(model[0])
            buffers.zero()
        torch.testing.assert_close(total / 30, gradient, rtol=0, atol=3e-4)
        give(model, [None])
        assert_gradients(buffers, model, [0], 0)  # and a residual alone is no gradient


def test_int8_feeds_its_error_back(ranks):
    ranks(2, int8_feeds_its_error_back, timeout=60)


def finishing_under_inference_mode():
    for path in every_path().values():
        model = weights(200)
        buffers = GradBuffers(model, wire=torch.int8, overlap=False, **path)
        for mode in (torch.inference_mode, nullcontext):
            give(model, [by_rank(1, 3)])
            with mode():
                buffers.finish()
            assert_gradients(buffers, model, [2])
            buffers.zero()


def test_residuals_outlast_a_finish_under_inference_mode(ranks):
    ranks(2, finishing_under_inference_mode, timeout=60)
