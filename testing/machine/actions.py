"""What a training script may do next. Each action does it to the trainer and to the oracle."""

import copy
import io
from collections import defaultdict
from collections.abc import Callable
from typing import NamedTuple

import pytest
import torch

from gradkit.clip import clip_grad_norm_, clip_grad_norms_, clip_grad_unitwise_, clip_grad_value_
from gradkit.norms import grad_norm, grad_norms
from gradkit.step import load_checkpoint, save_checkpoint
from testing.machine.machine import Mismatch
from testing.machine.set_ups import BLOCKS, LAYOUT, choices
from testing.machine.trainer import Planned, Trainer, names_in


class Action(NamedTuple):
    run: Callable
    weight: float
    allowed: Callable


ACTIONS = {}


def action(weight, when=lambda m: True):
    def register(function):
        ACTIONS[function.__name__] = Action(function, weight, when)
        return function

    return register


def idle(m):
    return not m.backwards


def accumulating(m):
    """After a norm or a clip, backward is refused. A fourth one's sums would not be exact in bf16."""
    return not m.finished and m.backwards < 3


def pending(m):
    """No norm is taken between a step and the next backward, which would then be refused."""
    return m.backwards > 0


def clippable(m):
    """How far a NaN spreads before a clip sees it depends on the wire."""
    return pending(m) and not m.poisoned


def level(m):
    """A rank that has sent more buckets than another waits for seconds if that one does other work."""
    return not m.uneven


def has_state(m):
    return any(map(m.oracle.state_of, m.oracle.weights))


# Gradients


def _backward(m, names_by_rank, sync=True, poison=None):
    gradients = m.gradients(names_by_rank)
    if poison is not None:
        rank = m.random.randrange(m.ranks)
        name = m.random.choice([name for name, gradient in gradients[rank].items() if gradient.numel()])
        flat = gradients[rank][name].view(-1)
        flat[m.random.randrange(len(flat))], m.poisoned = poison, True
        m.note(poison, "in", name, "on rank", rank)
    m.trainer.backward(gradients[m.rank], sync=sync)
    m.oracle.backward(gradients)
    m.backwards += 1


def _uneven(m):
    """Some are unused on all ranks and some on a few. A rank may use none."""
    used = m.some(m.trainable(), 0.7)
    names_by_rank = [m.some(used, m.random.choice([0, 0.6, 0.6, 1])) for _ in range(m.ranks)]
    if len(m.trainer.buffers) > 1 and m.trainer["overlap"]:
        # Ranks that send the buckets of two buffers in different orders hold each other up for seconds.
        names_by_rank = [used] * m.ranks
    m.uneven |= any(names != used for names in names_by_rank)
    m.note("ranks use", names_by_rank)
    return names_by_rank


@action(10, accumulating)
def backward(m):
    _backward(m, [m.trainable()] * m.ranks)


@action(6, accumulating)
def backward_with_unused(m):
    _backward(m, _uneven(m))


@action(5, accumulating)
def backward_under_no_sync(m):
    _backward(m, _uneven(m) if m.random.random() < 0.4 else [m.trainable()] * m.ranks, sync=False)


@action(1.5, accumulating)
def backward_not_finite(m):
    _backward(m, [m.trainable()] * m.ranks, poison=m.random.choice([torch.nan, torch.inf, -torch.inf]))


@action(1, accumulating)
def backward_raises(m):
    name = m.random.choice(m.trainable())
    m.note("at", name)
    gradients = m.gradients([sorted({*names, name}) for names in _uneven(m)])
    with pytest.raises(Planned):
        m.trainer.backward(gradients[m.rank], fails_at=name)
    zero_grad(m)


@action(1.5)
def zero_grad(m):
    m.trainer.optimizer.zero_grad()
    m.oracle.zero_grad()
    m.begin_batch()


# Norms and clips


def _halves(m):
    names, parameters = list(m.trainer.parameters), m.trainer.parameters
    halves = {"even": names[::2], "odd": names[1::2]}
    return halves, {half: [parameters[name] for name in names] for half, names in halves.items()}


