"""torchtitan flattens an optimizer's state with helpers of its own."""

import importlib.util
from pathlib import Path

import torch.distributed.checkpoint as dcp

from testing.checkpoints import assert_identical
from testing.resumable import Run


def torchtitans_helpers():
    """That file needs only torch, and the packages around it a dozen libraries."""
    name = "torchtitan.components.optim.utils"
    file = Path(importlib.util.find_spec("torchtitan").origin).parent / "components/optim/utils.py"
    spec = importlib.util.spec_from_file_location(name, file)
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module


def as_torchtitan_does(folder):
    utils = torchtitans_helpers()

    def flat(run):
        utils.init_optim_state(run.optimizer)
        return {"model": run.model.state_dict(), "optim": utils.get_flat_optim_state_dict(run.optimizer)}

    for path in ("zero-1", "tensors", "fsdp"):
        dcp.save(flat(Run(path).train(range(3))), checkpoint_id=folder / path)
        dcp.load(dicts := flat(run := Run(path, seed=1)), checkpoint_id=folder / path)
        utils.init_optim_state(run.optimizer)
        utils.load_flat_optim_state_dict(run.optimizer, dicts["optim"])
        assert_identical(run.train(range(3, 6)).outcome(), Run(path).train(range(6)).outcome())


def test_torchtitans_own_helpers_resume(ranks, tmp_path):
    ranks(2, as_torchtitan_does, tmp_path)
