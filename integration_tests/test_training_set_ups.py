"""Each parallel set-up follows plain torch in one process for 20 steps, with clipping."""

import contextlib

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

from gradkit.comm_hooks import Fp32AccumState, fp32_accum_hook
from gradkit.core import Mesh, set_layout
from gradkit.grad_buffers import GradBuffers
from gradkit.step import ClipNorm, ComposedOptimizer, LossScale, SkipNonFinite, TokenMean
from testing.layouts import device_mesh
from testing.small_lm import (
    ADAMW,
    IGNORED,
    LENGTH,
    MAX_NORM,
    WIDTH,
    Run,
    SmallLM,
    assert_follows,
    loss_of,
    microbatches,
    one_process,
    train,
    weights_of,
)

STEPS, FP32 = range(20), 1e-4


def composed(params, *first, **options):
    return ComposedOptimizer(params, stages=[*first, SkipNonFinite(), ClipNorm(MAX_NORM)], **ADAMW, **options)


def check(runs, start=None, tolerance=FP32, steps=STEPS, **reference):
    start = start or SmallLM()
    assert_follows(runs, one_process(start, steps, **reference), start, tolerance)


def hsdp_with_zero2(overlap_gather):
    model, mesh = SmallLM(), Mesh.create({"hosts": 2, "dp": 2})
    buffers = GradBuffers(
        model,
        mesh,
        replicate="hosts",
        shard="dp",
        zero_stage=2,
        bucket_bytes=1500,
        overlap_gather=overlap_gather,
    )
    norms = train(model, composed(model), STEPS, no_sync=buffers.no_sync, pieces=3)
    buffers.close()
    return Run(weights_of(model), norms)


def test_hsdp_with_zero2_with_and_without_an_overlapped_gather(ranks):
    check(ranks(4, hsdp_with_zero2, False) + ranks(4, hsdp_with_zero2, True))


def ddp_with_the_hook():
    model = SmallLM()
    ddp, buffers = DistributedDataParallel(model), GradBuffers(model, shard="dp", bucket_bytes=1500)
    ddp.register_comm_hook(Fp32AccumState(buffers), fp32_accum_hook)
    norms = train(ddp, composed(ddp), STEPS, no_sync=ddp.no_sync)
    buffers.close()
    return Run(weights_of(model), norms)


def plain_ddp():
    model = SmallLM()
    ddp = DistributedDataParallel(model)
    norms = train(ddp, composed(ddp), STEPS, no_sync=ddp.no_sync)
    return Run(weights_of(model), norms)


def test_ddp_with_the_hook_and_zero1(ranks):
    check(ranks(2, ddp_with_the_hook))


def test_ddp_without_buffers(ranks):
    check(ranks(2, plain_ddp))


def fsdp2_with_tensor_parallelism():
    model, mesh = SmallLM(), device_mesh(dp=2, tp=2)
    for block in model.blocks:
        parallelize_module(block, mesh["tp"], {"up": ColwiseParallel(), "down": RowwiseParallel()})
    fully_shard(model, mesh=mesh["dp"])
    optimizer, rank = composed(model, mesh=mesh), mesh.get_local_rank("dp")
    norms = train(model, optimizer, STEPS, no_sync=contextlib.nullcontext, rank=rank, ranks=2, pieces=1)
    return Run(weights_of(model), norms)


def test_fsdp2_with_tensor_parallelism(ranks):
    check(ranks(4, fsdp2_with_tensor_parallelism))


