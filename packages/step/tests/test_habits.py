"""The loops of public training scripts, under DDP and again with only `compose` added."""

import copy
import functools

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.nn.utils import clip_grad_norm_

from gradkit.step import compose
from testing.buffers import batch, mlp

STEPS = 4
# With a usual eps, Adam hardly notices a gradient of the wrong scale.
adamw = functools.partial(torch.optim.AdamW, lr=0.05, eps=0.3)


def data(*key):
    return batch(*key, dist.get_rank())


def language_model(switch, is_scaled=False, switches_first=False):
    """It turns DDP's sync on and off by an attribute, and sets the rate by hand."""
    torch.manual_seed(0)
    module = nn.Sequential(nn.Embedding(9, 6), nn.Linear(6, 6), nn.GELU(), nn.Linear(6, 9, bias=False))
    module[3].weight = module[0].weight
    optimizer = adamw(module.parameters())
    optimizer = switch(module, optimizer) if switches_first else optimizer
    model = DistributedDataParallel(module)
    optimizer = optimizer if switches_first else switch(model, optimizer)
    scaler, norms = torch.amp.GradScaler("cpu", init_scale=2.0**20, enabled=is_scaled), []
    for step in range(STEPS):
        for group in optimizer.param_groups:
            group["lr"] = 0.05 * (step + 1)
        for microbatch in range(3):
            model.require_backward_grad_sync = microbatch == 2
            tokens = data(step, microbatch).flatten().mul(100).long() % 9
            loss = nn.functional.cross_entropy(model(tokens[:-1]), tokens[1:]) / 3
            overflows = is_scaled and (step, microbatch, dist.get_rank()) == (1, 0, 1)
            scaler.scale(loss * (1e38 if overflows else 1)).backward()
        scaler.unscale_(optimizer)
        norms.append(clip_grad_norm_(model.parameters(), 0.1))
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad(set_to_none=True)
    assert not any(norm < 0.1 for norm in norms)
    return module.state_dict(), [norm for norm in norms if norm.isfinite()], scaler.get_scale()


def classifier(switch):
    """Batch norm, and an evaluation after each step."""
    torch.manual_seed(dist.get_rank())
    model = DistributedDataParallel(nn.Sequential(nn.Linear(5, 7), nn.BatchNorm1d(7), nn.Linear(7, 3)))
    optimizer = switch(model, torch.optim.SGD(model.parameters(), 0.1, momentum=0.9, weight_decay=0.1))
    scheduler, evaluations = torch.optim.lr_scheduler.StepLR(optimizer, 2), []
    for step in range(STEPS):
        loss = model.train()(data(step)).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        scheduler.step()
        with torch.no_grad():
            evaluations.append(model.eval()(data(9)))
    return model.state_dict(), evaluations


def calls_the_models_parts(switch):
    """The model's own forward never runs, and the clip makes the ranks meet before the step does."""
    torch.manual_seed(0)
    module = nn.Sequential(nn.Linear(5, 7), nn.BatchNorm1d(7))
    optimizer = switch(module, sgd := torch.optim.SGD(module.parameters(), 0.1))
    model = DistributedDataParallel(module) if optimizer is sgd else nn.Sequential(*module)
    for step in range(STEPS):
        model(data(step)).square().mean().backward()
        clip_grad_norm_(model.parameters(), 0.1)
        optimizer.step()
        optimizer.zero_grad()
    return model.eval()(data(9)).detach()


def gan(switch):
    """The generator's backward leaves gradients in the critic, which `critic.zero_grad()` must drop."""
    maker = DistributedDataParallel(nn.Sequential(mlp(seed=1), nn.Linear(3, 5)))
    critic = DistributedDataParallel(mlp(seed=2))
    of_maker, of_critic = (
        switch(model, torch.optim.Adam(model.parameters(), 0.05, eps=0.3)) for model in (maker, critic)
    )
    for step in range(STEPS):
        critic.zero_grad()
        critic(data(step)).sigmoid().mean().neg().backward()
        fake = maker(data(step, 1))
        critic(fake.detach()).sigmoid().mean().backward()
        of_critic.step()
        maker.zero_grad()
        critic(fake).sigmoid().mean().neg().backward()
        of_maker.step()
    return maker.state_dict(), critic.state_dict()


def policy_gradient(switch):
    """It has no DDP, and averages a flat copy of the gradients by hand."""
    model = mlp()
    optimizer = switch(model, torch.optim.Adam(model.parameters(), 0.05, eps=0.3))
    for step in range(STEPS):
        optimizer.zero_grad()
        model(data(step)).square().sum().backward()
        flat = torch.cat([p.grad.view(-1) for p in model.parameters()])
        dist.all_reduce(flat)
        for p, piece in zip(
            model.parameters(), flat.split([p.numel() for p in model.parameters()]), strict=True
        ):
            p.grad.data.copy_(piece.view_as(p.grad.data) / dist.get_world_size())
        assert clip_grad_norm_(model.parameters(), 0.5) > 0.5
        optimizer.step()
    return model.state_dict()


def all_reduces_each_gradient(switch):
    model = mlp()
    optimizer = switch(model, adamw(model.parameters()))
    for step in range(STEPS):
        model(data(step)).square().sum().backward()
        for p in model.parameters():
            dist.all_reduce(p.grad.data)
            p.grad.data /= dist.get_world_size()
        optimizer.step()
        optimizer.zero_grad()
    return model.state_dict()


