"""A CUDA graph of a step gives what eager steps do, or its capture is refused and nothing is lost."""

import contextlib
import copy
import math
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn, optim
from torch.optim import lr_scheduler
from torch.utils._pytree import tree_map_only

from examples.own_rules import AdEMAMix, Lion
from gpu_checks import cuda
from gpu_checks.checks import capture
from gpu_checks.set_ups import WIRES, SetUp, paths_for
from gradkit import clip, comm_hooks, kernels
from gradkit.core import StateError
from gradkit.core.transport import lanes
from gradkit.grad_buffers import GradBuffers
from gradkit.norms import grad_norm
from gradkit.step import (
    CheckReplicas,
    ClipAdaptive,
    ClipNorm,
    ClipUnitwise,
    ClipValue,
    ComposedOptimizer,
    FusedAdamW,
    LossScale,
    Muon,
    NoiseScale,
    ReportNorms,
    SkipNonFinite,
    SkipSpikes,
    TokenMean,
    WeightEMA,
    load_checkpoint,
    save_checkpoint,
)
from gradkit.step.optimizers.torchs import FusedSGD
from gradkit.tools.bench.torch_private import keep_gpu_busy
from testing.checkpoints import assert_identical, rank

from .training import trial_on_gpu

pytestmark = pytest.mark.gpu


def on_gpu(value):
    return torch.tensor(value, device="cuda")


class Run:
    """Two matrices, whose gradients `feed` writes in place. `script` runs between backward and the step."""

    def __init__(self, kind=FusedAdamW, stages=(), *, buffers=None, script=None, dtype=None, **options):
        self.model = nn.ParameterList(torch.ones(8, 16, device="cuda", dtype=dtype) for _ in range(2))
        self.grads = [torch.zeros_like(weight) for weight in self.model]
        self.buffers = None if buffers is None else GradBuffers(self.model, **buffers)
        self.stages = list(stages(self.model) if callable(stages) else stages)
        self.optimizer = ComposedOptimizer(self.model, kind, stages=self.stages, **{"lr": 0.1, **options})
        self.script, self.count = script, on_gpu(1.0)

    def feed(self, step):
        generator = torch.Generator().manual_seed(10 * step + rank())
        for grad in self.grads:
            grad.copy_(torch.randn(grad.shape, generator=generator) * (1000 if step == 5 else 1 + step % 2))
        self.count.fill_(1 + step % 3)

    def backward(self):
        loss = sum((weight * grad).sum() for weight, grad in zip(self.model, self.grads, strict=True))
        for stage in self.stages:
            if isinstance(stage, LossScale):
                loss = stage.scale(loss)
            elif isinstance(stage, TokenMean):
                stage.add(self.count)
        loss.backward()

    def step(self):
        self.backward()
        if self.script:
            self.script(self)
        self.optimizer.step()

    def train(self, steps, step=None):
        with cuda.side_stream(torch.device("cuda")):
            for number in steps:
                self.feed(number)
                (step or self.step)()
        return self

    def captured(self, work=None):
        return cuda.captured(torch.device("cuda"), work or self.step)

    def everything(self):
        state = self.optimizer.state_dict()
        stages = {name: own for name, own in state["gradkit"]["stages"].items() if "Clip" not in name}
        return copy.deepcopy([list(self.model.state_dict().values()), state["state"], stages])

    def close(self):
        torch.cuda.synchronize()
        if self.buffers:
            self.buffers.close()


def remembering(_):
    stages = [LossScale(4.0, growth_interval=2), TokenMean(), SkipNonFinite(), SkipSpikes(warmup=2)]
    return [*stages, ClipNorm(1.0), WeightEMA(0.5), *[NoiseScale(1)] * dist.is_initialized()]


def torchs_clip(run):
    nn.utils.clip_grad_norm_(run.model.parameters(), 1.0)


