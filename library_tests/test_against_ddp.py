"""Every optimizer of six libraries through `compose`, against real DDP. None may differ in silence."""

import functools
import gc
import importlib.util
import inspect
import random
import re
import sys
import types

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from gradkit.core import ArgumentError
from gradkit.step import compose

STEPS = 8  # RAdam and Lookahead first act in the sixth
COUNTS = {
    "timm": 102,
    "lion_pytorch": 1,
    "prodigyopt": 1,
    "schedulefree": 11,
    "torchao.optim": 8,
    "bitsandbytes.optim": 40,
}


def named(library, names, reason):
    return {f"{library}.{name}": reason for name in names.split()}


# By name, some words of the error. docs/optimizers.md lists them.
REFUSED_UNDER_ZERO = {
    **named("timm", "lamb lambc lambcd lambcw lambw clamb clambw kron kronc kronw", "differed"),
    **named("timm", "lookahead_adamw", "inside it"),
    **named("prodigyopt", "Prodigy", "differed"),
}
ALWAYS_REFUSED = {
    **named("schedulefree", "AdamWScheduleFreeClosure RAdamScheduleFreeClosure", "loss again"),
    **named("schedulefree", "SGDScheduleFreeClosure", "loss again"),
    **named("schedulefree", "ScheduleFreeWrapper ScheduleFreeWrapperReference", "not .*Wrapper"),
}
FAILS_UNDER_DDP = {
    **named("timm", "adahessian", "in-place"),  # DDP's own backward, with create_graph
    **named("timm", "bnbadam bnbadam8bit bnbadamw bnbadamw8bit bnbademamix bnbademamix8bit", "CUDA"),
    **named("timm", "bnblion bnblion8bit bnbsgd bnbsgd8bit", "CUDA"),
    **named("timm", "fusedadam fusedadamw fusedlamb fusednovograd fusedsgd", "CUDA"),
    **named("torchao.optim", "CPUOffloadOptimizer", "CUDA"),
    **named("bitsandbytes.optim", "AdEMAMix32bit PagedAdEMAMix32bit", "shape"),
}


def timm_optimizers():
    """timm's top level and its models import torchvision, which does not install beside this torch."""
    if "timm" not in sys.modules:
        sys.modules["timm"] = importlib.util.module_from_spec(importlib.util.find_spec("timm"))
        sys.modules["timm.models"] = types.SimpleNamespace(group_parameters=None)
    timm = importlib.import_module("timm.optim")
    names = [*timm.list_optimizers(), "lookahead_adamw"]
    return {name: functools.partial(timm.create_optimizer_v2, opt=name, weight_decay=0.1) for name in names}


def classes_in(library):
    found = vars(importlib.import_module(library)).items()
    return {name: builder(each) for name, each in found if isinstance(each, type) and hasattr(each, "step")}


def builder(kind):
    arguments = inspect.signature(kind).parameters
    if "base" in arguments:  # a wrapper
        return lambda groups, lr: kind(torch.optim.SGD(groups, lr))
    if kind.__name__ == "Prodigy":  # it finds its own rate
        return lambda groups, lr: kind(groups)
    return functools.partial(kind, momentum=0.9) if "momentum" in arguments else kind


def backward(model, step, create_graph):
    inputs = torch.randn(4, 4, 10, generator=torch.Generator().manual_seed(2 * step + dist.get_rank()))
    (model(inputs).square().mean() * 3.0 ** (step % 3 - 1)).backward(create_graph=create_graph)


def trained(build, zero_stage):
    """How far each weight moved. With None, under DDP alone. One matrix is large enough to be quantised."""
    torch.manual_seed(0)
    random.seed(0)
    layers = (
        nn.Conv1d(4, 8, 3),
        nn.Flatten(),
        nn.Tanh(),
        nn.Linear(64, 64),
        nn.LayerNorm(64),
        nn.Linear(64, 3),
    )
    model = DistributedDataParallel(nn.Sequential(*layers))
    first = [parameter.detach().clone() for parameter in model.parameters()]
    groups = [{"params": [p for p in model.parameters() if (p.dim() > 1) == wide]} for wide in (True, False)]
    optimizer = build(groups, lr=0.01)
    needs_closure = type(optimizer).__name__.endswith("Closure")
    create_graph = getattr(optimizer, "is_second_order", False)
    if zero_stage is not None:
        optimizer = compose(model, optimizer, zero_stage=zero_stage)
    try:
        getattr(optimizer, "train", list)()
        for step in range(STEPS):
            if needs_closure:
                optimizer.step(functools.partial(backward, model, step, create_graph))
            else:
                backward(model, step, create_graph)
                optimizer.step()
            optimizer.zero_grad()
        getattr(optimizer, "eval", list)()
        return [
            parameter.detach() - start for parameter, start in zip(model.parameters(), first, strict=True)
        ]
    finally:
        if zero_stage is not None:
            optimizer.buffers.close()


def verdict(build, zero_stage, expected):
    try:
        moves = trained(build, zero_stage)
    except ArgumentError as error:
        return f"refused: {error}"
    except Exception as error:
        return f"fails: {error!r}"
    pairs = zip(moves, expected, strict=True)
    return (
        "matches"
        if all((ours - theirs).norm() <= 1e-4 * theirs.norm() for ours, theirs in pairs)
        else "differs"
    )


def verdicts(library):
    found, builds = {}, timm_optimizers() if library == "timm" else classes_in(library)
    with torch.compiler.set_stance("force_eager"):
        for name, build in builds.items():
            try:
                expected = trained(build, None)
            except Exception as error:
                found[f"{library}.{name}"] = (f"cannot run: {error!r}",) * 2
            else:
                assert 0 < sum(move.norm() for move in expected) < 1e3, name  # it neither rests nor diverges
                found[f"{library}.{name}"] = verdict(build, 0, expected), verdict(build, 1, expected)
            gc.collect()  # or the threads of earlier models pile up
    return found


@pytest.mark.parametrize("library", COUNTS)
def test_each_matches_ddp_or_is_refused(library, ranks):
    found, on_the_other_rank = ranks(2, verdicts, library, timeout=900)
    assert len(found) == COUNTS[library]
    assert found == on_the_other_rank
    for name, outcomes in found.items():
        if name in FAILS_UNDER_DDP:
            expected = [f"cannot run.*{FAILS_UNDER_DDP[name]}"] * 2
        elif name in ALWAYS_REFUSED:
            expected = [f"refused.*{ALWAYS_REFUSED[name]}"] * 2
        elif name in REFUSED_UNDER_ZERO:
            expected = ["matches", f"refused.*{REFUSED_UNDER_ZERO[name]}.*zero_stage=0"]
        else:
            expected = ["matches"] * 2
        assert all(map(re.match, expected, outcomes)), (name, outcomes)


def unclipped_lamb():
    build = functools.partial(timm_optimizers()["lamb"], max_grad_norm=None)
    return verdict(build, 1, trained(build, None))


def test_lamb_is_refused_only_for_its_clip(ranks):
    assert ranks(2, unclipped_lamb) == ["matches"] * 2