def diffusion(switch):
    """It averages the weights into a copy of the model, which it makes after the switch."""
    model = DistributedDataParallel(mlp())
    optimizer = switch(model, torch.optim.Adam(model.parameters(), 0.05, eps=0.3))
    average = copy.deepcopy(model.module).requires_grad_(False)
    for step in range(STEPS):
        for microbatch in range(2):
            (model(data(step, microbatch)).square().sum() / 2).backward()
        assert clip_grad_norm_(model.parameters(), 0.5) > 0.5
        optimizer.step()
        optimizer.zero_grad()
        for averaged, weight in zip(average.parameters(), model.parameters(), strict=True):
            averaged.data.lerp_(weight.data, 0.3)
    return model.state_dict(), average.state_dict()


def muon_beside_adamw(switch, switches_muon):
    """Both run the same Muon, since two would differ by their rounding to bf16."""
    model = DistributedDataParallel(mlp())
    muon = type("Muon", (torch.optim.Muon,), {})([p for p in model.parameters() if p.dim() > 1], lr=0.05)
    optimizers = [switch(model, adamw([p for p in model.parameters() if p.dim() == 1]))]
    optimizers.append(switch(model, muon) if switches_muon else muon)
    for step in range(STEPS):
        model(data(step)).square().sum().backward()
        clip_grad_norm_(model.parameters(), 1e9)
        for optimizer in optimizers[:: (-1) ** step]:
            optimizer.step()
        model.zero_grad()
    return model.state_dict()


def sparse_table(switch):
    torch.manual_seed(0)
    model = DistributedDataParallel(nn.Sequential(nn.Embedding(40, 5, sparse=True), mlp()))
    table, rest = model.module
    optimizers = torch.optim.SparseAdam(table.parameters(), 0.05, eps=0.3), adamw(rest.parameters())
    optimizers = [switch(model, optimizer) for optimizer in optimizers]
    for step in range(STEPS):
        with model.no_sync():
            model(data(step, 0).mul(100).long() % 40).square().mean().backward()
        model(data(step, 1).mul(100).long() % 40).square().mean().backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    return model.state_dict()


def head_under_its_own_ddp(switch):
    body, head = DistributedDataParallel(mlp()), DistributedDataParallel(nn.Linear(3, 2))
    optimizer = switch(body, adamw([*body.parameters(), *head.parameters()]))
    for step in range(STEPS):
        head(body(data(step))).square().sum().backward()
        assert clip_grad_norm_([*body.parameters(), *head.parameters()], 0.1) > 0.1
        optimizer.step()
        optimizer.zero_grad()
    return body.state_dict(), head.state_dict()


def gradient_penalty(switch):
    model = DistributedDataParallel(mlp())
    optimizer = switch(model, adamw(model.parameters()))
    for step in range(STEPS):
        scores = model(inputs := data(step).requires_grad_()).sum()
        (slopes,) = torch.autograd.grad(scores, inputs, create_graph=True)
        optimizer.zero_grad()
        (scores + slopes.square().sum()).backward()
        optimizer.step()
    return model.state_dict()


def sharpness_aware(switch):
    """It climbs along the first gradient, and steps from where it was with the second."""
    model = DistributedDataParallel(mlp())
    optimizer = switch(model, torch.optim.SGD(model.parameters(), 0.05, momentum=0.9))
    for step in range(STEPS):
        model(data(step)).square().mean().backward()
        with torch.no_grad():
            norm = torch.stack([p.grad.norm() for p in model.parameters()]).norm()
            before = [p.data.clone() for p in model.parameters()]
            for p in model.parameters():
                p.add_(p.grad * (0.1 / norm))
        optimizer.zero_grad()
        model(data(step)).square().mean().backward()
        for p, weight in zip(model.parameters(), before, strict=True):
            p.data = weight
        optimizer.step()
        optimizer.zero_grad()
    return model.state_dict()


SCRIPTS = {
    "language model": language_model,
    "with a GradScaler": functools.partial(language_model, is_scaled=True),
    "switched before DDP": functools.partial(language_model, switches_first=True),
    "classifier": classifier,
    "calls the model's parts": calls_the_models_parts,
    "GAN": gan,
    "policy gradient": policy_gradient,
    "all-reduce by hand": all_reduces_each_gradient,
    "diffusion": diffusion,
    "plain Muon": functools.partial(muon_beside_adamw, switches_muon=False),
    "composed Muon": functools.partial(muon_beside_adamw, switches_muon=True),
    "sparse table": sparse_table,
    "two DDPs": head_under_its_own_ddp,
    "gradient penalty": gradient_penalty,
    "sharpness-aware": sharpness_aware,
}


def matches_its_unmodified_run(name):
    expected = SCRIPTS[name](lambda _, optimizer: optimizer)
    for zero_stage in range(3):
        found = SCRIPTS[name](functools.partial(compose, zero_stage=zero_stage))
        torch.testing.assert_close(found, expected, rtol=2e-5, atol=2e-6)


@pytest.mark.parametrize("name", SCRIPTS)
def test_a_script_with_the_one_line_matches_its_unmodified_run(ranks, name):
    ranks(2, matches_its_unmodified_run, name, timeout=60)
