"""Values that differed between the ranks reach another number of them only if the caller asks."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn

from gradkit.grad_buffers import GradBuffers
from gradkit.step import CheckpointError, compose, load_checkpoint, save_checkpoint
from testing.checkpoints import assert_identical, rank


class Counting(nn.BatchNorm1d):
    count = 0

    def get_extra_state(self):
        return self.count

    def set_extra_state(self, state):
        self.count = state


def built():
    model = Counting(2)
    return model, torch.optim.SGD(model.parameters(), lr=0.1)


def saves(folder):
    def save(name, change=lambda *_: None, extra=None):
        change(*(parts := built()))
        save_checkpoint(folder / name, *parts, extra=extra)

    def with_own_means(wrap):
        model, _ = built()
        wrapped = wrap(model)
        model.running_mean.fill_(5 + rank())
        save_checkpoint(folder / wrap.__name__, wrapped if isinstance(wrapped, nn.Module) else model, None)

    save("generator", extra=torch.Generator().manual_seed(rank()).get_state())
    save("buffer", lambda model, _: model.running_mean.fill_(5 + rank()))
    save("extra state", lambda model, _: model.set_extra_state(5 + rank()))
    save("rate", lambda _, optimizer: optimizer.param_groups[0].update(lr=5 + rank()))
    save("equal", extra={"position": torch.ones(2 + rank())[:2], **dict.fromkeys(["ab", "ba"][rank()], 0)})
    with_own_means(GradBuffers)
    with_own_means(nn.parallel.DistributedDataParallel)


def loads(folder):
    is_same_number = dist.is_initialized() and dist.get_world_size() == 2
    own = rank() if is_same_number else 0
    model, optimizer = built()
    found = {
        "generator": lambda extra: torch.equal(extra, torch.Generator().manual_seed(own).get_state()),
        "buffer": lambda _: model.running_mean[0] == 5 + own,
        "extra state": lambda _: model.count == 5 + own,
        "rate": lambda _: optimizer.param_groups[0]["lr"] == 5 + own,
    }
    for name, is_right in found.items():
        if not is_same_number:
            before = copy.deepcopy(model.state_dict())
            with pytest.raises(
                CheckpointError, match=r"differed between the 2 ranks.*if_ranks_differed='first'"
            ):
                load_checkpoint(folder / name, model, optimizer)
            assert_identical(model.state_dict(), before)
        assert is_right(load_checkpoint(folder / name, model, optimizer, if_ranks_differed="first")), name
    assert load_checkpoint(folder / "equal", model, optimizer)["position"].tolist() == [1, 1]
    for name in ("GradBuffers", "DistributedDataParallel"):  # whose next forward would take the first rank's
        load_checkpoint(folder / name, model, None)
        assert model.running_mean[0] == 5 + own


def test_the_caller_says_what_another_number_of_ranks_gets(ranks, tmp_path):
    ranks(2, saves, tmp_path)
    for size in (2, 3):
        ranks(size, loads, tmp_path)
    loads(tmp_path)
    with pytest.raises(CheckpointError, match="is 'refuse' or 'first'"):
        load_checkpoint(tmp_path / "equal", *built(), if_ranks_differed="last")


def evaluates_after_a_load(folder):
    def run(wrap):
        model = wrap(nn.BatchNorm1d(2))
        return model, compose(model, torch.optim.SGD(model.parameters()))

    for wrap in (lambda model: model, nn.parallel.DistributedDataParallel):
        model, optimizer = run(wrap)
        model(torch.eye(2) + 10 * rank()).sum().backward()
        optimizer.step()
        save_checkpoint(folder, model, optimizer)
        with torch.no_grad():
            expected = model.eval()(torch.ones(1, 2))
        for loading in ((model, optimizer), run(wrap)):
            load_checkpoint(folder, *loading)
            with torch.no_grad():
                assert_identical(loading[0].eval()(torch.ones(1, 2)), expected)
    return expected


def test_an_evaluation_after_a_load_has_the_first_ranks_statistics(ranks, tmp_path):
    assert_identical(*ranks(2, evaluates_after_a_load, tmp_path))