@action(2, pending)
def norm(m):
    norm_type, m.finished = m.random.choice([2.0, 2.0, 1.0, torch.inf]), True
    m.note("of type", norm_type)
    found = grad_norm(m.trainer.model.parameters(), norm_type)
    m.compare_norm("the norm", found, m.oracle.norm(norm_type), m.oracle.scale)


@action(1, clippable)
def norms_by_group(m):
    (halves, groups), m.finished = _halves(m), True
    for half, found in grad_norms(groups).items():
        m.compare_norm(f"the {half} norm", found, m.oracle.norm(names=halves[half]), m.oracle.scale)


def _before_clip(m):
    m.finished = True
    m.allow_bf16_gradients()
    return m.oracle.scale


@action(2, clippable)
def clip_by_norm(m):
    limit = _before_clip(m) * m.random.choice([6.0, 12.0, 1000.0])
    m.note("to", limit)
    found = clip_grad_norm_(m.trainer.model.parameters(), limit)
    m.compare_norm("the norm before the clip", found, m.oracle.norm(), m.oracle.scale)
    m.oracle.clip_norm(limit)


@action(1, clippable)
def clip_by_group(m):
    (halves, groups), limit = _halves(m), _before_clip(m) * 6.0
    for half, found in clip_grad_norms_(groups, limit).items():
        m.compare_norm(f"the {half} norm", found, m.oracle.norm(names=halves[half]), m.oracle.scale)
        m.oracle.clip_norm(limit, names=halves[half])


@action(1, clippable)
def clip_by_value(m):
    limit = _before_clip(m) * 0.375
    clip_grad_value_(m.trainer.model.parameters(), limit)
    m.oracle.clip_value(limit)


@action(1, clippable)
def clip_by_unit(m):
    clipping = _before_clip(m) * 0.375
    clip_grad_unitwise_(m.trainer.model.parameters(), clipping, 0.5)
    m.oracle.clip_units(clipping, 0.5)


# Steps


@action(24, pending)
def step(m):
    if m.trainer["clip"].rounds_gradients:
        m.allow_bf16_gradients()
    m.trainer.optimizer.step()
    report, (norm, skipped) = m.trainer.optimizer.report, m.oracle.step()
    if bool(report["skipped"]) != skipped:
        raise Mismatch(f"skipped is {bool(report['skipped'])}, not {skipped}")
    m.compare_norm("the reported norm", report["grad_norm"], norm)
    m.record_peaks()
    m.begin_batch()
    m.consolidated = False


@action(4, pending)
def step_unwatched(m):
    """The next action meets any gather that is still under way."""
    step(m)
    m.watched = False


@action(0.5, idle)
def step_without_gradients(m):
    step(m)


@action(1.5, pending)
def stage_raises(m):
    """Only `zero_grad` follows: the reduction is finished, so a backward would be refused.

    No inner optimizer raises, because it would keep that step's gradients.
    """
    m.trainer.tripwire.armed = True
    with pytest.raises(Planned):
        m.trainer.optimizer.step()
    zero_grad(m)


# Groups


@action(1.5, idle)
def freeze(m):
    """Each block keeps its first weight, so that there is always something to train."""
    names = m.some([name for block in range(len(m.trainer.model)) for name in names_in(block)[1:]], 0.4)
    m.note(names)
    m.trainer.freeze(m.trainer.frozen | set(names))


@action(3, lambda m: idle(m) and m.trainer.frozen - m.trainer.left_out)
def unfreeze(m):
    """Those that the buffers left out have to wait for new ones."""
    m.trainer.freeze(m.trainer.left_out)


@action(0.7, lambda m: idle(m) and len(m.trainer.model) < len(BLOCKS))
def add_group(m):
    (group,) = m.add_block()
    m.trainer.add_buffers(m.trainer.model[-1])
    m.trainer.optimizer.add_param_group(m.trainer.group(*group))


OPTIONS = {
    "lr": [0.05, 0.2, torch.tensor(0.125)],
    "weight_decay": [0.0, 0.3],
    "betas": [(0.5, 0.9), (0.9, 0.5)],
    "momentum": [0.3, 0.8],
    "maximize": [True, False],
}


