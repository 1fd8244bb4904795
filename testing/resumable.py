"""The one training run that tests save and resume, on each path that gradkit has.

`Run` lays a model out, trains it, and shows its state. By default it has every kind of state that a rule or
a stage keeps. `narrow_run` gives it narrow formats, and `net_run` a model that is awkward to save.
"""

import functools

import torch
import torch.distributed.checkpoint as dcp
from torch import nn, optim
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_state_dict,
    set_model_state_dict,
    set_optimizer_state_dict,
    set_state_dict,
)
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Shard, distribute_tensor

from gradkit.clip import AutoClip, ZClip
from gradkit.grad_buffers import GradBuffers
from gradkit.step import ClipAdaptive, ClipNorm, ComposedOptimizer, FusedAdamW, LossScale, SkipNonFinite
from testing.buffers import mesh_of, world_size
from testing.checkpoints import whole, without_text
from testing.layouts import device_mesh
from testing.narrow import BF16, FP32, INT8, precise

# The arguments of each path's buffers, apart from the mesh. None: it has no buffers.
PATHS = {
    "no buffers": None,
    "ddp": None,
    "fsdp": None,
    "all-reduce": {},
    "zero-1": {"shard": "dp"},
    "zero-1, small buckets": {"shard": "dp", "bucket_bytes": 256},
    "zero-2": {"shard": "dp", "zero_stage": 2, "bucket_bytes": 512},
    "tensors": {"shard": "dp", "split": "tensors"},
    "overlap": {"shard": "dp", "overlap_gather": True, "bucket_bytes": 512},
    "int8": {"shard": "dp", "wire": torch.int8},
    "hsdp": {"shard": "dp", "replicate": "outer"},
    "hsdp, zero-2": {"shard": "dp", "replicate": "outer", "zero_stage": 2},
    "tp rows": {"shard": "dp", "bucket_bytes": 512},
    "tp columns": {"shard": "dp", "bucket_bytes": 512},
}
SHAPES = [(7, 5, 3, 3), (130,), (), (9, 40), (3, 2)]
NARROW_SHAPES = [(7, 5, 3, 3), (130,), (1,), (9, 40), (5, 256), (5, 256)]
FLAT = StateDictOptions(flatten_optimizer_state_dict=True)


def gradient(step, index, shape):
    """Its mean over any number of ranks is exact."""
    generator = torch.Generator().manual_seed(1000 * step + index)
    return (
        torch.randint(-8, 9, shape, generator=generator)
        * 0.75
        * 2.0 ** -torch.randint(4, shape, generator=generator)
    )


class Weights(nn.ParameterList):
    """Bare weights, which are given their gradients."""

    __call__ = nn.Module.__call__

    def forward(self):
        return [weight.clone() for weight in self]

    def backward(self, run, step, poisoned=(), unused=(), poison=torch.nan):
        """`poisoned` are numbers of steps, and `unused` of weights."""
        for index, weight in enumerate(self):
            grad = run.scaled(gradient(step, index, weight.shape)).to(weight.dtype)
            if step in poisoned:
                grad.fill_(poison)
            if isinstance(weight, DTensor):
                grad = distribute_tensor(grad, weight.device_mesh, weight.placements, src_data_rank=None)
            weight.grad = None if index in unused else grad


class UnsteadyWeights(Weights):
    """The second step overflows, and the last weight is unused until the fourth."""

    def backward(self, run, step):
        unused = [len(self) - 1] if step < 3 else []
        super().backward(run, step, poisoned=[1], unused=unused, poison=torch.inf)


class Counter(nn.Module):
    def __init__(self):
        super().__init__()
        self.calls = 0
        self.register_buffer("total", torch.zeros((), dtype=torch.int64))

    def forward(self, x):
        self.calls += 1
        self.total += 2
        return x

    def get_extra_state(self):
        return {"calls": self.calls}

    def set_extra_state(self, state):
        self.calls = state["calls"]


