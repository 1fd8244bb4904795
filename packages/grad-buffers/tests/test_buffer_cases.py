"""Small cases that other tools get wrong, each on every path. `by_rank` lists each rank's value."""

import math
from contextlib import nullcontext

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.checkpoint import checkpoint

from gradkit.core import GradkitError, set_layout
from gradkit.grad_buffers import GradBuffers
from gradkit.grad_buffers.reduce import reduction
from testing.buffers import assert_gradients, every_path, give, mesh_of, weights
from testing.layouts import by_rank

WIRES = (None, torch.bfloat16, torch.float16, torch.int8)


def many_bf16_microbatches(path):
    model = weights(2, dtype=torch.bfloat16)
    buffers = GradBuffers(model, **path)
    with buffers.no_sync():
        for _ in range(300 if path.get("zero_stage") == 2 else 1000):
            give(model, [1])
    assert_gradients(buffers, model, [300 if path.get("zero_stage") == 2 else 1000], 0)


def fp16_wire_divides_first(path):
    model = weights(2)
    buffers = GradBuffers(model, wire=torch.float16, **path)
    give(model, [by_rank(100000, 0)])
    assert_gradients(buffers, model, [50000], 2**-11)


def two_passes_that_both_sync(path):
    model = weights(200)
    buffers = GradBuffers(model, average=False, **path)
    give(model, [by_rank(1, 2)])
    give(model, [by_rank(10, 20)])
    assert_gradients(buffers, model, [33], 0)


def used_only_under_no_sync(path):
    model = weights(2, 2)
    buffers = GradBuffers(model, **path)
    with buffers.no_sync():
        give(model, [by_rank(1, 3), None])
    give(model, [None, 5])
    assert_gradients(buffers, model, [2, 5], 0)


def no_sync_after_a_pass_that_synced(path):
    model = weights(200, 200)
    buffers = GradBuffers(model, bucket_bytes=1, **path)
    give(model, [1, 1])
    with buffers.no_sync():
        give(model, [by_rank(4, None), None])
    assert_gradients(buffers, model, [3, 1], 0)


def used_under_no_sync_after_only_another_rank_sent_it(path):
    model = weights(2, 2)
    buffers = GradBuffers(model, **path)
    give(model, [by_rank(4, None), 1])
    with buffers.no_sync():
        give(model, [by_rank(None, 2), 1])
    assert_gradients(buffers, model, [3, 2], 0)


def used_on_one_rank(path):
    model = weights(2, 2, 2)
    buffers = GradBuffers(model, **path)
    give(model, [by_rank(4, None), 1, 7])
    assert_gradients(buffers, model, [2, 1, 7], 0)
    buffers.zero()
    give(model, [by_rank(4, None), None, None])
    assert_gradients(buffers, model, [2, 0, 0], 0)


def two_reentrant_segments(path):
    model = nn.ParameterList([torch.tensor(2.0)])
    buffers = GradBuffers(model, **path)
    x = torch.ones((), requires_grad=True)
    for _ in range(2):
        x = checkpoint(lambda x: model[0] * x, x, use_reentrant=True)
    x.backward()
    assert_gradients(buffers, model, [4], 0)


def zero_discards(path):
    model = weights(2)
    buffers = GradBuffers(model, **path)
    give(model, [1])
    buffers.zero()
    give(model, [2])
    assert_gradients(buffers, model, [2], 0)


def zero_discards_what_only_one_rank_sent(path):
    model = weights(200, 200)
    buffers = GradBuffers(model, bucket_bytes=1, **path)
    for passes in (1, 3):
        for _ in range(passes):
            give(model, by_rank([100, 100], [None, None]))
        buffers.zero()
        give(model, [by_rank(1, 3), 5])
        assert_gradients(buffers, model, [2, 5], 0)
        buffers.zero()


def discarding_on_one_rank_raises_on_all(path):
    model = weights(200)
    buffers = GradBuffers(model, **path)
    give(model, [100])
    with pytest.raises(GradkitError, match=r"Some ranks called zero\(\)"):
        by_rank(buffers.zero, buffers.finish)()
    give(model, [by_rank(1, 3)])
    assert_gradients(buffers, model, [2], 0)


def unfrozen_after_set_up(path):
    model = nn.Linear(1, 1)
    model.bias.requires_grad_(False)
    buffers = GradBuffers(model, **path)
    model.bias.requires_grad_(True)
    give(model.parameters(), [1, by_rank(1, 3)])
    with pytest.raises(GradkitError, match="bias was frozen"):
        buffers.finish()
    GradBuffers([model.bias], **path)
    assert_gradients(buffers, [model.weight], [1], 0)