LEAN = {"dtype": torch.bfloat16, "master_dtype": torch.int8, "moment_dtype": torch.int8}
DAMPENED = optim.SGD([torch.ones(1)], momentum=0.5, dampening=0.5).defaults
WORKS = {
    "every stage that remembers": lambda: {"stages": remembering},
    "clips by value and by unit": lambda: {"stages": [ClipValue(0.5), ClipUnitwise(0.1)]},
    "narrow state, which draws new bits": lambda: {"stages": [WeightEMA(0.5)], **LEAN},
    "Muon": lambda: {"kind": Muon, "stages": [SkipNonFinite()]},
    "a user's rule that branches on the step": lambda: {"kind": AdEMAMix, "stages": remembering, "warmup": 5},
    "a user's rule on narrow state": lambda: {"kind": Lion, "lr": on_gpu(0.01), **LEAN},
    "compose's SGD": lambda: {"kind": FusedSGD, "stages": remembering, **DAMPENED},
    "torch's SGD": lambda: {"kind": optim.SGD, "stages": [ClipNorm(1.0)], "momentum": 0.5},
    "torch's capturable Adam": lambda: {"kind": optim.Adam, "capturable": True},
    "torch's clip": lambda: {"script": torchs_clip},
    "our clip": lambda: {"script": lambda run: clip.clip_grad_norm_(run.model, 1.0)},
    "our clip by value": lambda: {"script": lambda run: clip.clip_grad_value_(run.model, 0.5)},
}


def replays_as_eager_steps(name, buffers):
    """Eager steps come before the first replay and between later ones, and a load before the capture."""
    eager = Run(**WORKS[name](), buffers=buffers).train(range(2))
    saved = copy.deepcopy(eager.optimizer.shard_state_dict())
    eager.optimizer.load_state_dict(saved)
    expected = eager.train(range(2, 8)).everything()
    eager.close()

    run = Run(**WORKS[name](), buffers=buffers).train(range(2))
    run.optimizer.load_state_dict(tree_map_only(torch.Tensor, torch.Tensor.cpu, saved))
    replay = run.captured()
    run.train([2]).train([3, 4, 5], replay).train([6]).train([7], replay)
    assert_identical(run.everything(), expected, name)
    del replay
    run.close()


@pytest.mark.parametrize("name", WORKS)
def test_replays_have_the_bits_of_eager_steps(nccl_ranks, name):
    replays_as_eager_steps(name, None)
    nccl_ranks(2, replays_as_eager_steps, name, {"shard": "dp", "static_graph": True}, timeout=300)
    nccl_ranks(2, replays_as_eager_steps, name, {"wire": torch.int8}, timeout=300)


def replays_on_every_path_and_wire():
    extras = [{}, {"split": "tensors"}, {"overlap": False}, {"hosts": 2}, {"static_graph": True}]
    paths = paths_for(4)
    for number, (path, extra) in enumerate(zip(paths, extras, strict=True)):
        with trial_on_gpu() as trial:
            capture.replays(SetUp(path, list(WIRES)[number % 4], options=extra), trial)


def test_four_ranks_replay_on_every_path_and_wire(nccl_ranks):
    nccl_ranks(4, replays_on_every_path_and_wire, timeout=600)


def test_a_scheduler_moves_a_rate_on_the_gpu():
    def trained(replays):
        run = Run(lr=on_gpu(0.1))
        scheduler = lr_scheduler.ExponentialLR(run.optimizer, 0.5)
        run.train([0])
        step = run.captured() if replays else run.step
        return run.train([1, 2, 3], lambda: (scheduler.step(), step())).everything()

    assert_identical(trained(replays=True), trained(replays=False))


@pytest.mark.parametrize("saved_rate", [0.25, torch.tensor(0.25)], ids=["number", "tensor"])
def test_a_loaded_rate_goes_into_the_scripts_tensor(tmp_path, saved_rate):
    eager = Run(lr=saved_rate, weight_decay=0.5).train([0])
    save_checkpoint(tmp_path, eager.model, eager.optimizer)
    run = Run(lr=(rate := on_gpu(1.0))).train([7])
    load_checkpoint(tmp_path, run.model, run.optimizer)
    run.train([1], replay := run.captured())
    eager.train([1]).optimizer.param_groups[0]["lr"] = 0.5
    rate.fill_(0.5)
    assert_identical(run.train([2], replay).everything(), eager.train([2]).everything())


