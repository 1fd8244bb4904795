"""Tables whose gradients stay sparse, against plain torch in one process on all ranks' rows."""

import copy
import functools
import io
import itertools
import warnings

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn, optim
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.nn.utils import clip_grad_norm_, clip_grad_value_

from gradkit import clip
from gradkit.core import ArgumentError
from gradkit.step import ClipNorm, NoiseScale, compose, load_checkpoint, save_checkpoint
from testing.checkpoints import rank
from testing.collectives import over_sockets, record_collectives
from testing.tables import ROWS, Recommender, backward, follows_one_process, lookups, reference_step

OPTIMIZERS = {
    "SGD": functools.partial(optim.SGD, lr=0.1),
    "momentum": functools.partial(optim.SGD, lr=0.1, momentum=0.7, nesterov=True),
    "decay": functools.partial(optim.SGD, lr=0.1, weight_decay=0.1),
    "Adagrad": functools.partial(optim.Adagrad, lr=0.1, eps=0.3),
}
CLIPS = {
    "torch's": lambda model: clip_grad_norm_(model.parameters(), 0.5),
    "one at a time": lambda model: clip_grad_norm_(model.parameters(), 0.5, foreach=False),
    "gradkit's": lambda model: clip.clip_grad_norm_(model, 0.5),
}

pytestmark = pytest.mark.filterwarnings("ignore:Sparse invariant")


def world_size():
    return dist.get_world_size() if dist.is_initialized() else 1


def each_optimizer():
    warnings.filterwarnings("ignore", "Sparse invariant")
    clips = itertools.cycle([*CLIPS.values(), None])
    for make, zero_stage in itertools.product(OPTIMIZERS.values(), (0, 1, 2)):
        follows_one_process(make, next(clips), zero_stage=zero_stage)
    follows_one_process(OPTIMIZERS["SGD"], CLIPS["torch's"], average=False, scale=1 / world_size())


def test_one_process_follows_torch():
    each_optimizer()


@pytest.mark.parametrize("size", [2, pytest.param(3, marks=pytest.mark.slow)])
def test_ranks_follow_one_process(ranks, size):
    ranks(size, each_optimizer)


def sparse_adam_steps_first():
    for options in ({}, {"overlap": False}, {"zero_stage": 1}):
        model, exact = Recommender(), Recommender().double()
        pairs = [
            [optim.SparseAdam(each.table.parameters(), 0.1, eps=0.3), optim.SGD(each.head.parameters(), 0.1)]
            for each in (model, exact)
        ]
        for step in range(3):
            if not step:
                pairs[0] = [compose(model, optimizer, **options) for optimizer in pairs[0]]
            backward(model, step, rank())
            for each in range(world_size()):
                backward(exact, step, each, 1 / world_size())
            for optimizer in itertools.chain(*pairs):
                optimizer.step()
                optimizer.zero_grad()
        torch.testing.assert_close(model.state_dict(), exact.float().state_dict())


def test_a_table_with_an_optimizer_of_its_own_is_averaged_before_that_steps(ranks):
    ranks(2, sparse_adam_steps_first)


def what_travels():
    with over_sockets():
        model = Recommender(rows=100_000)
        optimizer = compose(model, optim.SGD(model.parameters(), 0.1), zero_stage=1)
    with record_collectives() as calls:
        backward(model, 0, rank())
        clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
    touched = torch.cat([lookups(0, each).flatten() for each in range(2)]).unique()
    assert model.table.weight.grad.coalesce().indices()[0].equal(touched)
    # The bucket, the counts, the rows and the weights, each once.
    assert calls.names.count("send") == 4
    assert calls.sent < 2000


def test_only_touched_rows_travel_and_only_once(ranks):
    ranks(2, what_travels)


def uneven_use():
    model = Recommender()
    optimizer = compose(model, optim.SGD(model.parameters(), 1.0))
    table, before = model.table.weight, model.table.weight.detach().clone()

    def look_up(row):
        (model.head.bias.sum() + (0 if row is None else model.table(torch.tensor([row])).sum())).backward()

    look_up(3 if rank() else None)
    optimizer.step()
    look_up(None)  # what the last step used is spent, even with no zero_grad()
    assert table.grad is None
    optimizer.step()
    look_up(4)
    optimizer.buffers.zero()
    with optimizer.no_sync():
        look_up(5 + rank())
    optimizer.step()
    table.grad = torch.full_like(table, 2.0 * rank())
    optimizer.step()
    moved = torch.ones(ROWS)
    moved[[3, 5, 6]] += 0.5
    torch.testing.assert_close(before - table, moved[:, None].expand_as(table))


def test_unused_spent_discarded_unsynced_and_assigned_gradients(ranks):
    ranks(2, uneven_use)


def test_16_bit_rows_add_up_in_fp32_and_keep_a_master():
    table = nn.Embedding(4, 2, sparse=True, dtype=torch.bfloat16)
    nn.init.ones_(table.weight)
    optimizer = compose(table, optim.SGD(table.parameters(), 2.0**-20))
    for _ in range(8):
        for _ in range(512):
            table(torch.tensor([1])).sum().backward()
        optimizer.step()
        table.weight.data[2] = 5.0
    assert table.weight[:, 0].tolist() == [1, 1 - 2**-8, 5, 1]
    table(torch.tensor([2])).sum().backward()
    optimizer.step()
    assert optimizer.state[table.weight]["master"][2, 0] == 5 - 2.0**-20