class Net(nn.Module):
    """Has a tied weight, a frozen one, an unused one, a buffer and extra state."""

    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(3, 5, 3)
        self.embed = nn.Embedding(37, 5)
        self.module = nn.Linear(5, 5)  # the name that DDP gives to what it wraps
        self.head = nn.Linear(5, 37)
        self.unused = nn.Parameter(torch.randn(3, 2))
        self.counter = Counter()
        self.head.weight = self.embed.weight
        self.module.bias.requires_grad_(False)

    def forward(self, images, tokens):
        hidden = self.conv(images).mean((2, 3)) + self.embed(tokens)
        return self.head(self.counter(self.module(hidden).tanh()))

    def backward(self, run, step):
        generator = torch.Generator().manual_seed(step)
        images = torch.randn(4, 3, 4, 4, generator=generator).to(self.unused.dtype)
        tokens = torch.randint(37, (4,), generator=generator)
        run.scaled(nn.functional.cross_entropy(run.model(images, tokens).float(), tokens.flip(0))).backward()


class Smooth:
    element_state = {"average": torch.float32}  # noqa: RUF012

    def __call__(self, grads):
        for shard in grads.shards():
            if shard.parameter.dim() > 1:
                shard.grad.add_(shard.state["average"].lerp_(shard.grad, 0.25))


def with_every_kind_of_state(net, rules=(FusedAdamW, optim.SGD)):
    named = list(net.named_parameters())
    momentum = {"momentum": 0.5} if rules[1] is optim.SGD else {}
    groups = [{"params": named[:2]}, {"params": named[2:], "optimizer_class": rules[1], **momentum}]
    clips = [ClipAdaptive(AutoClip(50)), ClipAdaptive(ZClip())]
    stages = [LossScale(4.0, growth_interval=3), SkipNonFinite(), Smooth(), *clips]
    return ComposedOptimizer(groups, rules[0], stages=stages, lr=0.125)