def test_norms_are_reported_in_each_replay():
    run = Run(stages=lambda model: [ReportNorms({"all": model}, every=10)]).train([0])
    run.train([1], run.captured())
    torch.testing.assert_close(run.optimizer.report["grad_norm/all"], torch.cat(run.grads).norm())


def test_a_graph_outlives_an_eager_step_on_other_parameters():
    run = Run().train([0])
    replay, report = run.captured(), run.optimizer.report
    run.model[0].sum().backward()
    run.optimizer.step()
    run.train([1], replay)
    assert [run.optimizer.state[weight]["step"] for weight in run.model] == [3, 2]
    torch.testing.assert_close(report["grad_norm"], torch.cat(run.grads).norm())


class Counting(optim.Optimizer):
    def __init__(self, params, lr):
        super().__init__(params, {"lr": lr})
        self.steps = 0

    def step(self):
        self.steps += 1
        for weight in self.param_groups[0]["params"]:
            weight.data -= weight.grad / self.steps


def scheduled(run):
    lr_scheduler.ConstantLR(run.optimizer, 1.0)


def cycled(run):
    run.optimizer.param_groups[0]["max_momentum"] = 0.95  # as OneCycleLR leaves it


def sets(owner, name):
    return lambda run: owner(run).update({name: 0.25})


def counts_on_the_cpu(run):
    run.stages[0].add(torch.tensor(3))


def with_history(rule):
    return lambda: {"script": lambda run, rule=rule(): rule.clip_(run.model)}  # noqa: B008


# The run's arguments, what happens to it before the capture, and what the refusal says.
REFUSED = {
    "a rate on the CPU": (lambda: {"lr": torch.tensor(0.1)}, None, "value that lr has now"),
    "Muon's rate on the CPU": (lambda: {"kind": Muon, "lr": torch.tensor(0.1)}, None, "value that lr has"),
    "a scheduled number": (dict, scheduled, "follow the scheduler"),
    "a cycled momentum": (dict, cycled, "cycle_momentum=False"),
    "a rate set by hand": (dict, sets(lambda run: run.optimizer.param_groups[0], "lr"), "lr has changed"),
    "a stage's number": (
        lambda: {"stages": [WeightEMA(0.5)]},
        sets(lambda run: vars(run.stages[0]), "decay"),
        "decay has changed",
    ),
    "a count on the CPU": (lambda: {"stages": [TokenMean()], "script": counts_on_the_cpu}, None, "counts"),
    "ZClip": (with_history(clip.ZClip), None, "ZClip's history"),
    "AutoClip": (with_history(clip.AutoClip), None, "AutoClip's history"),
    "ClipAdaptive": (lambda: {"stages": [ClipAdaptive(clip.ZClip())]}, None, "ZClip's history"),
    "someone's optimizer": (lambda: {"kind": Counting}, None, "Counting's Python"),
    "torch's Adagrad": (lambda: {"kind": optim.Adagrad, "lr_decay": 0.1}, None, "Adagrad's Python"),
    "a skip on the host": (lambda: {"kind": optim.SGD, "stages": [SkipNonFinite()]}, None, "Use FusedAdamW"),
}


def is_refused_and_goes_on(name, buffers):
    options, change, message = REFUSED[name]
    results = []
    for tries in (True, False):
        run = Run(**options(), buffers=buffers).train([0, 1])
        if change:
            change(run)
        if tries:
            with pytest.raises(StateError, match=message):
                run.captured()
            if run.buffers and run.script:  # the step never came, so the buffers refuse half of it too
                with contextlib.suppress(StateError):
                    run.buffers.zero()
            run.optimizer.zero_grad()
        results.append(run.train([2, 3]).everything())
        run.close()
    assert_identical(*results, name)


@pytest.mark.parametrize("name", REFUSED)
def test_what_a_replay_would_freeze_is_refused_and_eager_steps_go_on(nccl_ranks, name):
    is_refused_and_goes_on(name, None)
    nccl_ranks(2, is_refused_and_goes_on, name, {}, timeout=300)


