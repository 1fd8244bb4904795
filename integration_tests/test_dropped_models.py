"""A dropped model and optimizer are freed at once, with no `close()` and with the collector off."""

import contextlib
import gc
import os
import sys
import time
import weakref

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from gradkit.clip import AutoClip, clip_grad_norm_
from gradkit.core import GradkitError
from gradkit.grad_buffers import GradBuffers
from gradkit.step import (
    CheckReplicas,
    ClipAdaptive,
    ComposedOptimizer,
    ReportNorms,
    SkipNonFinite,
    SkipSpikes,
    WeightEMA,
    async_save_checkpoint,
    compose,
    load_checkpoint,
    save_checkpoint,
)


@contextlib.contextmanager
def collector_off():
    gc.collect()
    gc.disable()
    try:
        yield
    finally:
        gc.enable()


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(37, 41), nn.BatchNorm1d(41), nn.Linear(41, 3))
        self.unused = nn.Parameter(torch.ones(5))

    def forward(self, x):
        return self.layers(x.to(self.unused.dtype)).sum()


class OwnSGD(torch.optim.SGD):
    def zero_grad(self, set_to_none=True):
        super().zero_grad(set_to_none)

    def describe(self):
        return "mine"


def trained(model, *optimizers, steps=2):
    scheduler = torch.optim.lr_scheduler.StepLR(optimizers[0], 1)
    for _ in range(steps):
        model(torch.randn(4, 37)).backward()
        for optimizer in optimizers:
            optimizer.step()
        scheduler.step()
    return model, *optimizers


def composed(kind=torch.optim.AdamW, wrap=lambda model: model, **options):
    model = wrap(Net())
    return trained(model, compose(model, kind(model.parameters(), lr=0.1), **options))


def by_hand(**options):
    model = Net()
    GradBuffers(model, **options)
    return trained(model, ComposedOptimizer(model))


def buffers_alone():
    model = Net()
    GradBuffers(model)
    return trained(model, torch.optim.SGD(model.parameters()))


def with_stages():
    model, ema = Net(), WeightEMA(0.5)
    stages = [SkipNonFinite(), SkipSpikes(), ReportNorms({"all": model}), ClipAdaptive(AutoClip()), ema]
    stages.append(CheckReplicas())
    held = trained(model, compose(model, torch.optim.AdamW(model.parameters()), zero_stage=1, stages=stages))
    with ema.applied():
        model(torch.randn(4, 37))
    return held


def two_optimizers():
    model = Net()
    matrices, rest = ([p for p in model.parameters() if (p.dim() == 2) == wanted] for wanted in (True, False))
    return trained(
        model, *(compose(model, o, zero_stage=1) for o in (torch.optim.Muon(matrices), OwnSGD(rest)))
    )


def in_the_middle_of_a_step():
    model, optimizer = composed(zero_stage=1)
    model(torch.randn(4, 37)).backward()
    clip_grad_norm_(model.parameters(), 1.0)
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    model.layers[0].weight.grad[0].zero_()
    return model, optimizer


def after_an_error():
    def failing(grads):
        raise ZeroDivisionError

    model = Net()
    optimizer = compose(model, torch.optim.AdamW(model.parameters()), stages=[failing])
    with contextlib.suppress(ZeroDivisionError):
        trained(model, optimizer)
    return model, optimizer


def held_by_the_model():
    model, optimizer = composed(zero_stage=1, wrap=lambda model: model.bfloat16())
    model.optimizer = optimizer
    return model, optimizer


def saved_and_loaded(folder):
    model, optimizer = composed(zero_stage=1)
    save_checkpoint(folder, model, optimizer)
    async_save_checkpoint(folder, model, optimizer).result()
    load_checkpoint(folder, model, optimizer)
    optimizer.load_state_dict(optimizer.consolidate_state_dict())
    return trained(model, optimizer)


