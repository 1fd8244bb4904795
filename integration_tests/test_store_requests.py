"""What a job with NCCL alone asks of a real TCPStore: a warm step's requests, and the sizes of values."""

import contextlib
from collections import Counter
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import Shard, distribute_tensor

from gradkit.core import ReplicaMismatchError, set_layout
from gradkit.grad_buffers import GradBuffers
from gradkit.grad_buffers.reduce import agreement
from gradkit.norms import grad_norms
from gradkit.step import (
    CheckReplicas,
    ClipNorm,
    ComposedOptimizer,
    Muon,
    NoiseScale,
    ReportNorms,
    SkipNonFinite,
    SkipSpikes,
    TokenMean,
    compose,
)
from testing.buffers import batch, give, mesh_of, mlp, weights, world_size
from testing.checkpoints import rank
from testing.layouts import device_mesh
from testing.stores import largest, with_nccl_alone


def loop(model=None, *, microbatches=1, kind=torch.optim.AdamW, before=None, scaled=False, **options):
    model, scaler = model or mlp(), torch.amp.GradScaler("cpu", enabled=scaled)
    optimizer = compose(model, kind([p for p in model.parameters() if p.dim() > 1]), **options)

    def step():
        for number in range(microbatches):
            with optimizer.no_sync() if number < microbatches - 1 else contextlib.nullcontext():
                scaler.scale(model(batch(rank())).sum()).backward()
        if before is not None:
            before(model)
        scaler.step(optimizer)
        scaler.update()
        model.zero_grad()

    return step


def clip(model):
    nn.utils.clip_grad_norm_(model.parameters(), 0.1)


def with_an_unused_parameter(**options):
    (model := mlp()).spare = nn.Parameter(torch.ones(2, 2))
    return loop(model, **options)


def with_built_in_stages(**options):
    model, mean = mlp(), TokenMean()
    stages = [mean, SkipNonFinite(), SkipSpikes(), NoiseScale(4), ReportNorms({"all": model}), ClipNorm(1.0)]
    return loop(model, stages=stages, before=lambda _: mean.add(4), **options)


def with_a_stage_that_writes(**options):
    def write(grads):
        grads.norm()
        model[0].weight.grad.mul_(0.5)

    return loop(model := mlp(), stages=[write, ClipNorm(1.0)], **options)


def with_a_tied_parameter(**options):
    mesh, model = mesh_of(pp=2, dp=2), weights(70, 70)
    set_layout(model[0], mesh, tied="pp")
    optimizer = compose(model, torch.optim.AdamW(model.parameters()), mesh=mesh, **options)
    return lambda: (give(model, [1.0, 1.0]), optimizer.step())


def without_buffers(**_):
    mesh, model = mesh_of(tp=4), weights(70, 70)
    set_layout(model[0], mesh, partial="tp")
    optimizer = ComposedOptimizer(model, mesh=mesh)
    return lambda: (give(model, [1.0, 1.0]), optimizer.step())


def given(build=loop, **own):
    return lambda **options: build(**own, **options)


# How often a rank waits for the others, and how many further requests it makes, for each kind of step.
STEPS = {
    "default": (loop, 1, 1),
    "zero-1, microbatches": (given(zero_stage=1, microbatches=3), 1, 1),
    "zero-2": (given(zero_stage=2), 1, 1),
    "zero-2, microbatches": (given(zero_stage=2, microbatches=3), 1, 5),
    "no overlap": (given(overlap=False), 1, 1),
    "module buffers": (lambda **options: loop(nn.Sequential(*mlp(), nn.BatchNorm1d(3)), **options), 1, 1),
    "an unused parameter": (with_an_unused_parameter, 1, 1),
    "muon": (given(kind=Muon, zero_stage=1), 1, 1),
    "built-in stages": (given(with_built_in_stages, zero_stage=1), 1, 1),
    "a stage that writes": (with_a_stage_that_writes, 1, 1),
    "own clip and scaler": (given(before=clip, scaled=True), 1, 1),
    "own clip under zero": (given(before=clip, zero_stage=1), 2, 1),
    "own scaler under zero": (given(scaled=True, zero_stage=1), 2, 1),
    "tied": (with_a_tied_parameter, 1, 2),
    "no buffers": (without_buffers, 0, 1),
}