def test_a_first_step_is_refused_even_after_a_load():
    saved = Run(stages=[SkipNonFinite()]).train([0]).optimizer.state_dict()
    for state in (None, saved):
        run = Run(stages=[SkipNonFinite()])
        if state:
            run.optimizer.load_state_dict(state)
        with pytest.raises(StateError, match="Run one step first"):
            run.captured()


def test_a_count_from_outside_the_graph_is_refused():
    run = Run(stages=[tokens := TokenMean()]).train([0])
    tokens.add(run.count)
    with pytest.raises(StateError, match="inside the graph"):
        run.captured()


def test_the_optimizer_alone_and_the_kernels_refuse_a_number_on_the_cpu():
    weight = torch.ones(4, device="cuda", requires_grad=True)
    weight.grad, optimizer = torch.ones_like(weight), FusedAdamW([weight], lr=torch.tensor(0.1))
    optimizer.step()
    for work in (
        optimizer.step,
        lambda: kernels.scale_(weight.grad, torch.tensor(2.0)),
        lambda: clip.clip_grad_norm_(weight, torch.tensor(1.0)),
        lambda: clip.clip_grads_with_norm_(weight, 1.0, torch.tensor(2.0)),
    ):
        with pytest.raises(StateError, match="would keep the value"):
            cuda.captured(weight.device, work)


def test_a_weight_on_the_cpu_is_refused():
    weights = [torch.ones(4, device=device, requires_grad=True) for device in ("cuda", "cpu")]
    for weight in weights:
        weight.grad = torch.ones_like(weight)
    (optimizer := FusedAdamW(weights)).step()
    with pytest.raises(StateError, match="which is on the CPU"):
        cuda.captured(weights[0].device, optimizer.step)


def refuses_a_part(part, buffers):
    run = Run(buffers=buffers).train([0])
    rests = [run.optimizer.step, run.optimizer.zero_grad, lambda: run.model[0].grad.norm()]
    for rest in rests if buffers is not None and part != "step" else rests[:1]:
        if part == "step":
            run.backward()
        else:
            run.captured(lambda: (run.backward(), "finish" in part and run.buffers.finish()))
        with pytest.raises(StateError, match="Only a part of this step"):
            run.captured(rest) if part == "step" else rest()
        with contextlib.suppress(StateError):
            run.buffers.zero() if run.buffers else run.optimizer.zero_grad()
    assert run.train([1]).optimizer.state[run.model[0]]["step"] == 2
    run.close()


@pytest.mark.parametrize("part", ["backward", "backward and finish", "step"])
def test_a_part_of_a_step_is_refused(nccl_ranks, part):
    refuses_a_part(part, {})
    if "finish" not in part:
        refuses_a_part(part, None)
    nccl_ranks(2, refuses_a_part, part, {}, timeout=300)


def refuses_what_hosts_follow():
    run = Run(stages=[CheckReplicas()], buffers={}).train([0])
    with pytest.raises(StateError, match="CheckReplicas"):
        run.captured()
    run.close()
    with cuda.side_stream(torch.device("cuda")):
        ddp = nn.parallel.DistributedDataParallel(nn.Linear(4, 4).cuda())
        ddp.register_comm_hook(comm_hooks.QuantizedState(), comm_hooks.quantized_hook)
        inputs = torch.ones(4, device="cuda")
        for _ in range(11):  # as torch asks before a capture of DDP
            ddp(inputs).sum().backward()
    with pytest.raises(RuntimeError) as raised:  # ending a capture that was cut short can raise too
        cuda.captured(inputs.device, lambda: ddp(inputs).sum().backward())
    assert "int8 hook" in f"{raised.value} {raised.value.__context__}"


def test_what_the_hosts_follow_is_refused(nccl_ranks):
    nccl_ranks(2, refuses_what_hosts_follow, timeout=300)


def drops_an_eager_batch_between_replays(buffers):
    def trained(replays):
        run = Run(buffers=buffers).train([0])
        step = run.captured() if replays else run.step
        for number in (1, 2):
            run.feed(5)
            with mock.patch.object(lanes._StreamLane, "submit", slowly):  # still on its way at the replay
                run.backward()
            run.optimizer.zero_grad()
            run.feed(number)
            step()
        found = run.train([3]).everything()
        run.close()
        return found

    def slowly(lane, job, tensors=(), submit=lanes._StreamLane.submit):
        return submit(lane, lambda: (keep_gpu_busy(0.2), job())[1], tensors)

    assert_identical(trained(replays=True), trained(replays=False))


