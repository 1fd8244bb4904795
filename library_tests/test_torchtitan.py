"""The manual's recipe in torchtitan's optimizer, scheduler and checkpoint components."""

import re
import sys
import types
from dataclasses import replace
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.fsdp import fully_shard
from torchtitan.components.checkpointer import CheckpointManager
from torchtitan.components.optim import AdamW, LRSchedulersContainer, Optim, OptimizersContainer, utils
from torchtitan.distributed import ParallelismContext

from testing.buffers import batch, mlp, world_size
from testing.checkpoints import assert_identical, rank, whole
from testing.resumable import Run

STEPS, MAX_NORM = 6, 2.0
ADAMW = {"lr": 0.05, "eps": 0.3}  # with a usual eps, Adam hardly notices a gradient of the wrong scale


def recipe():
    manual = (Path(__file__).parent.parent / "docs/frameworks.md").read_text(encoding="utf-8")
    module = sys.modules["recipe"] = types.ModuleType("recipe")
    exec(re.search(r"## torchtitan.*?```python\n(.*?)```", manual, re.DOTALL)[1], vars(module))
    return module


class Job:
    """Each pipeline stage here is a model with a loss of its own. The clip still spans them."""

    def __init__(self, context, is_ours, folder, **options):
        self.place = context.get_mesh("pp").get_local_rank() if context.pp_enabled else 0
        self.model = torch.nn.ModuleDict({f"stage{self.place}": mlp(seed=self.place)})
        fully_shard(self.model[f"stage{self.place}"], mesh=context.get_mesh("dp_shard"))
        module = recipe()
        config, kind = (module.optim, module.ComposedAdamW) if is_ours else (Optim.Config(), AdamW)
        by_pattern = [
            kind.Config(pattern="bias", weight_decay=0.0, **ADAMW),
            kind.Config(pattern=".*", **ADAMW, **options),
        ]
        self.optim = replace(
            config,
            optimizer=OptimizersContainer.Config(optimizers=by_pattern),
            lr_scheduler=LRSchedulersContainer.Config(warmup_steps=2),
            max_norm=MAX_NORM,
        ).build(
            model_parts=[self.model],
            parallelism_context=context,
            training_steps=STEPS,
            pp_has_last_stage=True,
        )
        self.checkpoints = CheckpointManager.Config(folder=str(folder), interval=3, keep_latest_k=0).build(
            model_parts=[self.model],
            optimizers=self.optim.optimizers,
            lr_schedulers=self.optim.lr_schedulers,
            ema=None,
            extra_states={},
            sd_adapter=None,
        )

    def train(self, done=0):
        if done:
            assert self.checkpoints.load(done)
        for step in range(done + 1, STEPS + 1):
            self.optim.zero_grad()
            loss = self.model[f"stage{self.place}"](batch(step, rank())).square().sum()
            loss.backward()
            norm = self.optim.step(loss.detach(), current_step=step)
            assert norm > MAX_NORM
            if step == 3 and not done:
                assert self.checkpoints.save(step)
        return {"norm": norm, **{name: whole(weight) for name, weight in self.model.state_dict().items()}}


def follows_and_resumes(folder, pipeline_stages):
    degrees = {"dp_replicate": 1, "dp_shard": 2, "cp": 1, "tp": 1, "pp": pipeline_stages, "ep": 1}
    context = ParallelismContext(**degrees, world_size=world_size(), enable_sequence_parallel=False)
    with mock.patch("torchtitan.distributed.parallelism_context.device_type", "cpu"):
        context.build_mesh()

    def assert_close(found):
        torch.testing.assert_close(found, expected, rtol=2e-5, atol=2e-6)

    expected = Job(context, False, folder / "theirs").train()
    assert_close(ours := Job(context, True, folder / "ours").train())
    assert_identical(Job(context, True, folder / "ours").train(done=3), ours)
    assert_close(Job(context, True, folder / "theirs").train(done=3))
    assert_close(Job(context, False, folder / "ours").train(done=3))
    for narrow in ("bfloat16", "int8"):
        lean = Job(context, True, folder / narrow, moment_dtype=narrow).train()
        assert_identical(Job(context, True, folder / narrow, moment_dtype=narrow).train(done=3), lean)


@pytest.mark.parametrize("pipeline_stages", [1, 2])
def test_the_recipe_follows_torchtitans_adamw_and_resumes(ranks, tmp_path, pipeline_stages):
    ranks(2 * pipeline_stages, follows_and_resumes, tmp_path, pipeline_stages, timeout=400)


def as_torchtitan_does(folder):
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