def lay_out(net, path):
    """What a forward calls, and the buffers."""
    model, mesh = net, None
    if path == "fsdp":
        fully_shard(net, mesh=device_mesh(dp=world_size()))
    elif path == "ddp":
        net.conv = checkpoint_wrapper(net.conv)
        model = nn.parallel.DistributedDataParallel(net, find_unused_parameters=True)
    elif path.startswith("tp"):
        mesh = device_mesh(dp=world_size() // 2, tp=2)
        for index, weight in enumerate(net):
            dim = 0 if path == "tp rows" else weight.dim() - 1
            net[index] = distribute_tensor(weight.data, mesh["tp"], [Shard(dim)])
    else:
        net.to(memory_format=torch.channels_last)
    if path.startswith("hsdp"):
        mesh = mesh_of(outer=2, dp=world_size() // 2)
    return model, None if PATHS[path] is None else GradBuffers(net, mesh, **PATHS[path])


class Run:
    """Every rank has the same gradients, so that any layout gives one answer.

    `net()` builds a model that has `backward(run, step)`, and `optimizer(net)` its optimizer.
    """

    def __init__(self, path, seed=0, dtype=BF16, net=None, optimizer=with_every_kind_of_state, zeroes=False):
        torch.manual_seed(seed)
        if net is None:
            takes_scalars = not path.startswith(("fsdp", "tp"))
            shapes = SHAPES if takes_scalars else [shape or (1,) for shape in SHAPES]
            net = functools.partial(UnsteadyWeights, map(torch.randn, shapes))
        self.net = net().to(dtype)
        self.model, self.buffers = lay_out(self.net, path)
        self.optimizer = optimizer(self.net)
        self.zeroes = zeroes  # whether it calls zero_grad(), which gradkit's optimizers can do without
        self.scheduler = None

    def scaled(self, value):
        for stage in getattr(self.optimizer, "stages", ()):
            if isinstance(stage, LossScale):
                return stage.scale(value)
        return value

    def backward(self, step, **faults):
        self.net.backward(self, step, **faults)

    def train(self, steps, **faults):
        for step in steps:
            self.backward(step, **faults)
            self.optimizer.step()
            if self.zeroes:
                self.optimizer.zero_grad()
            if self.scheduler:
                self.scheduler.step()
        return self

    def weights(self):
        return [whole(weight) for weight in self.net.parameters()]

    def saved(self):
        """The optimizer's whole state dict."""
        return getattr(self.optimizer, "consolidate_state_dict", self.optimizer.state_dict)()

    def outcome(self):
        """Model and optimizer, whole, found without the code of any checkpoint."""
        saved, state = self.saved(), {}
        for number, own in saved["state"].items():
            # torch's route allocates a stage's state even for the parameters that the stage never looks at.
            kept = {
                name: value for name, value in own.items() if not name.startswith("stage.") or value.any()
            }
            if kept:
                state[number] = kept
        stages = saved.get("gradkit", {}).get("stages", {})
        parts = {"model": self.net.state_dict(), "state": state, "stages": stages}
        return without_text({**whole(parts), "groups": saved["param_groups"]})

    def numbers(self):
        """By parameter, the precise weight and each of AdamW's moments in fp64."""
        state = self.saved()["state"]
        return [
            {"weight": precise(weight, state[index])}
            | {name: state[index][name].double() for name in ("exp_avg", "exp_avg_sq", "step")}
            for index, weight in enumerate(self.weights())
        ]

    def formats(self):
        states = self.optimizer.state.values()
        return {(name, value.dtype) for state in states for name, value in state.items()}

    def torchs_dicts(self, options=None):
        model, optimizer = get_state_dict(self.model, self.optimizer, options=options)
        return {"model": model, "optim": optimizer}

    def set_torchs_dicts(self, dicts, options=None):
        if options and options.broadcast_from_rank0:  # set_state_dict hangs where the dicts are empty
            weights = {name: weight.contiguous() for name, weight in dicts["model"].items()}
            set_model_state_dict(self.model, weights, options=options)
            set_optimizer_state_dict(self.model, self.optimizer, dicts["optim"], options=options)
        else:
            given = {"model_state_dict": dicts["model"], "optim_state_dict": dicts["optim"]}
            set_state_dict(self.model, self.optimizer, **given, options=options)
        return self

    def load_torchs_checkpoint(self, folder, options=None):
        dicts = self.torchs_dicts(options)
        dcp.load(dicts, checkpoint_id=folder)
        return self.set_torchs_dicts(dicts, options)


def narrow_run(
    path, master=INT8, moment=INT8, *, seed=0, dtype=BF16, stages=(), shapes=NARROW_SHAPES, **options
):
    """AdamW in these formats. The path "alone" gives a bare `FusedAdamW`, and "torch" torch's own."""
    options = {"lr": 2**-10, "betas": (0.8, 0.9), "eps": 0.3, **options}
    formats = {"master_dtype": master, "moment_dtype": moment}

    def optimizer(net):
        if path == "torch":
            return optim.AdamW(net.parameters(), **options)
        if path == "alone":
            return FusedAdamW(net.parameters(), **formats, **options)
        return ComposedOptimizer(net, stages=[SkipNonFinite(), *stages], **formats, **options)

    layout = "no buffers" if path in ("alone", "torch") else path
    return Run(layout, seed, dtype, lambda: Weights(map(torch.randn, shapes)), optimizer, zeroes=True)


def net_run(path="no buffers", seed=0, dtype=FP32, optimizer=None):
    """A `Net`, with real backward passes and a schedule. `optimizer` is called with two groups."""

    def on_groups(net):
        trained = [p for p in net.parameters() if p.requires_grad]
        groups = [
            {"params": [p for p in trained if p.dim() == 2]},
            {"params": [p for p in trained if p.dim() != 2], "lr": 0.02},
        ]
        if optimizer:
            return optimizer(groups)
        stages = [LossScale(initial=4.0, growth_interval=2), SkipNonFinite(), ClipNorm(1.0)]
        return ComposedOptimizer(groups, stages=stages, lr=0.01)

    run = Run(path, seed, dtype, Net, on_groups, zeroes=True)
    run.scheduler = optim.lr_scheduler.ExponentialLR(run.optimizer, 0.9)
    return run