@pytest.mark.parametrize("buffers", [{}, {"shard": "dp"}], ids=["all-reduce", "ZeRO-1"])
def test_a_replay_waits_for_a_batch_that_was_dropped(nccl_ranks, buffers):
    nccl_ranks(2, drops_an_eager_batch_between_replays, buffers, timeout=300)


def replays_two_halves_in_turn():
    run, eager = (Run(buffers={"shard": "dp", "zero_stage": 2}).train([0]) for _ in range(2))
    halves = run.captured(run.backward), run.captured(run.optimizer.step)
    run.train([1, 2], lambda: [replay() for replay in halves])
    assert_identical(run.everything(), eager.train([1, 2]).everything())
    run.close()
    eager.close()


def test_graphs_of_backward_and_of_the_step_may_take_turns(nccl_ranks):
    nccl_ranks(2, replays_two_halves_in_turn, timeout=300)


def test_a_graph_that_begins_with_zero_grad_drops_an_eager_batch():
    run, eager = (Run(buffers={}).train([0]) for _ in range(2))
    replay = run.captured(lambda: (run.optimizer.zero_grad(), run.step()))
    run.train([5], run.backward).train([1], replay)
    assert_identical(run.everything(), eager.train([1]).everything())


@pytest.mark.parametrize("zeroes", [False, True])
def test_gradients_that_a_replay_may_have_changed_are_not_read(zeroes):
    run = Run(stages=[ClipNorm(1.0)], buffers={}).train([0])
    replay = run.captured()
    run.train([1])
    if zeroes:
        run.optimizer.zero_grad(set_to_none=False)
    run.train([2], replay)
    for read in (lambda: float(run.model[0].grad.norm()), lambda: grad_norm(run.model)):
        with pytest.raises(StateError, match="any replay's"):
            read()
    run.backward()
    torch.testing.assert_close(run.model[0].grad.clone(), run.grads[0])


def replays_after(change):
    run = Run(stages=[SkipNonFinite(max_consecutive=3)], buffers={}).train([0])
    halves = [run.captured(run.backward), run.captured(run.optimizer.step)]
    if change == "NaNs":
        run.grads[0].fill_(math.nan)
    for replay in halves * 2:
        replay()
    torch.cuda.synchronize()
    if change == "load":
        run.optimizer.load_state_dict(run.optimizer.state_dict())
    elif change == "group":
        run.optimizer.add_param_group({"params": [("new", nn.Parameter(torch.ones(2, device="cuda")))]})
    elif change == "an eager microbatch":
        run.backward()
    elif change == "a replayed microbatch":
        halves[0]()
    for replay in halves:
        replay()
    with pytest.raises(RuntimeError, match=r"(?i)assert"):
        torch.cuda.synchronize()


@pytest.mark.parametrize("change", ["load", "group", "NaNs", "an eager microbatch", "a replayed microbatch"])
def test_a_replay_that_would_lose_something_stops_the_device(nccl_ranks, change):
    try:
        nccl_ranks(1, replays_after, change, timeout=300)
    finally:
        nccl_ranks.discard(1)


def replays_compressed_fsdp():
    from torch.distributed.fsdp import fully_shard

    with cuda.side_stream(torch.device("cuda")):
        model = fully_shard(nn.Linear(4, 4, bias=False).cuda())
        comm_hooks.compress_fsdp(model, torch.bfloat16)
        inputs = torch.ones(4, device="cuda")
        for _ in range(3):
            model(inputs).sum().backward()
    model.zero_grad()
    replay = cuda.captured(inputs.device, lambda: model(inputs).sum().backward())
    for value in (2.0, 8.0):
        inputs.fill_(value * (1 + rank()))
        replay()
        assert model.weight.grad.to_local().unique().tolist() == [1.5 * value]


def test_fsdp_on_a_16_bit_wire_is_replayed(nccl_ranks):
    nccl_ranks(2, replays_compressed_fsdp, timeout=300)