def pipeline_with_a_tied_embedding(with_buffers):
    model, mesh = SmallLM(tied=True), Mesh.create({"pp": 2, "dp": dist.get_world_size() // 2})
    is_first, peer = mesh.rank("pp") == 0, (dist.get_rank() + mesh.size("dp")) % mesh.size()
    stage = nn.Sequential(*([model.embed, model.blocks[0]] if is_first else [model.blocks[1], model.head]))
    set_layout(model.head.weight, mesh, tied="pp")
    buffers = GradBuffers(stage, mesh, shard="dp") if with_buffers else None
    optimizer, norms = composed(stage, mesh=mesh), []
    for step in STEPS:
        for tokens, targets in microbatches(step, 2, mesh.rank("dp"), mesh.size("dp")):
            received = torch.empty(len(tokens), LENGTH, WIDTH)
            if is_first:
                hidden = stage(tokens)
                dist.send(hidden.detach(), peer)
                dist.recv(received, peer)
                hidden.backward(received)
            else:
                dist.recv(received, peer)
                (loss_of(stage(received.requires_grad_()), targets) / 2).backward()
                dist.send(received.grad, peer)
        optimizer.step()
        norms.append(optimizer.report["grad_norm"].item())
    if buffers:
        buffers.close()
    own = ("embed", "blocks.0" if is_first else "blocks.1")
    return Run({name: weight for name, weight in weights_of(model).items() if name.startswith(own)}, norms)


def test_two_pipeline_stages_with_a_tied_embedding(ranks):
    check(ranks(4, pipeline_with_a_tied_embedding, True), SmallLM(tied=True))
    check(ranks(2, pipeline_with_a_tied_embedding, False), SmallLM(tied=True))


class Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, group):
        ctx.group, rows = group, [torch.empty_like(x) for _ in range(group.size())]
        dist.all_gather(rows, x.contiguous(), group)
        return torch.stack(rows)

    @staticmethod
    def backward(ctx, grad):
        grad = grad.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(grad, group=ctx.group)
        return grad[ctx.group.rank()], None


class Experts(nn.Module):
    """Routes by sign. With a `group`, each of its ranks keeps one expert and serves all their tokens."""

    def __init__(self):
        super().__init__()
        self.experts, self.group = nn.ModuleDict({str(i): nn.Linear(WIDTH, WIDTH) for i in range(2)}), None

    def forward(self, x):
        if self.group is None:
            return x + self.routed(x)
        served = self.routed(Gather.apply(x, self.group))
        return x + Gather.apply(served, self.group).sum(0)[self.group.rank()]

    def routed(self, x):
        return sum(expert(x) * ((x[..., :1] > 0) == int(name)) for name, expert in self.experts.items())


def experts_with_their_own_buffers():
    model, mesh = SmallLM(block=Experts), Mesh.create({"edp": 2, "ep": 2})
    layer = model.blocks[1]
    layer.group = mesh.group("ep")
    del layer.experts[str(1 - mesh.rank("ep"))]
    for parameter in layer.parameters():
        set_layout(parameter, mesh, sharded="ep")
    dense = [parameter for name, parameter in model.named_parameters() if "experts" not in name]
    buffers = (
        GradBuffers(dense, mesh, shard=("edp", "ep")),
        GradBuffers(layer, mesh, shard="edp", scale=2 / 4),
    )
    norms = train(model, composed(model, mesh=mesh), STEPS, no_sync=buffers[0].no_sync, pieces=1)
    for each in buffers:
        each.close()
    return Run(weights_of(model), norms)


def test_experts_with_their_own_buffers(ranks):
    check(ranks(4, experts_with_their_own_buffers), SmallLM(block=Experts))


MUON = {"lr": 0.02, "eps": 1e-7, "weight_decay": 0.1}


def matrices_and_the_rest(named):
    is_matrix = {name: p.dim() == 2 and name.startswith("blocks") for name, p in named.items()}
    return ([p for name, p in named.items() if is_matrix[name] == wanted] for wanted in (True, False))


def muon_with_adamw():
    model = SmallLM()
    buffers = GradBuffers(model, shard="dp", split=lambda p: "tensors" if p.dim() == 2 else "elements")
    matrices, rest = matrices_and_the_rest(dict(model.named_parameters()))
    optimizer = composed(
        [{"params": matrices, "optimizer_class": torch.optim.Muon, **MUON}, {"params": rest}]
    )
    norms = train(model, optimizer, STEPS, no_sync=buffers.no_sync)
    buffers.close()
    return Run(weights_of(model), norms)


def test_muon_with_adamw(ranks):
    def optimizers(named):
        matrices, rest = matrices_and_the_rest(named)
        return [torch.optim.Muon(matrices, **MUON), torch.optim.AdamW(rest, **ADAMW)]

    check(ranks(3, muon_with_adamw), tolerance=0.02, optimizers=optimizers)  # Muon iterates in bf16


OVERFLOW_AT = 7


def fp16_with_an_overflow():
    model, loss_scale = SmallLM().half(), LossScale(1024.0, growth_interval=10)
    buffers = GradBuffers(model, shard="dp", wire=torch.float16)
    optimizer, reports = composed(model, loss_scale), []
    for step in range(21):
        ((tokens, targets),) = microbatches(step, 1, dist.get_rank(), 2)
        spike = 1e4 if (step, dist.get_rank()) == (OVERFLOW_AT, 1) else 1
        loss_scale.scale(loss_of(model(tokens), targets) * spike).backward()
        optimizer.step()
        reports.append({name: value.item() for name, value in optimizer.report.items()})
    buffers.close()
    assert [report["skipped"] for report in reports] == [step == OVERFLOW_AT for step in range(21)]
    assert [report["loss_scale"] for report in reports] == [1024] * 8 + [512] * 10 + [1024] * 3
    return Run(weights_of(model), [report["grad_norm"] for report in reports if not report["skipped"]])


def test_fp16_with_loss_scaling_and_a_forced_overflow(ranks):
    steps = [step for step in range(21) if step != OVERFLOW_AT]
    check(ranks(2, fp16_with_an_overflow), SmallLM().half(), 0.005, steps, pieces=2, loss_scale=1024)


def variable_length_batches():
    model, token_mean = SmallLM(), TokenMean()
    buffers = GradBuffers(model, shard="dp")
    optimizer, norms = composed(model, token_mean), []
    for step in STEPS:
        with buffers.no_sync():  # so ranks may run different numbers of microbatches
            for tokens, targets in microbatches(step, 1 + dist.get_rank(), dist.get_rank(), 3, ragged=True):
                token_mean.add((targets != IGNORED).sum())
                loss_of(model(tokens), targets, "sum").backward()
        optimizer.step()
        norms.append(optimizer.report["grad_norm"].item())
    buffers.close()
    return Run(weights_of(model), norms)


def test_variable_length_batches(ranks):
    check(ranks(3, variable_length_batches), ragged=True)
