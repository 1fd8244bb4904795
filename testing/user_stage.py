"""Stages as a user would write them, from the released protocol and plain torch alone.

Between them they have every optional member, and call every method of `grads`. Never adapt them to a later
protocol. Stored fixtures hold their state under their class names.
"""

import torch


class PerExample:
    """Divides the sum of all ranks' gradients by all ranks' examples. Skips a step that has none."""

    unscales = True

    def __init__(self):
        self.examples = torch.zeros(())

    def add(self, count):
        self.examples = self.examples + count

    def prepare(self, grads):
        grads.expect_sum(self.examples)

    def __call__(self, grads):
        assert grads.pipeline_stages == 1
        total = grads.sum(self.examples)
        grads.skip_if(total == 0)
        grads.clear_residuals_if(total == 0)
        grads.scale((grads.ranks() if grads.averaged else 1) / total.clamp(min=1))
        grads.report("examples", total)

    def after_step(self, skipped):
        self.discard()

    def discard(self):
        self.examples = torch.zeros(())


class DecayAndClip:
    """Adds `decay * weight` to each gradient, and clips to `limit / (1 + steps taken)`."""

    clips = True

    def __init__(self, groups, decay, limit):
        self.groups, self.decay, self.limit = groups, decay, limit
        self.taken = torch.zeros((), dtype=torch.int64)

    def prepare(self, grads):
        self.names = grads.all_names(self.groups)
        grads.expect_norm(torch.inf)
        grads.expect_norms(self.groups, names=self.names)

    def __call__(self, grads):
        grads.skip_if(~grads.norm(torch.inf).isfinite())
        grads.report("largest", grads.norm(torch.inf))
        weights = dict(grads.weights())
        for kind, of in (("gradient", None), ("weight", weights)):
            for name, norm in grads.norms(self.groups, names=self.names, of=of).items():
                grads.report(f"{kind}/{name}", norm)
        for parameter, gradient in grads.tensors():
            gradient.add_(weights[parameter], alpha=self.decay)
        limit = self.limit / (1 + self.taken.to(grads.device))
        grads.scale(torch.where(grads.skipping, 1.0, (limit / grads.norm()).clamp(max=1)))

    def after_step(self, skipped):
        self.taken = self.taken + ~skipped

    def state_dict(self):
        return {"taken": self.taken}

    def load_state_dict(self, state):
        self.taken = state["taken"]
