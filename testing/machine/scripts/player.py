"""What each line of a script does. Every public method of `Player` is an action."""

import contextlib
import functools
import math
import operator
from typing import NamedTuple

import numpy as np
import torch
import torch.distributed as dist

from testing.machine.scripts.set_ups import NAMES, SHAPES, device_type, whole_numbers


class Reading(NamedTuple):
    line: int
    what: str
    value: object  # None, or numbers in any form


def _row(grad):
    return -1 if grad.dim() else ()


def _to_numpy(grad):
    grad = grad if grad.is_cpu else grad.cpu()
    return (grad if grad.dtype is torch.float32 else grad.float()).numpy().copy()


def _divide(parameter, _):
    parameter.grad /= 2


def _write_row(parameter, term):
    parameter.grad[_row(term)] = term[_row(term)]


def _write_through_numpy(parameter, term):
    memory_of = torch.Tensor.detach if term.is_cuda else operator.methodcaller("numpy")  # NumPy has no GPU
    memory_of(parameter.grad)[...] += memory_of(term)


READS = {
    "is None": lambda grad: True,
    "clone": lambda grad: grad.clone(),
    "norm": lambda grad: grad.norm(),
    "data.norm": lambda grad: grad.data.norm(2),
    "index": lambda grad: grad[_row(grad)],
    "numpy": _to_numpy,
    "tolist": lambda grad: grad.tolist(),
    "item": lambda grad: grad.item() if grad.numel() == 1 else grad.abs().max().item(),
    "isfinite": lambda grad: torch.isfinite(grad).all(),
}
JOINT_READS = {
    "cat": lambda grads: torch.cat([grad.view(-1) for grad in grads]),
    "norm of norms": lambda grads: torch.stack([grad.detach().norm() for grad in grads]).norm(),
}
SCALINGS = {
    "mul_": lambda p, _: p.grad.mul_(1.5),
    "/=": _divide,
    "data.mul_": lambda p, _: p.grad.data.mul_(0.5),
    "nan_to_num_": lambda p, _: p.grad.nan_to_num_(0.0, 2.0, -2.0),
    "zero_": lambda p, _: p.grad.zero_(),
}
WRITES_OF_A_TERM = {
    "add_": lambda p, term: p.grad.add_(term, alpha=0.5),
    "copy_": lambda p, term: p.grad.copy_(term),
    "row": _write_row,
    "view": lambda p, term: p.grad.view(-1)[::2].add_(term.view(-1)[::2]),
    "numpy": _write_through_numpy,
}
WRITES = SCALINGS | WRITES_OF_A_TERM
ASSIGNMENTS = {
    "halved": lambda grad, _: None if grad is None else grad * 0.5,
    "fresh": lambda _, term: term,
    "None": lambda *_: None,
}
ALIASES = {
    "itself": lambda grad: grad,
    "view": lambda grad: grad.view(-1),
    "data": lambda grad: grad.data,
    "detach": lambda grad: grad.detach(),
}


