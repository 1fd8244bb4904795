"""Groups, weights and state that a script changes by hand."""

import copy
from collections import defaultdict

import torch

from testing.machine.actions.table import action, has_state, idle
from testing.machine.set_ups import BLOCKS
from testing.machine.trainer import names_in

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
    groups = m.add_block()
    m.trainer.add_buffers(m.trainer.model[-1])
    for group in groups:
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
    if key == "betas":
        value += tuple(theirs[key][2:])  # AdEMAMix has a third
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
        m.slack[name] = 0.0
        m.allow_last_bit(name, 0.5)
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
    stays = key.startswith("master") or key.endswith(".codes")
    return value.clone() if stays else value + 2 if key == "step" else value * 0.5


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
