"""The step on real ranks."""

import copy
import io
import itertools
import math

import pytest
import torch
import torch.distributed as dist
from torch import nn, optim
from torch.distributed.fsdp import fully_shard

from gradkit import kernels
from gradkit.core import GradkitError, Mesh
from gradkit.grad_buffers import GradBuffers
from gradkit.step import (
    ClipNorm,
    ComposedOptimizer,
    FusedAdamW,
    LossScale,
    ReportNorms,
    SkipNonFinite,
    TokenMean,
)
from testing.collectives import record_collectives
from testing.layouts import by_rank, device_mesh


def ones(*, dtype=torch.float32, size=5):
    return nn.ParameterDict({name: torch.ones(size, dtype=dtype) for name in "ab"})


def step(optimizer, weight, gradient=1.0):
    (weight * gradient).sum().backward()
    optimizer.step()


def a_skip_changes_nothing_and_unused_weights_stay():
    GradBuffers(model := ones(), shard="dp")
    optimizer = ComposedOptimizer(model, stages=[SkipNonFinite()], weight_decay=0.5)
    step(optimizer, model.a)
    before = copy.deepcopy((model.a.data, optimizer.state_dict()["state"]))
    step(optimizer, model.a, by_rank(math.inf, 1.0))
    torch.testing.assert_close((model.a.data, optimizer.state_dict()["state"]), before, rtol=0, atol=0)
    assert optimizer.report["skipped"]
    assert model.b.tolist() == [1] * 5


def tokens_flag_and_norms_share_one_collective():
    for order in itertools.permutations(range(4)):
        buffers, tokens = GradBuffers(model := ones(), shard="dp"), TokenMean()
        stages = [tokens, LossScale(1), SkipNonFinite(), lambda grads: grads.norm()]
        stages = [*(stages[index] for index in order), ClipNorm(9, math.inf)]
        optimizer = ComposedOptimizer(model, optim.SGD, stages=stages, lr=1.0)
        tokens.add(by_rank(1, 3))
        (model.a * by_rank(4, 0)).sum().backward()
        with record_collectives() as calls:
            optimizer.step()
        assert [call.dtype for call in calls].count(torch.float64) == 1
        assert model.a.tolist() == [0] * 5
        buffers.close()


def weights_set_from_outside_are_adopted():
    for dtype in (torch.float32, torch.bfloat16):
        GradBuffers(model := ones(dtype=dtype), shard="dp")
        optimizer = ComposedOptimizer(model, optim.SGD, lr=0.5)
        step(optimizer, model.a)
        model.load_state_dict({"a": torch.full((5,), 5.0), "b": torch.ones(5)})
        step(optimizer, model.a)
        model.a.data, model.b.data = model.b.data, model.a.data
        step(optimizer, model.a)
        assert (model.a.tolist(), model.b.tolist()) == ([0.5] * 5, [4.5] * 5)


def weights_that_move_to_shared_memory_go_on_training():
    GradBuffers(model := ones(), shard="dp")
    optimizer = ComposedOptimizer(model, optim.SGD, lr=1.0)
    for _ in range(3):
        step(optimizer, model.a)
        model.share_memory()
    assert model.a.tolist() == [-2] * 5


def a_cast_after_the_buffers_is_not_undone():
    GradBuffers(model := ones(), shard="dp")
    with pytest.raises(RuntimeError, match="cast the model first"):
        ComposedOptimizer(model.bfloat16())


def a_pickled_model_trains_on_its_own():
    for path in ({"shard": "dp"}, {"replicate": "dp"}):
        GradBuffers(model := ones(), **path)
        step(ComposedOptimizer(model, optim.SGD, lr=1.0), model.a)
        torch.save(model, file := io.BytesIO())
        for other in (copy.deepcopy(model), torch.load(io.BytesIO(file.getvalue()), weights_only=False)):
            step(ComposedOptimizer(other, optim.SGD, lr=1.0), other.a, 3.0)
            assert (other.a.tolist(), model.a.tolist()) == ([-3] * 5, [0] * 5)