class Player:
    def __init__(self, trainer):
        self._trainer, self._parameters, self._rank = trainer, trainer.parameters, dist.get_rank()
        self._scaler = torch.amp.GradScaler(device_type(), init_scale=8.0, growth_interval=2)
        self._readings, self._line = [], 0
        self._kept, self._stash, self._flat = {}, {}, None

    def __call__(self, script, journal):
        """Returns all that this rank read."""
        for self._line, line in enumerate(script):
            print(self._line, file=journal, flush=True)
            if line.rank in (None, self._rank):
                getattr(self, line.action)(**line.arguments)
        return [reading._replace(value=_as_array(reading.value)) for reading in self._readings]

    def backward(self, *, how, used, data, hooks=False, scaled=False, inf=None):
        """`used` has the names that each rank reaches, and `inf` is a rank and a name."""
        gradients = {name: self._term(name, data, by_rank=True) for name in used[self._rank]}
        if inf and inf[0] == self._rank:
            gradients[inf[1]].view(-1)[-1] = math.inf
        seen = dict.fromkeys(NAMES if hooks else "")
        with contextlib.ExitStack() as stack:
            for name in seen:
                hook = functools.partial(_look, seen, name)
                stack.enter_context(self._parameters[name].register_post_accumulate_grad_hook(hook))
            if how == "no_sync":
                stack.enter_context(self._trainer.no_sync())
            loss = self._trainer.model(gradients, whole_numbers("b", data, self._rank)[:2])
            (self._scaler.scale(loss) if scaled else loss).backward()
        for name, value in seen.items():
            self._note(f"{name}.grad in its hook", value)
        self._note("the module buffer", self._trainer.module.running)

    def step(self, *, how, optimizer):
        if how == "scaler":
            self._scaler.step(self._trainer.optimizers[optimizer])
        else:
            self._trainer.optimizers[optimizer].step()
        for name, parameter in self._parameters.items():
            self._note(f"weight {name}", parameter)
        self._note("the module buffer", self._trainer.module.running)

    def forget_spent(self, *, names):
        self._trainer.forget_spent(names)

    def unscale(self, *, optimizer):
        self._scaler.unscale_(self._trainer.optimizers[optimizer])

    def update_scale(self):
        self._scaler.update()
        self._note("the scale", self._scaler.get_scale())

    def zero_grad(self, *, how, optimizer=None):
        owner = self._trainer.model if optimizer is None else self._trainer.optimizers[optimizer]
        owner.zero_grad(set_to_none=how == "to None")

    def read(self, *, how, names, fp32=False):
        for name, grad in self._grads(names).items():
            self._note(f"{name}.grad", None if grad is None else READS[how](grad), fp32)

    def read_jointly(self, *, how, names):
        grads = [grad for grad in self._grads(names).values() if grad is not None]
        self._note(how, JOINT_READS[how](grads) if grads else None)

    def write(self, *, how, names, data=0, by_rank=False):
        for name in names:
            if self._parameters[name].grad is not None:
                WRITES[how](self._parameters[name], self._term(name, data, by_rank))

    def assign(self, *, how, names, data=0, by_rank=False):
        for name, grad in self._grads(names).items():
            self._parameters[name].grad = ASSIGNMENTS[how](grad, self._term(name, data, by_rank))

    def clip_norm(self, *, how, names, max_norm, norm_type, foreach=None, fp32=False):
        parameters = self._trainer.parameters_of(names)
        norm = self._clips(how).clip_grad_norm_(parameters, max_norm, norm_type, foreach=foreach)
        self._note("the norm", norm, fp32)

    def clip_value(self, *, how, names, foreach=None):
        if any(grad is not None for grad in self._grads(names).values()):  # torch's raises otherwise
            self._clips(how).clip_grad_value_(self._trainer.parameters_of(names), 1.5, foreach=foreach)

    def gradkits_norm(self, *, how, names, norm_type):
        if how == "grad_norm":
            self._note(how, self._trainer.grad_norm(self._trainer.parameters_of(names), norm_type))
        else:
            self._note(how, self._trainer.total_norm(list(self._grads(names).values()), norm_type))

    def keep(self, *, how, names):
        grads = self._grads(names).items()
        self._kept = {name: ALIASES[how](grad) for name, grad in grads if grad is not None}

    def read_kept(self):
        for name, alias in self._kept.items():
            self._note(f"what was kept of {name}.grad", alias)

    def stash(self, *, how):
        self._stash = {
            name: grad.clone() if how == "clone" and grad is not None else grad
            for name, grad in self._grads(NAMES).items()
        }

    def restore(self):
        for name in NAMES:
            self._parameters[name].grad = self._stash.pop(name)

    def flatten(self, *, names):
        sizes = [math.prod(SHAPES[name]) for name in names]
        self._flat = self._parameters[names[0]].new_zeros(sum(sizes))
        for name, piece in zip(names, self._flat.split(sizes), strict=True):
            self._parameters[name].grad = piece.view(SHAPES[name])

    def read_flat(self):
        self._note("the flat tensor", self._flat)

    def _grads(self, names):
        return {name: self._parameters[name].grad for name in names}

    def _clips(self, whose):
        return self._trainer.torchs_clips if whose == "torch" else self._trainer.gradkits_clips

    def _term(self, name, data, by_rank):
        return whole_numbers(name, data, self._rank if by_rank else 0).to(self._parameters[name].dtype)

    def _note(self, what, value, fp32=False):
        if fp32 and self._trainer.promises_fp32_norms:
            assert value.dtype is torch.float32, f"{what} is {value.dtype}"
        # A copy stays on the device until the end, since a wait of the host would hide races.
        value = value.detach().clone() if isinstance(value, torch.Tensor) else value
        self._readings.append(Reading(self._line, what, value))


def _look(seen, name, parameter):
    seen[name] = None if parameter.grad is None else parameter.grad.clone()


def _as_array(value):
    if value is None:
        return None
    return np.array(value.tolist() if isinstance(value, torch.Tensor) else value, dtype=np.float64)