@pytest.mark.parametrize("foreach", [None, False])
def test_torchs_clips_take_rows_with_one_index_as_one(foreach):
    model, exact = Recommender(), Recommender(sparse=False)
    compose_result = compose(model, optim.SGD(model.parameters(), 0.1))
    for clip_ in (functools.partial(clip_grad_norm_, norm_type="inf"), clip_grad_value_):
        for each in (model, exact):
            each.zero_grad()
            backward(each, 0, 0)
            clip_(each.parameters(), 0.05, foreach=foreach)
        torch.testing.assert_close(model.table.weight.grad.to_dense(), exact.table.weight.grad)
    torch.save(model.table.weight.grad, file := io.BytesIO())
    file.seek(0)
    assert type(torch.load(file)) is type(copy.deepcopy(model.table.weight.grad)) is torch.Tensor
    with pytest.raises(ArgumentError, match="stays sparse"):
        compose_result.buffers.full_grad(model.table.weight)


def test_tables_that_are_added_up_share_no_values():
    tables = nn.ModuleList(nn.Embedding(4, 2, sparse=True) for _ in range(2))
    optimizer, scaler = compose(tables, optim.SGD(tables.parameters(), 1.0)), torch.amp.GradScaler("cpu")
    before, row = [table.weight[1].clone() for table in tables], torch.tensor([1])
    scaler.scale(((tables[0](row) + tables[1](row)) * torch.tensor([1.0, 2.0])).sum()).backward()
    scaler.unscale_(optimizer)
    scaler.step(optimizer)
    for table, old in zip(tables, before, strict=True):
        torch.testing.assert_close(old - table.weight[1], torch.tensor([1.0, 2.0]))


def noise_scales():
    found = []
    for model in (Recommender(), Recommender(sparse=False)):
        optimizer = compose(model, optim.SGD(model.parameters(), 0.1), stages=[NoiseScale(4)])
        backward(model, 0, rank())
        optimizer.step()
        found.append(optimizer.report["noise_scale"])
    torch.testing.assert_close(*found, rtol=1e-5, atol=0)  # fp64, but of fp32 norms summed in two orders


def test_the_noise_scale_counts_a_table(ranks):
    ranks(2, noise_scales)


def test_a_tied_table_and_one_of_adamw_are_dense():
    tied = nn.Sequential(nn.Embedding(4, 2, sparse=True), nn.Linear(2, 4, bias=False))
    tied[1].weight = tied[0].weight
    for model, kind in ((tied, optim.SGD), (nn.Embedding(4, 2, sparse=True), optim.AdamW)):
        optimizer = compose(model, kind(model.parameters(), 0.1))
        model(torch.tensor([1])).sum().backward()
        assert optimizer.buffers.full_grad(next(model.parameters()))[1].all()


def _own_checkpoint(folder, saved, loaded):
    save_checkpoint(folder, *saved)
    load_checkpoint(folder, *loaded)


def _state_dicts(folder, saved, loaded):
    saved[1].consolidate_state_dict(None)
    loaded[0].load_state_dict(saved[0].state_dict())
    loaded[1].load_state_dict(copy.deepcopy(saved[1].state_dict()))


def _torchs_route(folder, saved, loaded):
    dcp.save(dict(zip("mo", get_state_dict(*saved), strict=True)), checkpoint_id=folder)
    dcp.load(state := dict(zip("mo", get_state_dict(*loaded), strict=True)), checkpoint_id=folder)
    set_state_dict(*loaded, model_state_dict=state["m"], optim_state_dict=state["o"])


def resumes(folder):
    """A table that was dense in the buffers stands for the state of a release that sent it so."""
    warnings.filterwarnings("ignore", "Sparse invariant")
    ways = _own_checkpoint, _state_dicts, _torchs_route
    for number, (name, was_sparse, way) in enumerate(
        itertools.product(("momentum", "Adagrad"), (True, False), ways)
    ):
        exact, runs = Recommender(sparse=False).double(), []
        for model in (Recommender(sparse=was_sparse), Recommender()):
            runs.append(
                (
                    model,
                    compose(
                        model, OPTIMIZERS[name](model.parameters()), zero_stage=1, stages=[ClipNorm(0.5)]
                    ),
                )
            )
        reference = OPTIMIZERS[name](exact.parameters())
        for step in range(4):
            model, optimizer = runs[step >= 2]
            if step == 2:
                way(folder / str(number), *runs)
            backward(model, step, rank())
            optimizer.step()
            optimizer.zero_grad()
            reference_step(exact, reference, step, world_size(), microbatches=1)
        torch.testing.assert_close(model.state_dict(), exact.float().state_dict(), msg=f"{name} {way}")


def test_state_resumes_in_each_way_whether_it_was_saved_sparse_or_dense(ranks, tmp_path):
    ranks(2, resumes, tmp_path)


def shards_of_a_dense_table():
    runs = [Recommender(sparse=False), Recommender(), Recommender()]
    runs[2].table.sparse = False  # the upgrade step
    saved, refusing, taking = (compose(m, OPTIMIZERS["Adagrad"](m.parameters()), zero_stage=1) for m in runs)
    backward(runs[0], 0, rank())
    saved.step()
    with pytest.raises(ArgumentError, match="consolidate"):
        refusing.load_state_dict(saved.shard_state_dict())
    taking.load_state_dict(saved.shard_state_dict())
    for optimizer in (saved, taking):
        optimizer.consolidate_state_dict(None)
    refusing.load_state_dict(taking.state_dict())
    torch.testing.assert_close(
        refusing.state[runs[1].table.weight]["sum"], saved.state_dict()["state"][0]["sum"]
    )


def test_each_ranks_shard_of_a_table_that_was_sent_dense_can_be_brought_over(ranks):
    ranks(2, shards_of_a_dense_table)
