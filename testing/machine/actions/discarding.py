"""Batches that are thrown away. They are so large that any trace of one, such as a residual, would show."""

import pytest

from gradkit.norms import grad_norm
from testing.machine.actions.batches import backward, drop_uneven_batch, step
from testing.machine.actions.table import action, finite, idle
from testing.machine.trainer import Planned

SPIKE = 2.0**14


def _spike(m, names, fails_at=None):
    """The oracle never sees it."""
    gradients = {name: SPIKE * gradient for name, gradient in m.gradients([names] * m.ranks)[m.rank].items()}
    m.trainer.backward(gradients, sync=m.random.random() < 0.8, fails_at=fails_at)


def _perhaps_finish(m):
    if m.random.random() < 0.6:
        m.note("after a norm")
        grad_norm(m.trainer.model.parameters())


def _by_zero_grad(m):
    _perhaps_finish(m)
    m.trainer.optimizer.zero_grad()


def _by_the_buffers(m):
    _perhaps_finish(m)
    for buffers in m.trainer.buffers:
        buffers.zero()
    m.trainer.model.zero_grad()


def _one_by_one(m):
    _perhaps_finish(m)
    _discard(m, m.trainable())


def _by_a_failed_backward(m):
    with pytest.raises(Planned):
        _spike(m, m.trainable(), fails_at=m.random.choice(m.trainable()))
    m.trainer.optimizer.zero_grad()


def _by_a_failed_stage(m):
    m.trainer.tripwire.armed = True
    with pytest.raises(Planned):
        m.trainer.optimizer.step()


def _by_a_skip(m):
    m.trainer.tripwire.skips = True
    m.trainer.optimizer.step()
    m.oracle.step(is_vetoed=True)
    m.consolidated = False


ENDINGS = [_by_zero_grad, _by_the_buffers, _one_by_one, _by_a_failed_backward, _by_a_failed_stage, _by_a_skip]


@action(3, idle)
def spike_is_dropped(m, ending=None):
    ending = ending or m.random.choice(ENDINGS)
    m.note(ending.__name__)
    _spike(m, m.trainable())
    ending(m)
    backward(m)
    m.compare_weights()  # after an unwatched step, the oracle's unit-wise clip has yet to see them
    step(m)


@action(0.2, idle)
def spikes_are_dropped_in_every_way(m):
    for ending in ENDINGS:
        spike_is_dropped(m, ending)
        m.compare_weights()


@action(1, idle)
def one_rank_fails_before_backward(m):
    gradients, failing = m.gradients([m.trainable()] * m.ranks), m.random.randrange(m.ranks)
    # With two buffers, the ranks would hold each other up.
    if m.rank != failing and len(m.trainer.buffers) < 2 and not m.sends_block:
        m.trainer.backward({name: SPIKE * gradient for name, gradient in gradients[m.rank].items()})
    drop_uneven_batch(m)


@action(2, finite)
def discard_some(m):
    names = m.some(m.trainable())
    m.note(names)
    _discard(m, names)
    m.oracle.discard(names)


def _discard(m, names):
    parameters = m.trainer.parameters
    for block, buffers in enumerate(m.trainer.buffers):
        buffers.discard([parameters[name] for name in names if name.startswith(f"{block}.")])
    for name in () if m.trainer.buffers else names:
        parameters[name].grad = None
