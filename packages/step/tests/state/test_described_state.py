"""State keeps its dtype and class, and what cannot be resharded still loads where it was saved."""

import copy
import io

import pytest
import torch
from torch import optim

from gradkit.core import GradkitError
from gradkit.grad_buffers import GradBuffers
from gradkit.step import ComposedOptimizer, load_checkpoint, save_checkpoint
from testing.buffers import give, weights
from testing.checkpoints import assert_identical, rank
from testing.optimizers import Lean


def build(dtype=torch.float32, table=False, **options):
    model = weights(300, 200, dtype=dtype)
    GradBuffers(model, shard="dp", **options)
    return model, ComposedOptimizer(model, Lean, table=table)


def step(model, optimizer):
    give(model, [torch.arange(300) % 5, 1 + rank()])
    optimizer.step()
    return copy.deepcopy((dict(model.state_dict()), optimizer.state_dict()["state"]))


def reloaded(value):
    torch.save(value, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def resumes_on_the_same_set_up(folder):
    for dtype in (torch.float32, torch.bfloat16):
        model, optimizer = build(dtype, table=True)
        step(model, optimizer)
        save_checkpoint(folder, model, optimizer)
        saved = reloaded((model.state_dict(), optimizer.shard_state_dict()))
        expected = step(model, optimizer)
        for from_folder in (True, False):
            model, optimizer = build(dtype, table=True)
            if from_folder:
                load_checkpoint(folder, model, optimizer)
            else:
                model.load_state_dict(saved[0])
                optimizer.load_state_dict(saved[1])
            dtypes = [optimizer.state[model[0]][name].dtype for name in ("narrow", "double", "usual")]
            assert dtypes == [torch.bfloat16, torch.float64, torch.float32]
            assert_identical(step(model, optimizer), expected)
    with pytest.raises(GradkitError, match="belongs to its own shard"):
        optimizer.consolidate_state_dict()
    with pytest.raises(GradkitError, match="belongs to the shards that saved it"):
        load_checkpoint(folder, *build(table=True, bucket_bytes=1))


def test_opaque_state_loads_only_onto_the_shards_that_saved_it(ranks, tmp_path):
    ranks(2, resumes_on_the_same_set_up, tmp_path)


def whole_state_onto_shards(folder):
    model, optimizer = build(table=True, split="tensors")
    step(model, optimizer)
    save_checkpoint(folder, model, optimizer)
    whole = optimizer.consolidate_state_dict()
    assert whole["state"][0]["blocks"][0].tolist() == [600, 600]
    build(table=True, split="tensors", bucket_bytes=1)[1].load_state_dict(whole)
    model, optimizer = build(table=True, bucket_bytes=1)
    for load in (lambda: optimizer.load_state_dict(whole), lambda: load_checkpoint(folder, model, optimizer)):
        with pytest.raises(GradkitError, match="split='tensors'"):
            load()


def test_opaque_state_of_a_whole_tensor_is_not_cut(ranks, tmp_path):
    ranks(2, whole_state_onto_shards, tmp_path)


def test_only_state_in_the_dtype_of_the_arithmetic_follows_the_weights(tmp_path):
    model, optimizer = build()
    step(model, optimizer)
    save_checkpoint(tmp_path, model, optimizer)
    for from_folder in (True, False):
        wider, other = build(torch.float64)
        load_checkpoint(tmp_path, wider, other) if from_folder else other.load_state_dict(
            optimizer.state_dict()
        )
        assert [other.state[wider[0]][name].dtype for name in ("narrow", "usual")] == [
            torch.bfloat16,
            torch.float64,
        ]


def test_state_of_the_wrong_shape_is_refused_for_torchs_optimizers():
    plain = optim.SGD((other := weights(4)).parameters(), momentum=0.9)
    give(other, [1])
    plain.step()
    with pytest.raises(GradkitError, match=r"momentum_buffer .* has shape \(4,\)"):
        ComposedOptimizer(weights(5), optim.SGD).load_state_dict(plain.state_dict())


def saved_just_after_late_buffers():
    optimizer = ComposedOptimizer(model := weights(256))
    give(model, [1])
    optimizer.step()
    GradBuffers(model, shard="dp")
    optimizer.load_state_dict(saved := optimizer.state_dict())
    return saved["state"][0]["exp_avg"].shape


def test_a_state_dict_just_after_late_buffers_holds_the_shard(ranks):
    assert ranks(2, saved_just_after_late_buffers) == [(128,), (128,)]
