"""Backward passes, norms, clips and steps."""

import pytest
import torch

from gradkit.clip import clip_grad_norm_, clip_grad_norms_, clip_grad_unitwise_, clip_grad_value_
from gradkit.norms import grad_norm, grad_norms
from testing.machine.actions.table import accumulating, action, clippable, finite, idle, pending
from testing.machine.machine import Mismatch
from testing.machine.trainer import Planned

# Gradients


def _backward(m, names_by_rank, sync=True, poison=None):
    if idle(m) and not any(names_by_rank):  # or `.grad` would still show what the last step used, as in torch
        m.trainer.optimizer.zero_grad()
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


def _uneven(m, is_cut_short=False):
    """Some are unused on all ranks and some on a few. A rank may use none."""
    used = m.some(m.trainable(), 0.7)
    names_by_rank = [m.some(used, m.random.choice([0, 0.6, 0.6, 1])) for _ in range(m.ranks)]
    # Ranks that send the buckets of two buffers in different orders hold each other up for seconds.
    may_cross = len(m.trainer.buffers) > 1 and m.trainer["overlap"]
    blocks_reached = {frozenset(name.split(".")[0] for name in names) for names in names_by_rank}
    may_send_alone = is_cut_short or len(blocks_reached) > 1
    # A rank whose backward reaches nothing would take the buffers to be finished still.
    if may_cross or (m.sends_block and may_send_alone) or (m.finished and len(blocks_reached) > 1):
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
    gradients = m.gradients([sorted({*names, name}) for names in _uneven(m, is_cut_short=True)])
    with pytest.raises(Planned):
        m.trainer.backward(gradients[m.rank], fails_at=name)
    drop_uneven_batch(m)


def drop_uneven_batch(m):
    for buffers in m.trainer.buffers:
        buffers.zero()
    m.uneven = False
    zero_grad(m)


@action(1.5)
def zero_grad(m):
    if m.uneven:  # a rank may have sent what another has not
        return drop_uneven_batch(m)
    m.trainer.optimizer.zero_grad()
    m.oracle.zero_grad()
    m.begin_batch()


# Norms and clips


def _halves(m):
    names, parameters = list(m.trainer.parameters), m.trainer.parameters
    halves = {"even": names[::2], "odd": names[1::2]}
    return halves, {half: [parameters[name] for name in names] for half, names in halves.items()}


@action(2)
def norm(m):
    if idle(m):  # or it would be the norm of what the last step used
        zero_grad(m)
    norm_type, m.finished = m.random.choice([2.0, 2.0, 1.0, torch.inf]), pending(m)
    m.note("of type", norm_type)
    found = grad_norm(m.trainer.model.parameters(), norm_type)
    m.compare_norm("the norm", found, m.oracle.norm(norm_type), m.oracle.scale)


@action(1, finite)
def norms_by_group(m):
    (halves, groups), m.finished = _halves(m), True
    for half, found in grad_norms(groups).items():
        m.compare_norm(f"the {half} norm", found, m.oracle.norm(names=halves[half]), m.oracle.scale)


def _before_clip(m):
    m.clipped = True
    m.allow_bf16_gradients()


@action(2, clippable)
def clip_by_norm(m):
    _before_clip(m)
    limit = m.random.choice([6.0, 12.0, 1000.0])
    m.note("to", limit)
    found = clip_grad_norm_(m.trainer.model.parameters(), limit)
    m.compare_norm("the norm before the clip", found, m.oracle.norm(), m.oracle.scale)
    m.oracle.clip_norm(limit)


@action(2, clippable)
def clip_by_group(m):
    (halves, groups), limit = _halves(m), 6.0
    _before_clip(m)
    for half, found in clip_grad_norms_(groups, limit).items():
        m.compare_norm(f"the {half} norm", found, m.oracle.norm(names=halves[half]), m.oracle.scale)
        m.oracle.clip_norm(limit, names=halves[half])


@action(2, clippable)
def clip_by_value(m):
    _before_clip(m)
    limit = 0.375
    clip_grad_value_(m.trainer.model.parameters(), limit)
    m.oracle.clip_value(limit)


@action(2, clippable)
def clip_by_unit(m):
    _before_clip(m)
    clipping = 0.375
    clip_grad_unitwise_(m.trainer.model.parameters(), clipping, 0.5)
    m.oracle.clip_units(clipping, 0.5)


# Steps


@action(24, pending)
def step(m):
    if m.trainer["clip"].rounds_gradients:
        m.allow_bf16_gradients()
    m.allow_third_rounding()
    m.trainer.optimizer.step()
    report, (norm, skipped) = m.trainer.optimizer.report, m.oracle.step()
    if bool(report["skipped"]) != skipped:
        raise Mismatch(f"skipped is {bool(report['skipped'])}, not {skipped}")
    m.compare_norm("the reported norm", report["grad_norm"], norm)
    m.record_peaks()
    for name in m.oracle.weights if m.master_dtype is None else ():
        m.allow_last_bit(name, 1)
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
    """The step consumes the gradients, so `zero_grad` may follow or not."""
    m.trainer.tripwire.armed = True
    with pytest.raises(Planned):
        m.trainer.optimizer.step()
    if m.random.random() < 0.5:
        m.trainer.optimizer.zero_grad()
    m.oracle.zero_grad()
    m.begin_batch()