def a_stage_with_no_parameters_takes_part():
    weight = nn.Parameter(torch.zeros(2))
    optimizer = ComposedOptimizer(by_rank([weight], []), stages=[ClipNorm(1)], mesh=Mesh.create({"pp": 2}))
    step(optimizer, weight, torch.tensor([3.0, 4.0]))
    assert optimizer.report["grad_norm"] == 5


def a_matrix_optimizer_is_refused_on_element_shards():
    GradBuffers(model := nn.Linear(4, 4, bias=False), shard="dp")
    for kind in (optim.Muon, type("ChangedRule", (FusedAdamW,), {})):
        with pytest.raises(ValueError, match="split='tensors'"):
            ComposedOptimizer(model, kind)


def norms_are_reported_every_other_step():
    GradBuffers(model := ones(size=4), shard="dp")
    optimizer = ComposedOptimizer(model, optim.SGD, stages=[ReportNorms({"a": model.a}, 2)], lr=2.0)
    step(optimizer, model.a)
    assert "grad_norm/a" not in optimizer.report
    step(optimizer, model.a)
    assert [optimizer.report[f"{kind}_norm/a"] for kind in ("grad", "weight", "update")] == [2, 6, 4]


def plain_state_loads_before_late_buffers_and_consolidates():
    plain, slope = ones(size=300), torch.linspace(-1, 2, 300)
    step(reference := optim.AdamW(plain.parameters()), plain.a, slope)
    optimizer = ComposedOptimizer(model := copy.deepcopy(plain))
    optimizer.load_state_dict(reference.state_dict())
    GradBuffers(model, shard="dp")
    reference.zero_grad()
    step(reference, plain.a)
    step(optimizer, model.a)
    torch.testing.assert_close(model.a, plain.a)
    dist.all_gather_object(shards := [None, None], optimizer.shard_state_dict())
    optimizer.load_state_dict(by_rank(*shards))
    with pytest.raises(ValueError, match="shard of"):
        optimizer.load_state_dict(by_rank(*reversed(shards)))
    torch.testing.assert_close(optimizer.consolidate_state_dict()["state"], reference.state_dict()["state"])


def fsdp_state_consolidates_whole():
    fully_shard(model := nn.Linear(2, 3), mesh=device_mesh(dp=2))
    step(optimizer := ComposedOptimizer(model), model(torch.ones(2)))
    whole, plain = optimizer.consolidate_state_dict(), nn.Linear(2, 3)
    (alone := ComposedOptimizer(plain)).load_state_dict(whole)
    optimizer.load_state_dict(whole)
    for moment in (
        alone.state[plain.weight]["exp_avg"],
        optimizer.state[model.weight]["exp_avg"].full_tensor(),
    ):
        torch.testing.assert_close(moment, torch.full((3, 2), 0.1))


def the_warm_step_makes_one_pass_and_no_large_allocation():
    class Spy(kernels.ReferenceBackend):
        def __getattribute__(self, name):
            seen.add(name)
            return super().__getattribute__(name)

    buffers, seen = GradBuffers(model := ones(dtype=torch.bfloat16, size=2**16), shard="dp"), set()
    optimizer = ComposedOptimizer(model, stages=[LossScale(2), SkipNonFinite(), ClipNorm(1)])
    with kernels.use_backend(Spy()):
        seen.clear()  # choosing a back end looks at all its kernels
        step(optimizer, model.a + model.b)
    assert {"adamw", "sum_rows"} <= seen
    assert not seen & {"scale", "power_sums"}, seen
    (model.a + model.b).sum().backward()
    with torch.profiler.profile(profile_memory=True) as profile:
        optimizer.step()
    assert 0 < max(event.cpu_memory_usage for event in profile.events()) < 2**14
    buffers.close()