def requests_of_warm_steps(static_graph):
    found = {}
    # Without overlap, a rank that waits for long also looks whether it is behind.
    with with_nccl_alone() as client, mock.patch.object(agreement, "POLL_SECONDS", 60):
        for name, (build, _, _) in STEPS.items():
            step = build(static_graph=static_graph)
            for _ in range(3):
                step()
            client.requests.clear()
            step()
            found[name] = Counter(request.kind for request in client.requests)
    return found


@pytest.mark.slow
def test_a_warm_step_has_one_exchange_and_uploads_no_flags_for_it(ranks):
    by_rank = ranks(4, requests_of_warm_steps, False)
    for name, (_, exchanges, others) in STEPS.items():
        counts = [found[name] for found in by_rank]
        assert all(c["get"] == c["wait"] <= exchanges and not c["append"] for c in counts), (name, counts)
        # An exchange is an add, a wait and a get. A few deletes fall to some rank.
        deletes = sum(c.pop("delete_key", 0) for c in counts)
        assert max(c.total() for c in counts) <= 3 * exchanges + others + 1, (name, counts)
        assert sum(c.total() for c in counts) <= 4 * (3 * exchanges + others), (name, counts)
        assert deletes <= 4 * (exchanges + others), name


@pytest.mark.slow
def test_with_static_graph_the_buffers_ask_nothing_of_the_store(ranks):
    for found in ranks(4, requests_of_warm_steps, True):
        assert {name: counts for name, counts in found.items() if counts} == {"no buffers": {"set": 1}}


def unequal_ranks():
    with with_nccl_alone():
        for options in ({}, {"overlap": False}, {"shard": "dp", "zero_stage": 2}):
            model = weights(70, 70, 70)
            buffers = GradBuffers(model, **options)
            for passes in ([1, 1, 1], [3, 1, 0], [1, 1, 1], [0, 2, 1]):
                for _ in range(passes[rank()]):
                    give(model, [3.0, 3.0 if rank() == 1 else None, None])
                if passes == [1, 1, 1] and rank() == 2:
                    assert [p.grad is None for p in model] == [False, False, True]
                assert [buffers.full_grad(p)[0].item() for p in model] == [sum(passes), passes[1], 0]
                buffers.zero()
            buffers.close()


def test_ranks_may_differ_in_their_passes_and_parameters_and_one_may_ask_alone(ranks):
    ranks(3, unequal_ranks)


def muon_on(path):
    def run(count):
        model = weights(*[(64 + at, 64) for at in range(count)])
        if path == "zero":
            _ = GradBuffers(model, shard="dp", bucket_bytes=256)
        for at, weight in enumerate(model):
            if path == "dtensor":
                model[at] = distribute_tensor(weight.data, device_mesh(dp=world_size()), [Shard(1)])
            elif path == "plain":
                set_layout(weight, mesh_of(tp=world_size()), sharded={"tp": 0})
            model[at].grad = torch.ones_like(model[at])
        ComposedOptimizer(model, Muon, ns_steps=1).step()

    return run


def names_of_experts(count):
    """Each rank lacks one that the others have."""
    mesh, names = mesh_of(dp=world_size()), [f"{hash((at, 1)):x}" for at in range(count) if at != rank()]
    grad_norms({name: [] for name in names}, mesh=mesh)


def replicas_that_differ(count):
    model = weights(*[3] * count)
    for at, weight in enumerate(model):
        nn.init.normal_(weight, generator=torch.Generator().manual_seed(2 * at + (rank() == 1)))
    others = ", ".join(str(each) for each in range(world_size()) if each != 1)
    with pytest.raises(ReplicaMismatchError, match=rf"'0' on rank 1 differs from ranks? {others}\b.* more\."):
        ComposedOptimizer(model, stages=[CheckReplicas()], mesh=dist.group.WORLD).step()


def sizes_of_results():
    """The largest value that is written with `set`, as results are."""
    runs = {path: muon_on(path) for path in ("zero", "dtensor", "plain")}
    found = {}
    for name, run in {**runs, "names": names_of_experts, "replicas": replicas_that_differ}.items():
        with with_nccl_alone() as client:
            run(60)
        found[name] = largest([request for request in client.requests if request.kind == "set"])
    return found


@pytest.mark.slow
def test_what_the_ranks_download_about_many_tensors_does_not_grow_with_the_ranks(ranks):
    on_two, on_four = (ranks(size, sizes_of_results) for size in (2, 4))
    for name in on_two[0]:
        assert max(found[name] for found in on_four) <= 1.15 * max(found[name] for found in on_two), name
