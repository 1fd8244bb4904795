"""Saving, loading and rebuilding."""

import io

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict

from gradkit.step import load_checkpoint, save_checkpoint
from testing.machine.actions.table import action, idle, level
from testing.machine.set_ups import LAYOUT, choices
from testing.machine.trainer import Trainer


def _through_a_file(value):
    file = io.BytesIO()
    torch.save(value, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def _save_dicts(m, optimizer_state):
    saved = _through_a_file((m.trainer.model.state_dict(), optimizer_state))

    def load():
        m.trainer.model.load_state_dict(saved[0])
        m.trainer.optimizer.load_state_dict(saved[1])
        m.consolidated = False

    return load


def _save_own(m):
    return _save_dicts(m, m.trainer.optimizer.shard_state_dict())


def _save_consolidated(m):
    return _save_dicts(m, m.compare_state())


def _save_checkpoint(m):
    save_checkpoint(m.folder / "checkpoint", m.trainer.model, m.trainer.optimizer)

    def load():
        load_checkpoint(m.folder / "checkpoint", m.trainer.model, m.trainer.optimizer)
        m.consolidated = False

    return load


def _save_with_torch(m):
    options = StateDictOptions(flatten_optimizer_state_dict=m.random.random() < 0.5)

    def dicts():
        return dict(
            zip("mo", get_state_dict(m.trainer.model, m.trainer.optimizer, options=options), strict=True)
        )

    def load():
        dcp.load(saved := dicts(), checkpoint_id=m.folder / "torch")
        given = {"model_state_dict": saved["m"], "optim_state_dict": saved["o"]}
        set_state_dict(m.trainer.model, m.trainer.optimizer, **given, options=options)
        m.consolidated = False
        m.oracle.start_momenta()

    dcp.save(dicts(), checkpoint_id=m.folder / "torch")
    return load


def suits_torch(m):
    """torch drops the state of frozen weights, and loads a tensor lr only into a tensor."""
    return (
        idle(m)
        and not m.trainer.frozen
        and not any(torch.is_tensor(g["lr"]) for g in m.trainer.optimizer.param_groups)
    )


def owns_its_state_dict(m):
    """From `consolidate_state_dict` until the next step, `state_dict` repeats that copy, however stale."""
    return idle(m) and not m.consolidated


def _another_layout(m):
    """Returns a set-up, and which of the frozen weights its buffers leave out."""
    layout = {axis: m.random.choice(choices(axis, m.ranks)) for axis in LAYOUT}
    layout["offload_state"] = "off" if m.trainer["offload_state"] else "on"  # state must load either way
    left_out = m.some(sorted(m.trainer.frozen))
    m.note(layout, "leaving out", left_out)
    return {**m.trainer.set_up, **layout}, set(left_out)


def _restart(m, set_up, left_out):
    old, m.trainer = m.trainer, Trainer(set_up)
    old.close()
    for _ in old.model:
        m.trainer.add_block()
    m.trainer.groups = old.groups
    m.trainer.freeze(old.frozen)
    m.trainer.build_buffers(left_out)
    m.trainer.build_optimizer()


@action(0.7, idle)
def resume_from_checkpoint(m):
    if m.random.random() < 0.5:
        m.trainer.close()
    load = _save_checkpoint(m)
    _restart(m, *_another_layout(m))
    load()


@action(1.5, suits_torch)
def resume_through_torch(m):
    load = _save_with_torch(m)
    _restart(m, *_another_layout(m))
    load()


@action(1, idle)
def resume_from_consolidated_state(m):
    load = _save_consolidated(m)
    _restart(m, *_another_layout(m))
    load()


@action(1, owns_its_state_dict)
def resume_from_own_state(m):
    load = _save_own(m)
    _restart(m, m.trainer.set_up, m.trainer.left_out)
    load()


@action(1, idle)
def roll_back(m):
    """Loads into the objects that saved, after a step that the oracle never takes."""
    save = m.random.choice([_save_checkpoint, _save_consolidated, *[_save_own] * owns_its_state_dict(m)])
    m.note("with", save.__name__)
    load = save(m)
    m.trainer.backward(m.gradients([m.trainable()] * m.ranks)[m.rank])
    m.trainer.optimizer.step()
    load()


@action(1, idle)
def rebuild_around_the_model(m):
    saved = _through_a_file(m.compare_state())
    m.trainer.close()
    m.trainer.set_up, left_out = _another_layout(m)
    m.trainer.build_buffers(left_out)
    m.trainer.build_optimizer()
    m.trainer.optimizer.load_state_dict(saved)
    m.consolidated = False


@action(1, lambda m: level(m) and m.trainer.buffers)
def rebuild_under_the_optimizer(m):
    """Closing discards the gradients. State that is already sharded fits only the same layout."""
    left_out, was_whole = m.trainer.left_out, not m.trainer.sharded
    m.trainer.close()
    if was_whole:
        m.trainer.set_up, left_out = _another_layout(m)
    m.trainer.build_buffers(left_out)
    m.oracle.zero_grad()
    m.begin_batch()


@action(1, level)
def consolidate(m):
    m.compare_state()
