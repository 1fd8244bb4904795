"""Packing into memory that moves from call to call, and copying bytes."""

import pytest
import torch

from gradkit.kernels import GradkitError
from gradkit.kernels.internal import PreparedPack, copy_bytes_, packs_with_squares

from .values import BF16, FP32, slow_except


def views_of(flat):
    return [flat[64:80].view(4, 4), flat[:0], flat[:19]]


@pytest.mark.parametrize("count", [1, 2])
def test_each_call_fills_its_own_memory_from_its_own_sources(device, count):
    pack, kept, made = PreparedPack(), [], []
    for step, dtype in enumerate([BF16, BF16, FP32, FP32, FP32, FP32]):
        flat, expected = (torch.zeros(128, dtype=BF16, device=device) for _ in range(2))
        sources = [[torch.randn_like(view, dtype=dtype) for view in views_of(flat)] for _ in range(count)]
        if step == 4:
            sources[-1][0] = sources[-1][0].T
        pack("key", flat, lambda flat=flat, step=step: made.append(step) or views_of(flat), sources, 0.5)
        for view, *terms in zip(views_of(expected), *sources, strict=True):
            view.copy_(sum(term.float() for term in terms) * 0.5)
        kept.append((flat, expected))
    assert all(torch.equal(*pair) for pair in kept)
    assert made in ([0, 2, 4, 5], [0, 1, 2, 3, 4, 5])  # the reference needs the views themselves

    sources[0][2].untyped_storage().resize_(0)
    with pytest.raises(GradkitError, match="no memory"):
        pack("key", flat, lambda: views_of(flat), sources, 0.5)


@pytest.mark.parametrize("count", [1, 2])
@pytest.mark.parametrize("dtype", slow_except([BF16], [BF16, FP32]))
def test_the_squares_are_those_of_the_values_before_rounding(dtype, count):
    pack, lengths = PreparedPack(), [300_007, 0, 5, 4096]
    for _ in range(2):  # the second call is a prepared one
        flat, plain = torch.zeros(2, sum(lengths), dtype=dtype)
        sources, squares = [[torch.randn(n, dtype=BF16) for n in lengths] for _ in range(count)], []
        assert packs_with_squares(flat)
        pack("key", flat, lambda flat=flat: flat.split(lengths), sources, 0.3, squares)
        PreparedPack()("key", plain, lambda plain=plain: plain.split(lengths), sources, 0.3)
        exact = sum(torch.cat(source).double() for source in sources) * 0.3
        assert sum(squares).item() == pytest.approx(exact.square().sum().item(), rel=1e-6)
        assert torch.equal(flat, plain)


@pytest.mark.parametrize(("start", "length"), [(0, 5 << 20), (4, (5 << 20) + 36), (2, 5 << 20), (0, 99)])
def test_a_copy_keeps_every_pattern_of_bits(start, length):
    source = torch.randint(256, (length,), dtype=torch.uint8)  # as fp32, thousands of them are NaNs
    target = torch.zeros(length + 8, dtype=torch.uint8)
    copy_bytes_(target[start : start + length], source)
    assert torch.equal(target, torch.nn.functional.pad(source, (start, 8 - start)))