def ranks_seeded_differently(path):
    def build(seed):
        torch.manual_seed(seed)
        model = nn.Sequential(nn.Conv2d(2, 3, 2), nn.BatchNorm2d(3), nn.Linear(3, 3).bfloat16())
        model[0].to(memory_format=torch.channels_last).bias.requires_grad_(False)
        model[1].running_mean.normal_()
        model[1].num_batches_tracked += seed
        return model

    for broadcast in (True, False):
        model = build(dist.get_rank())
        GradBuffers(model, broadcast=broadcast, **path)
        expected = build(0 if broadcast else dist.get_rank())
        torch.testing.assert_close(model.state_dict(), expected.state_dict(), rtol=0, atol=0)


def ranks_that_disagree(path):
    with pytest.raises(GradkitError, match=r"weight is torch.float32 \(1, 2\).*weight is .* \(1, 3\)"):
        GradBuffers(nn.Linear(by_rank(2, 3), 1), **path)
    with pytest.raises(GradkitError, match=r"bias is .* no further parameter"):
        GradBuffers(nn.Linear(2, 1, bias=by_rank(True, False)), **path)
    model = nn.Linear(2, 1)
    for name, value in {"wire": torch.int8, "scale": 2, "bucket_bytes": 8, "average": False}.items():
        with pytest.raises(GradkitError, match=f"Ranks disagree: on rank 0, {name} is"):
            GradBuffers(model, **by_rank({}, {name: value}), **path)
    buffers = GradBuffers(model, **path)  # the failures left nothing behind
    give(model.parameters(), [by_rank(1, 3), 1])
    assert_gradients(buffers, model.parameters(), [2, 1], 0)


def non_finite_values_arrive_and_leave_no_trace(path):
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


def int8_feeds_its_error_back(path):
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


def finishing_under_inference_mode(path):
    model = weights(200)
    buffers = GradBuffers(model, wire=torch.int8, overlap=False, **path)
    for mode in (torch.inference_mode, nullcontext):
        give(model, [by_rank(1, 3)])
        with mode():
            buffers.finish()
        assert_gradients(buffers, model, [2])
        buffers.zero()


def nothing_to_reduce(path):
    for model in (weights(0), weights(3).requires_grad_(False)):
        buffers = GradBuffers(model, **path)
        give(model, [1])
        buffers.finish()
        assert (model[0].grad is not None) == model[0].requires_grad
        assert not model[0].requires_grad or buffers.full_grad(model[0]).shape == (0,)
        buffers.close()


def closing_needs_no_other_rank(path):
    model = weights(200)
    buffers = GradBuffers(model, **path)
    give(model, by_rank([100], [None]))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(reduction, "CLOSING_PATIENCE_SECONDS", 0.05)
        buffers.close()
    buffers = GradBuffers(model, **path)
    give(model, [by_rank(1, 3)])
    assert_gradients(buffers, model, [2], 0)


def on_every_path(case):
    for path in every_path().values():
        globals()[case](path)


@pytest.mark.parametrize(
    "case",
    [
        case.__name__
        for case in (
            many_bf16_microbatches,
            fp16_wire_divides_first,
            two_passes_that_both_sync,
            used_only_under_no_sync,
            no_sync_after_a_pass_that_synced,
            used_under_no_sync_after_only_another_rank_sent_it,
            used_on_one_rank,
            two_reentrant_segments,
            zero_discards,
            zero_discards_what_only_one_rank_sent,
            discarding_on_one_rank_raises_on_all,
            unfrozen_after_set_up,
            ranks_seeded_differently,
            ranks_that_disagree,
            non_finite_values_arrive_and_leave_no_trace,
            int8_feeds_its_error_back,
            finishing_under_inference_mode,
            nothing_to_reduce,
        )
    ],
)
def test_case(ranks, case):
    ranks(2, on_every_path, case, timeout=60)


def test_closing_needs_no_other_rank(ranks):
    ranks(2, on_every_path, closing_needs_no_other_rank.__name__, timeout=60)
    ranks.discard(2)  # one rank has been left sending to no one


def tied_across_stages():
    mesh, model = mesh_of(pp=2), weights(3)
    set_layout(model[0], mesh, tied="pp")
    buffers = GradBuffers(model, mesh)
    give(model, [by_rank(1, 3)])
    assert_gradients(buffers, model, [4], 0)


def test_a_weight_tied_across_stages(ranks):
    ranks(2, tied_across_stages)


def awkward_shapes():
    for path in every_path().values():
        for split in ("elements", "tensors"):
            model = weights((), 0, (7, 50), (3, 0), (5, 6, 3, 4))
            model[4].data = model[4].data.contiguous(memory_format=torch.channels_last)
            buffers = GradBuffers(model, split=split, bucket_bytes=256, **path)
            gradients = [torch.arange(1.0, p.numel() + 1).view(p.shape) for p in model]
            give(model, [gradient * (dist.get_rank() + 1) for gradient in gradients])
            assert_gradients(buffers, model, [2 * gradient for gradient in gradients])
            assert buffers.full_grad(model[4]).stride() == model[4].stride()


def test_awkward_shapes_on_three_ranks(ranks):
    ranks(3, awkward_shapes)
