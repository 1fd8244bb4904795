"""What a script runs on: real DDP with torch's optimizers, or the same after `compose`."""

import contextlib

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from gradkit import clip, norms
from gradkit.step import ClipNorm, compose
from testing.buffers import mesh_of
from testing.machine.scripts.set_ups import NAMES, Model
from testing.optimizers import skip_beside_any_clip


class Trainer:
    """A subclass sets `model`, which the script calls, and `optimizers`, one for each part."""

    torchs_clips = torch.nn.utils
    promises_fp32_norms = True

    def __init__(self, set_up, dtypes):
        self.set_up, self.module = set_up, Model(dtypes, dist.get_rank())
        self.parameters = dict(self.module.named_parameters())

    def parameters_of(self, names):
        return [self.parameters[name] for name in names]

    def in_ddp(self, flags):
        return DistributedDataParallel(self.module, **flags, **self.set_up.value("broadcast_buffers"))


class Composed(Trainer):
    gradkits_clips = clip
    grad_norm, total_norm = staticmethod(norms.grad_norm), staticmethod(norms.total_norm)

    def __init__(self, set_up):
        super().__init__(set_up, set_up.dtypes)
        options = set_up.value("path") | set_up.value("bucket_bytes") | set_up.value("overlap")
        options["compact_sums"] = set_up.has_compact_sums
        if "replicate" in options:
            options["mesh"] = mesh_of(outer=2, dp=2)
        if set_up["ddp"] == "dropped":
            self.model = self.module
            options |= set_up.value("broadcast_buffers")
        else:
            self.model = self.in_ddp(set_up.value("ddp"))
        self.optimizers, self.composed, max_norm = [], [], set_up.value("stages")
        for part in set_up.value("optimizers"):
            optimizer = part.make(self.parameters_of(part.names))
            if part.composed:
                stages = [skip_beside_any_clip(), ClipNorm(max_norm)] if max_norm else []
                optimizer = compose(self.model, optimizer, stages=stages, **options)
                self.composed.append(optimizer)
            self.optimizers.append(optimizer)

    @contextlib.contextmanager
    def no_sync(self):
        with contextlib.ExitStack() as stack:
            for owner in self.composed if self.model is self.module else [self.model]:
                stack.enter_context(owner.no_sync())
            yield

    def forget_spent(self, names):
        """A composed optimizer does that by itself."""

    def close(self):
        for optimizer in self.composed:
            optimizer.buffers.close()


class ByHand(torch.optim.Optimizer):
    """The stages as a script would write them, and then torch's optimizer on fp32 copies of the weights."""

    def __init__(self, parameters, make, max_norm):
        super().__init__(parameters, {})
        self.masters = {p: p.detach().float().clone() for p in parameters}
        self.inner, self.max_norm = make(self.masters.values()), max_norm

    @torch.no_grad()
    def step(self):
        if self.max_norm:
            if not all(p.grad.isfinite().all() for p in self.masters if p.grad is not None):
                return
            torch.nn.utils.clip_grad_norm_(list(self.masters), self.max_norm)
        for parameter, master in self.masters.items():
            master.grad = None if parameter.grad is None else parameter.grad.float()
        self.inner.step()
        for parameter, master in self.masters.items():
            parameter.copy_(master)


class Reference(Trainer):
    """Real DDP on fp32 weights, with nothing of gradkit."""

    gradkits_clips = torch.nn.utils
    total_norm = staticmethod(torch.nn.utils.get_total_norm)

    def __init__(self, set_up, dtypes=None, flags=None):
        super().__init__(set_up, dtypes or dict.fromkeys(NAMES, torch.float32))
        self.model = self.in_ddp(flags or set_up.value("ddp"))
        self.optimizers = [
            ByHand(self.parameters_of(part.names), part.make, set_up.value("stages"))
            if part.composed
            else part.make(self.parameters_of(part.names))
            for part in set_up.value("optimizers")
        ]

    def grad_norm(self, parameters, norm_type):
        return self.total_norm([p.grad for p in parameters if p.grad is not None], norm_type)

    @contextlib.contextmanager
    def no_sync(self):
        with contextlib.nullcontext() if self.set_up.zero_stage == 2 else self.model.no_sync():
            yield
        # ZeRO-2 sends the gradients anyway, but module buffers keep the timing that `no_sync` gives them.
        self.model.require_forward_param_sync = False

    def forget_spent(self, names):
        for parameter in self.parameters_of(names):
            parameter.grad = None

    def close(self):
        pass


class OtherDDP(Reference):
    """A candidate that is right. It has other flags than the reference, and rounds to bf16 at every turn."""

    promises_fp32_norms = False

    def __init__(self, set_up):
        super().__init__(set_up, set_up.dtypes, {"find_unused_parameters": True, "bucket_cap_mb": 1e-4})
