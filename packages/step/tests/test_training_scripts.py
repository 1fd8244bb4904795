"""The loops of public training scripts, under DDP and again with only `compose` added."""

import copy
import functools

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.nn.utils import clip_grad_norm_

from gradkit.core import StateError
from gradkit.step import compose
from testing.buffers import batch, give, mlp, weights
from testing.marks import slow_except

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


def moves_gradients_between_parameters(switch):
    torch.manual_seed(0)
    model = DistributedDataParallel(nn.Sequential(nn.Linear(5, 5), nn.Tanh(), nn.Linear(5, 5)))
    optimizer, (first, _, last) = switch(model, adamw(model.parameters())), model.module
    for step in range(STEPS):
        model(data(step)).square().mean().backward()
        first.weight.grad, last.weight.grad = last.weight.grad, first.weight.grad
        first.bias.grad, last.bias.grad = last.bias.grad, None
        optimizer.step()
        optimizer.zero_grad()
    return model.state_dict()


def lists_a_weight_twice(switch):
    """As a tied one is, by a script that joins the lists of two modules."""
    model = DistributedDataParallel(mlp())
    optimizer, parameters = switch(model, adamw(model.parameters())), list(model.parameters())
    for step in range(STEPS):
        model(data(step)).square().mean().backward()
        if step % 2:
            parameters[0].grad += parameters[0].detach()
        clip_grad_norm_([*parameters, parameters[0]], 0.3)
        optimizer.step()
        optimizer.zero_grad()
    return model.state_dict()


def decays_its_gradients(switch):
    """In place of zeroing them, which gives it momentum."""
    model = DistributedDataParallel(mlp())
    optimizer = switch(model, adamw(model.parameters()))
    for step in range(STEPS):
        model(data(step)).square().mean().backward()
        clip_grad_norm_(model.parameters(), 0.1)
        optimizer.step()
        for parameter in model.parameters():
            parameter.grad.mul_(0.5)
    return model.state_dict()


def trains_in_fp64(switch):
    model = DistributedDataParallel(mlp(torch.float64))
    optimizer = switch(model, adamw(model.parameters()))
    for step in range(STEPS):
        model(data(step).double()).square().mean().backward()
        clip_grad_norm_(model.parameters(), 0.1)
        optimizer.step()
        optimizer.zero_grad()
    return [(p.detach() - p.detach().float()) * 1e6 for p in model.parameters()]  # what fp32 cannot hold


def unfreezes_for_each_phase(switch, passes_ddp):
    model = DistributedDataParallel(mlp()).requires_grad_(False)
    optimizer = switch(model if passes_ddp else model.module, adamw(model.parameters()))
    assert not any(parameter.requires_grad for parameter in model.parameters())
    for step in range(STEPS):
        model.requires_grad_(True)(data(step)).square().mean().backward()
        model.requires_grad_(False)
        optimizer.step()
        optimizer.zero_grad()
    return model.state_dict()


def with_hooks(switch, hook, hooks_first):
    """It has no DDP, and averages by itself."""
    model, later = mlp(), []
    optimizer = adamw(model.parameters())
    optimizer = optimizer if hooks_first else switch(model, optimizer)
    for parameter in model.parameters():
        parameter.register_post_accumulate_grad_hook(functools.partial(hook, later))
    optimizer = switch(model, optimizer) if hooks_first else optimizer
    for step in range(STEPS):
        model(data(step)).square().mean().backward()
        while later:
            later.pop()()
        optimizer.step()
        optimizer.zero_grad()
    return model.state_dict()


def starts_an_all_reduce(later, parameter):
    grad = parameter.grad
    work = dist.all_reduce(grad, async_op=True)
    later += [lambda: grad.div_(2), work.wait]


def writes_through_numpy(later, parameter):
    parameter.grad.numpy()[0] = 1
    later.append(lambda: dist.all_reduce(parameter.grad.div_(2)))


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
    "moved gradients": moves_gradients_between_parameters,
    "decayed gradients": decays_its_gradients,
    "a weight listed twice": lists_a_weight_twice,
    "fp64": trains_in_fp64,
    "frozen at the call": functools.partial(unfreezes_for_each_phase, passes_ddp=True),
    "frozen inside its DDP": functools.partial(unfreezes_for_each_phase, passes_ddp=False),
    "all-reduce in a hook": functools.partial(with_hooks, hook=starts_an_all_reduce, hooks_first=False),
    "and an earlier hook": functools.partial(with_hooks, hook=starts_an_all_reduce, hooks_first=True),
    "an array in a hook": functools.partial(with_hooks, hook=writes_through_numpy, hooks_first=False),
}


def matches_its_unmodified_run(name):
    expected = SCRIPTS[name](lambda _, optimizer: optimizer)
    for zero_stage in range(3):
        found = SCRIPTS[name](functools.partial(compose, zero_stage=zero_stage))
        torch.testing.assert_close(found, expected, rtol=2e-5, atol=2e-6)


@pytest.mark.parametrize(
    "name",
    slow_except(
        SCRIPTS,
        "language model",
        "with a GradScaler",
        "classifier",
        "GAN",
        "sparse table",
        "all-reduce by hand",
    ),
)
def test_a_script_with_the_one_line_matches_its_unmodified_run(ranks, name):
    ranks(2, matches_its_unmodified_run, name, timeout=60)


def clips_before_its_own_all_reduce():
    model = weights(1)
    nn.init.zeros_(model[0])
    optimizer = compose(model, torch.optim.SGD(model.parameters(), 1.0), replicate=())
    give(model, [1.0 + 2 * dist.get_rank()])
    nn.utils.clip_grad_value_(model.parameters(), 2.0)
    dist.all_reduce(model[0].grad)
    optimizer.step()
    assert model[0] == -3


def test_a_script_can_keep_its_own_reduction(ranks):
    ranks(2, clips_before_its_own_all_reduce)


def is_frozen_again_before_the_step():
    model = weights(1, 1)
    before = copy.deepcopy(model.state_dict())
    model[1].requires_grad_(False)
    optimizer = compose(model, torch.optim.SGD(model.parameters(), 1.0))
    give(model.requires_grad_(True), [1.0, 1.0])
    model.requires_grad_(False)
    with pytest.raises(StateError, match="Unfreeze it for that call"):
        optimizer.step()
    torch.testing.assert_close(model.state_dict(), before)


def test_a_gradient_that_nothing_has_reduced_is_refused(ranks):
    ranks(2, is_frozen_again_before_the_step)


@pytest.mark.parametrize("hooks_first", [False, True])
def test_a_step_during_backward_is_refused(hooks_first):
    model = weights(1)
    optimizer = torch.optim.SGD(model.parameters(), 1.0)
    optimizer = optimizer if hooks_first else compose(model, optimizer)
    model[0].register_post_accumulate_grad_hook(lambda _: optimizer.step())
    optimizer = compose(model, optimizer) if hooks_first else optimizer
    with pytest.raises(StateError, match="Step after backward"):
        give(model, [1.0])