@action(2)
def change_option(m):
    number = m.random.randrange(len(m.trainer.groups))
    ours, theirs = m.trainer.optimizer.param_groups[number], m.oracle.optimizers[number].param_groups[0]
    key = m.random.choice([key for key in OPTIONS if key in theirs])
    value = m.random.choice(OPTIONS[key])
    m.note("group", number, key, value)
    ours[key], theirs[key] = copy.deepcopy(value), value.item() if torch.is_tensor(value) else value


# Weights and state, changed from outside


def _new_weights(m):
    """Far from the last update: a value that equals the rounded master would not count as a change."""
    m.trainer.wait_for_weights()
    names = m.some(m.trainer.parameters)
    m.note(names)
    for name in names:
        parameter, old = m.trainer.parameters[name], m.oracle.stepped[name]
        offset = (0.25 + torch.rand(old.shape, generator=m.generator) / 4) * (1 + old.abs())
        value = torch.empty_like(parameter).copy_(old - offset.copysign(old))
        m.oracle.set_weight(name, value)
        yield parameter, value


@action(1)
def write_weights_in_place(m):
    for parameter, value in _new_weights(m):
        m.random.choice([parameter.data, parameter.detach()]).copy_(value)


@action(1)
def replace_weight_data(m):
    for parameter, value in _new_weights(m):
        parameter.data = value


def _changed(key, value):
    """The same on a shard as on the whole."""
    return value.clone() if key == "master" else value + 2 if key == "step" else value * 0.5


def _states(m, chance=0.6):
    """Changes the oracle's state of some parameters, and yields those with this rank's own."""
    names = m.some(filter(m.oracle.state_of, m.oracle.weights), chance)
    m.note(names)
    for name in names:
        theirs, parameter = m.oracle.state_of(name), m.trainer.parameters[name]
        theirs.update({key: _changed(key, value) for key, value in theirs.items()})
        if ours := m.trainer.optimizer.state.get(parameter):
            yield parameter, ours


@action(1, has_state)
def write_state_in_place(m):
    for _, state in _states(m):
        for key, value in state.items():
            value.copy_(_changed(key, value))


@action(1, has_state)
def replace_state_entries(m):
    for _, state in _states(m):
        for key in list(state):
            state[key] = _changed(key, state[key])


@action(1, has_state)
def replace_state_dicts(m):
    for parameter, state in _states(m):
        m.trainer.optimizer.state[parameter] = {key: _changed(key, value) for key, value in state.items()}


@action(1, has_state)
def replace_all_state(m):
    new = defaultdict(dict, m.trainer.optimizer.state)
    for parameter, state in _states(m, chance=1):
        new[parameter] = {key: _changed(key, value) for key, value in state.items()}
    m.trainer.optimizer.state = new


@action(0.7, has_state)
def delete_state(m):
    m.compare_weights()
    names = m.some(m.oracle.weights)
    m.note(names)
    for name in names:
        m.trainer.optimizer.state.pop(m.trainer.parameters[name], None)
        m.oracle.forget(name)


@action(0.7, has_state)
def clear_all_state(m):
    m.compare_weights()
    m.trainer.optimizer.state.clear()
    for name in m.oracle.weights:
        m.oracle.forget(name)


# Saving, loading and rebuilding. State is saved before its buffers close: afterwards that is refused.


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
    return _save_dicts(m, m.trainer.optimizer.state_dict())


def _save_consolidated(m):
    return _save_dicts(m, m.compare_state())


def _save_checkpoint(m):
    save_checkpoint(m.folder / "checkpoint", m.trainer.model, m.trainer.optimizer)

    def load():
        load_checkpoint(m.folder / "checkpoint", m.trainer.model, m.trainer.optimizer)
        m.consolidated = False

    return load


def owns_its_state_dict(m):
    """From `consolidate_state_dict` until the next step, `state_dict` repeats that copy, however stale."""
    return idle(m) and not m.consolidated


def _another_layout(m):
    """Returns a set-up, and which of the frozen weights its buffers leave out."""
    layout = {axis: m.random.choice(choices(axis, m.ranks)) for axis in LAYOUT}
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
    load = _save_checkpoint(m)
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
    if was_whole:
        # A `state_dict()` that is the first call to meet new shards labels the whole state as a shard.
        m.trainer.optimizer.zero_grad()


@action(1, level)
def consolidate(m):
    m.compare_state()
