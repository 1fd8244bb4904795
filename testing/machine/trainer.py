"""One rank's model, buffers and optimizer, built and used through the public interface alone."""

import contextlib

import torch
from torch import nn

from gradkit.grad_buffers import GradBuffers
from gradkit.step import ComposedOptimizer, LossScale, Muon
from testing.buffers import every_path
from testing.machine.set_ups import AXES, BLOCKS, LOSS_SCALE, ON_REQUEST
from testing.optimizers import skip_beside_any_clip


class Planned(Exception):
    """A failure that an action asked for."""


class Tripwire:
    """A stage that, when armed, spoils the gradients and raises. It can also skip a step."""

    armed = skips = False

    def __call__(self, grads):
        grads.skip_if(self.skips)
        self.skips = False
        if self.armed:
            self.armed = False
            for _, gradient in grads.tensors():
                gradient.add_(1000)
            grads.scale(3.0)
            raise Planned


class Leaf(nn.Module):
    def __init__(self, shape, dtype):
        super().__init__()
        weight = torch.zeros(shape, dtype=dtype)
        self.weight = nn.Parameter(
            weight.to(memory_format=torch.channels_last) if len(shape) == 4 else weight
        )

    def forward(self):
        return self.weight.clone()


class Block(nn.ModuleList):
    def forward(self):
        return [leaf() for leaf in self]


def names_in(block):
    return [f"{block}.{index}.weight" for index in range(len(BLOCKS[block]))]


class Trainer:
    def __init__(self, set_up):
        self.set_up, self.model, self.buffers, self.optimizer = dict(set_up), nn.ModuleList(), [], None
        self.groups = []  # the names in each, and its rule
        self.left_out = set()  # those that were frozen when their buffers were built

    def __getitem__(self, axis):
        return (AXES[axis] | ON_REQUEST.get(axis, {}))[self.set_up[axis]]

    @property
    def parameters(self):
        return dict(self.model.named_parameters())

    @property
    def frozen(self):
        return {name for name, parameter in self.parameters.items() if not parameter.requires_grad}

    @property
    def sharded(self):
        return "shard" in (self["path"] or {})

    def weights(self):
        """Copies, read as a forward reads them, so that nothing else waits for an overlapped gather."""
        return dict(zip(self.parameters, (weight for block in self.model for weight in block()), strict=True))

    def wait_for_weights(self):
        for buffers in self.buffers:
            buffers.wait_for_weights()

    def add_block(self):
        dtypes, shapes = self["dtype"], BLOCKS[len(self.model)]
        self.model.append(Block(Leaf(shape, dtypes[at % len(dtypes)]) for at, shape in enumerate(shapes)))

    def add_buffers(self, block):
        if self["path"] is None:
            return
        parameters = self.parameters
        whole = {parameters[name] for names, rule in self.groups if rule.needs_matrices for name in names}
        split = self["split"]
        options = {axis: self[axis] for axis in ("overlap", "overlap_gather", "bucket_bytes")}
        options |= every_path()[self.set_up["path"]] | self["sums"].options
        options["split"] = lambda parameter: "tensors" if parameter in whole else split(parameter)
        self.buffers.append(GradBuffers(block, wire=self["wire"].wire, **options))

    def build_buffers(self, left_out):
        """Those of `left_out` are frozen meanwhile, and stay so. The rest stay as they are."""
        frozen, self.left_out = self.frozen | left_out, set(left_out)
        self.freeze(left_out)
        for block in self.model:
            self.add_buffers(block)
        self.freeze(frozen)

    def freeze(self, names):
        for name, parameter in self.parameters.items():
            parameter.requires_grad_(name not in names)

    def group(self, names, rule):
        return {
            "params": [self.parameters[name] for name in names],
            "optimizer_class": rule.ours,
            **rule.options,
            **(self["formats"].options if rule.has_formats else {}),
            **(
                {"offload_state": True}
                if self["offload_state"] and (rule.has_formats or rule.ours is Muon)
                else {}
            ),
        }

    def build_optimizer(self):
        self.tripwire = Tripwire()
        self.loss_scale = LossScale(**LOSS_SCALE) if self["loss_scale"] else None
        stages = [self.loss_scale or skip_beside_any_clip(), self.tripwire, *self["clip"].stages()]
        self.optimizer = ComposedOptimizer([self.group(*group) for group in self.groups], stages=stages)

    def close(self):
        while self.buffers:
            self.buffers.pop(0).close()

    def backward(self, gradients, *, sync=True, fails_at=None):
        with contextlib.ExitStack() as contexts:
            for buffers in [] if sync else self.buffers:
                contexts.enter_context(buffers.no_sync())
            weights = self.weights()
            if fails_at is not None:
                weights[fails_at].register_hook(_fail)
            terms = [(weights[name] * gradient).sum() for name, gradient in gradients.items()]
            loss = sum(terms, torch.zeros((), requires_grad=True))
            (self.loss_scale.scale(loss) if self.loss_scale else loss).backward()


def _fail(_):
    raise Planned
