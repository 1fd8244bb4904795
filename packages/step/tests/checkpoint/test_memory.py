"""A load holds nothing twice, and still changes nothing if the checkpoint is bad."""

import weakref
from unittest import mock

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from gradkit.step import CheckpointError, compose, load_checkpoint, save_checkpoint
from gradkit.step.checkpoint import reader
from gradkit.step.checkpoint.models import ModelState
from testing.checkpoints import assert_identical, whole
from testing.resumable import net_run


class Allocations(TorchDispatchMode):
    """The most bytes that torch's operations have had in use at once."""

    def __init__(self):
        super().__init__()
        self.sizes, self.peak = weakref.WeakKeyDictionary(), 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        for tensor in tree_leaves(result):
            if type(tensor) is torch.Tensor and not tensor.is_meta:
                self.sizes[tensor.untyped_storage()] = tensor.untyped_storage().nbytes()
        self.peak = max(self.peak, sum(self.sizes.values()))
        return result


def trained(dtype=torch.float32, seed=0, **options):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(1500, 1001), nn.BatchNorm1d(1001), nn.Linear(1001, 300)).to(dtype)
    optimizer = compose(model, torch.optim.AdamW(model.parameters()), **options)
    model(torch.randn(2, 1500, dtype=dtype)).sum().backward()
    optimizer.step()
    return model, optimizer


def everything(model, optimizer):
    return whole({"model": dict(model.state_dict()), "state": optimizer.state_dict()["state"]})


@pytest.mark.parametrize(
    "options", [{}, {"dtype": torch.bfloat16, "moment_dtype": torch.int8, "master_dtype": torch.int8}]
)
def test_a_load_takes_little_more_than_training(tmp_path, options):
    saved = trained(**options)
    save_checkpoint(tmp_path, *saved)
    with Allocations() as allocations:
        model, optimizer = trained(seed=1, **options)
        between_steps, allocations.peak = sum(allocations.sizes.values()), 0
        load_checkpoint(tmp_path, model, optimizer)
    assert between_steps > 9 * 1500 * 1001
    assert allocations.peak < between_steps + 2 * reader.WINDOW_BYTES
    for ours, theirs in zip(model.parameters(), saved[0].parameters(), strict=True):
        assert_identical((ours, optimizer.state[ours]), (theirs, saved[1].state[theirs]))


@pytest.mark.parametrize(
    "where", [pytest.param(0.1, marks=pytest.mark.slow), 0.5, pytest.param(0.99, marks=pytest.mark.slow)]
)
def test_damage_anywhere_changes_nothing(tmp_path, where):
    save_checkpoint(tmp_path, *trained())
    (file,) = tmp_path.rglob("*.distcp")
    content = bytearray(file.read_bytes())
    content[int(where * len(content))] ^= 1
    file.write_bytes(content)
    before = everything(*(run := trained(seed=1)))
    with pytest.raises(CheckpointError, match=r"corrupted.*load another\.$"):
        load_checkpoint(tmp_path, *run)
    assert_identical(everything(*run), before)


def test_a_file_that_goes_after_the_checks_is_an_error_that_says_so(tmp_path):
    save_checkpoint(tmp_path, *(run := trained()))
    read_in_place = ModelState.read_in_place

    def after_a_loss(*args):
        next(tmp_path.rglob("*.distcp")).unlink()
        return read_in_place(*args)

    with (
        mock.patch.object(ModelState, "read_in_place", after_a_loss),
        pytest.raises(CheckpointError, match="partly loaded"),
    ):
        load_checkpoint(tmp_path, *run)


def saves(folder):
    run = net_run("zero-1, small buckets", dtype=torch.bfloat16).train(range(2))
    save_checkpoint(folder, run.model, run.optimizer)
    return run.outcome()


def loads_in_windows(folder, path):
    run = net_run(path, seed=1, dtype=torch.bfloat16)
    with mock.patch.object(reader, "WINDOW_BYTES", 48):
        load_checkpoint(folder, run.model, run.optimizer)
    return run.outcome()


def test_windows_that_end_anywhere_reach_any_layout(ranks, tmp_path):
    expected, _ = ranks(2, saves, tmp_path)
    assert_identical(loads_in_windows(tmp_path, "no buffers"), expected)
    for path in ("zero-2", "fsdp"):
        assert_identical(ranks(3, loads_in_windows, tmp_path, path)[2], expected)