@pytest.mark.parametrize(
    "case",
    [
        a_skip_changes_nothing_and_unused_weights_stay,
        tokens_flag_and_norms_share_one_collective,
        weights_set_from_outside_are_adopted,
        weights_that_move_to_shared_memory_go_on_training,
        a_cast_after_the_buffers_is_not_undone,
        a_pickled_model_trains_on_its_own,
        a_stage_with_no_parameters_takes_part,
        a_matrix_optimizer_is_refused_on_element_shards,
        norms_are_reported_every_other_step,
        plain_state_loads_before_late_buffers_and_consolidates,
        fsdp_state_consolidates_whole,
        the_warm_step_makes_one_pass_and_no_large_allocation,
    ],
)
def test_on_two_ranks(ranks, case):
    ranks(2, case, timeout=40)


def tokens_beside_an_empty_stage():
    mesh, weight = device_mesh(pp=2, dp=2), nn.Parameter(torch.zeros(1))
    is_empty, tokens = mesh.get_local_rank("pp") == 1, TokenMean(over=mesh["dp"], averaged=True)
    if not is_empty:
        GradBuffers([weight], mesh["dp"])
    params = [] if is_empty else [weight]
    optimizer = ComposedOptimizer(params, optim.SGD, stages=[tokens], pipeline=mesh["pp"], lr=1.0)
    tokens.add(by_rank(1, 3, 1, 3))
    step(optimizer, weight, 6.0)
    return optimizer.report["grad_norm"].item(), weight.item()


def test_token_counts_travel_when_stages_know_different_ranks(ranks):
    assert ranks(4, tokens_beside_an_empty_stage) == [(3, -3), (3, -3), (3, 0), (3, 0)]


def saved_while_the_gather_overlaps():
    from safetensors.torch import load, save

    model = nn.Linear(300, 2)
    model.bias.requires_grad_(False)
    GradBuffers(model, shard="dp", overlap_gather=True)
    expected = {"weight": model.weight.detach() - 1, "bias": model.bias.clone()}
    step(ComposedOptimizer(model, optim.SGD, lr=1.0), model(torch.ones(300)))
    torch.testing.assert_close(load(save(model.state_dict())), expected)


def test_safetensors_saves_flat_and_frozen_weights_while_the_gather_overlaps(ranks):
    pytest.importorskip("safetensors")
    ranks(2, saved_while_the_gather_overlaps)


def tokens_under_buffers_that_only_accumulate():
    from torch.distributed.fsdp import fully_shard

    model, tokens = fully_shard(nn.Linear(2, 2), mesh=device_mesh(dp=2)), TokenMean()
    GradBuffers(model.parameters(), replicate=())
    optimizer = ComposedOptimizer(model.parameters(), stages=[tokens])
    tokens.add(1)
    with pytest.raises(GradkitError, match="over="):
        optimizer.step()


def test_token_mean_asks_where_buffers_name_no_ranks(ranks):
    ranks(2, tokens_under_buffers_that_only_accumulate)


def tokens_of_a_discarded_batch(in_buffers):
    weight = nn.Parameter(torch.zeros(1))
    tokens = TokenMean() if in_buffers else TokenMean(over="dp", averaged=True)
    if in_buffers:
        buffers = GradBuffers([weight])
    else:
        weight.main_grad = torch.ones(1)
    optimizer = ComposedOptimizer([weight], optim.SGD, stages=[tokens], lr=1.0)
    tokens.add(100)
    if in_buffers and by_rank(True, False):
        weight.sum().backward()
    optimizer.zero_grad()
    if in_buffers:
        buffers.zero()
    tokens.add(1)
    optimizer.step()
    return optimizer.report["tokens"].item()


@pytest.mark.parametrize("in_buffers", [True, False], ids=["on another rank", "in main_grad"])
def test_zero_grad_drops_the_counts_wherever_the_gradient_was(ranks, in_buffers):
    assert ranks(2, tokens_of_a_discarded_batch, in_buffers) == [2, 2]