def scripts(folder):
    found = {
        "plain": composed,
        "ZeRO-1": lambda: composed(zero_stage=1),
        "ZeRO-2 on int8": lambda: composed(zero_stage=2, wire=torch.int8),
        "overlap_gather": lambda: composed(zero_stage=1, overlap_gather=True),
        "SGD on masters": lambda: composed(torch.optim.SGD, lambda model: model.bfloat16(), zero_stage=1),
        "a class of the script's": lambda: composed(OwnSGD, zero_stage=1),
        "by hand": lambda: by_hand(shard="dp"),
        "a checkpoint": lambda: saved_and_loaded(folder),
    }
    if dist.is_initialized():
        found["DDP"] = lambda: composed(wrap=DistributedDataParallel, zero_stage=1)
    others = (
        buffers_alone,
        with_stages,
        two_optimizers,
        in_the_middle_of_a_step,
        after_an_error,
        held_by_the_model,
    )
    return found | {script.__name__: script for script in others}


def tensor_bytes():
    """It finds garbage too, since it collects none."""
    tensors = (item for item in gc.get_objects() if type(item) in (torch.Tensor, nn.Parameter))
    return sum(tensor.nbytes for tensor in tensors if not tensor.is_meta)


def eventually(is_done):
    """A thread may be just finishing with a job."""
    deadline = time.monotonic() + 5
    while not is_done() and time.monotonic() < deadline:
        time.sleep(0.01)
    return is_done()


def left_by(script):
    def left():
        return tensor_bytes() - before, [type(each()).__name__ for each in references if each() is not None]

    script()  # imports and compiles
    with collector_off():
        before, held = tensor_bytes(), script()
        references = list(map(weakref.ref, (*held, *held[0].parameters())))
        del held
        return None if eventually(lambda: left()[0] <= 64 and not left()[1]) else left()


def all_are_freed(folder):
    leaks = {name: leak for name, script in scripts(folder).items() if (leak := left_by(script))}
    assert not leaks, leaks


def test_memory_goes_in_one_process(tmp_path):
    all_are_freed(tmp_path)


@pytest.mark.slow
def test_memory_goes_on_two_ranks(ranks, tmp_path):
    ranks(2, all_are_freed, tmp_path)


def many_models():
    def resources():
        with open("/proc/self/maps") as maps:
            shared = sum("/dev/shm" in line or "memfd" in line for line in maps)
        return [shared, *(len(os.listdir(f"/proc/self/{kind}")) for kind in ("fd", "task"))]

    def run(count):
        for number in range(count):
            composed(zero_stage=number % 3)
        dist.barrier()

    with collector_off():
        run(12)
        before = resources()
        run(200)
        assert eventually(lambda: all(map(int.__le__, resources(), before))), (before, resources())


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="counts entries of /proc")
def test_200_models_leave_no_thread_or_descriptor(ranks):
    ranks(2, many_models, timeout=300)


@pytest.mark.parametrize("kind", [torch.optim.AdamW, torch.optim.Adam])
def test_a_script_may_keep_either_optimizer(kind):
    with collector_off():
        model = Net()
        old = kind(model.parameters())
        trained(model, compose(model, old, stages=[SkipNonFinite()]))
        assert old.state_dict()["gradkit"]["stages"].keys() == {"SkipNonFinite.0"}
        with pytest.raises(GradkitError, match="has taken over"):
            old.step()
        new, reference = compose(model, old), weakref.ref(old)
        assert compose(model, old) is new
        del old
        trained(model, new)
        assert new.state[model.layers[0].weight]["step"] == 4
        del new
        assert reference() is None


def test_a_gradient_outlasts_its_model():
    model = nn.Linear(2, 1, bias=False)
    compose(model, torch.optim.SGD(model.parameters()))
    model(torch.tensor([3.0, 4.0])).backward()
    gradient, reference = model.weight.grad, weakref.ref(model.weight)
    del model
    assert reference() is None
    assert gradient.tolist() == [[3, 4]]
