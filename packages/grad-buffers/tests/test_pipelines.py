"""torch's pipeline schedules over buffers, against one fp64 process."""

import copy
import os
import tempfile

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import pipelining
from torch.distributed.pipelining import schedules
from torch.utils.checkpoint import checkpoint

from gradkit.comm_hooks import Fp32AccumState, fp32_accum_hook
from gradkit.core import GradkitError, set_layout
from gradkit.core.tensors.gradients import store_of
from gradkit.grad_buffers import GradBuffers, attach_schedule
from gradkit.step import ClipNorm, ComposedOptimizer
from testing.buffers import PATHS, assert_gradients, assert_near, mesh_of
from testing.collectives import in_two_hops, over_sockets, record_collectives

MICROBATCHES, WIDTH, WORDS = 4, 6, 11
SINGLE = ("GPipe", "1F1B")
V_SHAPED = ("ZBVZeroBubble", "DualPipeV")
SCHEDULES = (*SINGLE, "Interleaved1F1B", "LoopedBFS", "InterleavedZeroBubble", *V_SHAPED)
LONG = os.environ.get("GRADKIT_LONG") == "1"


def pipeline_group():
    """This rank's two, of ranks (0, 2) and (1, 3)."""
    return mesh_of(pp=2, dp=dist.get_world_size() // 2).team("pp").group


def loss_of(logits, target):
    return nn.functional.cross_entropy(logits.flatten(0, 1), target.flatten())


def data(replica, step):
    generator = torch.Generator().manual_seed(10 * step + replica)
    return torch.randint(WORDS, (2, 2 * MICROBATCHES, 3), generator=generator)


def layers(count):
    torch.manual_seed(0)
    stages = [nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh()) for _ in range(count)]
    stages[0].insert(0, nn.Embedding(WORDS, WIDTH))
    stages[-1].append(nn.Linear(WIDTH, WORDS, bias=False))
    stages[-1][-1].weight = stages[0][0].weight
    return nn.Sequential(*stages)


def indices_of(name, place):
    return [place] if name in SINGLE else [place, 3 - place] if name in V_SHAPED else [place, place + 2]


def schedule_of(name, modules, loss=loss_of, dw_builder=None, **options):
    place, count = pipeline_group().rank(), 2 * len(modules)
    stages = [
        pipelining.PipelineStage(
            module, index, count, torch.device("cpu"), group=pipeline_group(), dw_builder=dw_builder
        )
        for index, module in zip(indices_of(name, place), modules, strict=True)
    ]
    for stage in stages if name in V_SHAPED and torch.__version__ < (2, 13) else ():
        stage._get_init_p2p_neighbors_ops = list  # that torch greets its own rank, which gloo refuses
    kind = getattr(pipelining, f"Schedule{name}", None) or getattr(schedules, f"Schedule{name}")
    return kind(stages[0] if name in SINGLE else stages, MICROBATCHES, loss_fn=loss, **options)


def run(method, name, inputs, target):
    own = indices_of(name, pipeline_group().rank())
    method(*[inputs] * (0 in own), **({"target": target} if 2 * len(own) - 1 in own else {}))


class Job:
    """Two pipeline ranks by two replicas, with the embedding tied to the head."""

    def __init__(self, name, path, *, shared=False, ddp=False, scale_grads=True, **options):
        self.name, self.mesh = name, mesh_of(pp=2, dp=2)
        place, self.replica = divmod(dist.get_rank(), 2)
        whole, own = layers(2 if name in SINGLE else 4), indices_of(name, place)
        self.reference = copy.deepcopy(whole).double()
        self.model = nn.ModuleList(whole[index] for index in own)
        self.twins = nn.ModuleList(self.reference[index] for index in own)
        if name not in V_SHAPED:  # where one rank has both ends
            set_layout(whole[0][0].weight, self.mesh, tied="pp")
        self.buffers = []
        for module in [self.model] if shared else self.model:
            parameters = [p for p in module.parameters() if store_of(p) is None]
            self.buffers.append(GradBuffers(parameters, self.mesh, bucket_bytes=64, **PATHS[path], **options))
        modules = list(self.model)
        if ddp:
            group = self.mesh.team("dp").group
            modules = [nn.parallel.DistributedDataParallel(m, process_group=group) for m in modules]
            for module, buffers in zip(modules, self.buffers * len(modules), strict=False):
                module.register_comm_hook(Fp32AccumState(buffers), fp32_accum_hook)
        self.schedule = schedule_of(name, modules, scale_grads=scale_grads)

    def step(self, number):
        run(self.schedule.step, self.name, *data(self.replica, number))
        inputs, target = torch.cat([data(replica, number) for replica in range(2)], dim=1)
        loss_of(self.reference(inputs), target).backward()

    def check(self, note):
        for buffers in self.buffers:
            buffers.finish()
        for parameter, twin in zip(self.model.parameters(), self.twins.parameters(), strict=True):
            buffers = next(each for each in self.buffers if each._store is store_of(parameter))
            assert_near(buffers.full_grad(parameter), twin.grad, 1e-5, note)
            assert_near(parameter.grad, twin.grad, 1e-5, note)
        self.reference.zero_grad()
        for buffers in self.buffers:
            buffers.zero()

    def close(self):
        for buffers in self.buffers:
            buffers.close()

    def gradient_sends(self, calls):
        replicas = self.mesh.team("dp").ranks
        return sum(call.name == "send" and call.ranks == replicas for call in calls)

    def sends_of_a_round(self, path):
        return sum(len(each._store.buckets) for each in self.buffers) * (2 if path == "all-reduce" else 1)


@over_sockets()
@in_two_hops()
def every_schedule():
    for number, name in enumerate(SCHEDULES):
        for turn, path in enumerate(PATHS):
            for shared in (False, True) if LONG else [(number + turn) % 2 == 0]:
                job, note = Job(name, path, shared=shared), (name, path, shared)
                attach_schedule(job.schedule)
                attach_schedule(job.schedule)
                job.step(0)
                job.check(note)
                with record_collectives() as calls:
                    job.step(1)
                    phases = {each._store.progress.phase.name for each in job.buffers}
                    for buffers in job.buffers:
                        buffers.finish()
                assert phases == {"SENT"}, note  # nothing was left for finish()
                if path != "zero-2":
                    assert job.gradient_sends(calls) == job.sends_of_a_round(path), note
                    replicas = job.mesh.team("dp").ranks
                    agreements = [c for c in calls if c.name == "all_reduce" and c.ranks == replicas]
                    assert len(agreements) == len(job.buffers), note
                job.check(note)
                job.close()


@pytest.mark.slow
def test_every_schedule_gives_one_process_answer_in_one_reduction(ranks):
    ranks(4, every_schedule, timeout=300)


def training():
    for name in ("1F1B", "InterleavedZeroBubble", "ZBVZeroBubble"):
        job = Job(name, "zero-1")
        attach_schedule(job.schedule)
        optimizer = ComposedOptimizer(job.model, torch.optim.SGD, stages=[ClipNorm(0.1)], mesh=job.mesh, lr=1)
        plain = torch.optim.SGD(job.reference.parameters(), lr=1)
        for number in range(3):
            job.step(number)
            if number == 1 and name not in V_SHAPED:  # torch's own eval() fails on those
                run(job.schedule.eval, name, *data(job.replica, 9))
            optimizer.step()
            optimizer.zero_grad()
            norm = nn.utils.clip_grad_norm_(job.reference.parameters(), 0.1)
            plain.step()
            plain.zero_grad()
            assert norm > 0.1
            assert_near(optimizer.report["grad_norm"], norm, 1e-5, name)
        for parameter, twin in zip(job.model.parameters(), job.twins.parameters(), strict=True):
            assert_near(parameter, twin, 1e-5, name)
        job.close()


def test_training_with_a_clip_and_an_evaluation(ranks):
    ranks(4, training)


@over_sockets()
@in_two_hops()
def other_set_ups():
    for name in ("1F1B", "Interleaved1F1B", "InterleavedZeroBubble"):
        for options in ({"ddp": True}, {"ddp": True, "shared": True}, {"overlap": False}):
            job = Job(name, "zero-1", **options)
            attach_schedule(job.schedule)
            for number in range(2):
                with record_collectives() as calls:
                    job.step(number)
                    for buffers in job.buffers:
                        buffers.finish()
                assert job.gradient_sends(calls) == job.sends_of_a_round("zero-1"), (name, options)
                job.check((name, options))
            job.close()


@pytest.mark.slow
def test_under_ddp_and_without_overlap(ranks):
    ranks(4, other_set_ups)


def without_the_call():
    for name in SCHEDULES[:-2]:  # in the V-shaped ones, torch divides the tied weight once for each stage
        job = Job(name, "zero-1")
        for number in range(2):
            job.step(number)
            job.check(name)
        job.close()
    for name in ("1F1B", "ZBVZeroBubble"):
        job = Job(name, "zero-1", shared=True, scale_grads=False, scale=1 / MICROBATCHES)
        job.step(0)
        job.check(name)
        job.close()


@pytest.mark.slow
def test_an_unattached_schedule_gives_the_same_answer(ranks):
    ranks(4, without_the_call)


@over_sockets()
@in_two_hops()
def several_steps():
    for name in ("1F1B", "InterleavedZeroBubble"):
        for path, options in (*((path, {}) for path in PATHS), ("all-reduce", {"overlap": False})):
            job = Job(name, path, **options)
            attach_schedule(job.schedule)
            job.step(0)
            for twin in job.reference.parameters():
                twin.grad /= MICROBATCHES  # as torch does to what an earlier step left
            job.step(1)
            job.check((name, path))
            job.close()
        job = Job(name, "zero-1", shared=True, scale_grads=False, scale=1 / MICROBATCHES)
        attach_schedule(job.schedule)
        with record_collectives() as calls:
            with job.buffers[0].no_sync():
                job.step(0)
            job.step(1)
            job.buffers[0].finish()
        assert job.gradient_sends(calls) == job.sends_of_a_round("zero-1")
        job.check(name)
        job.close()


@pytest.mark.slow
def test_several_steps_of_a_schedule_before_one_of_the_optimizer(ranks):
    ranks(4, several_steps)


def leaving_early():
    def note(_):
        seen.append(store.progress.next_bucket if store.progress.phase.name == "SENDING" else 0)

    for name in ("1F1B", "LoopedBFS"):
        job, seen = Job(name, "zero-1", shared=True), []
        attach_schedule(job.schedule)
        store = job.buffers[0]._store
        job.step(0)
        job.check(name)
        job.model[0].register_full_backward_pre_hook(lambda *_: note(None))
        next(job.model.parameters()).register_hook(note)
        job.step(1)
        assert seen[-1] > 0, name  # before the last gradient of all
        assert (seen[-2] > 0) == (name == "LoopedBFS"), name  # the later stage's left before this pass
        assert name != "1F1B" or not any(seen[:-1])
        job.check(name)
        job.close()


def test_buckets_leave_during_the_last_backward(ranks):
    ranks(4, leaving_early)


class Times(nn.Module):
    def __init__(self, dtype):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(1, dtype=dtype))

    def forward(self, x):
        return x * self.weight


def ones(name, dtype=torch.float32, **options):
    modules = [Times(dtype) for _ in indices_of(name, 0)]
    buffers = GradBuffers(nn.ModuleList(modules), mesh_of(pp=2, dp=1), replicate=())
    schedule = schedule_of(name, modules, lambda output, _: output.mean(), **options)
    return modules, buffers, schedule


def without_replicas():
    for name in SCHEDULES:
        modules, buffers, schedule = ones(name, torch.bfloat16)
        attach_schedule(schedule)
        inputs = torch.tensor([[256.0], [1], [1], [1]], dtype=torch.bfloat16)  # in bf16 they add up to 256
        run(schedule.step, name, inputs, inputs)
        assert [buffers.full_grad(module.weight) for module in modules] == [259 / 4] * len(modules), name


def test_hand_added_weight_gradients_accumulate_in_fp32(ranks):
    ranks(2, without_replicas)


def as_without_buffers():
    """What comes before a schedule is divided too, and what comes after is not."""
    inputs = torch.ones(MICROBATCHES, 1)
    for name in ("GPipe", "InterleavedZeroBubble"):
        found = []
        for has_buffers in (False, True):
            modules, buffers, schedule = ones(name)
            attach_schedule(schedule)
            if not has_buffers:
                buffers.close()
            weight = modules[0].weight
            weight.grad = torch.tensor([16.0])
            (weight * 32).sum().backward()
            run(schedule.step, name, inputs, inputs)
            run(schedule.step, name, inputs, inputs)
            (weight * 100).sum().backward()
            found.append((buffers.full_grad(weight) if has_buffers else weight.grad).item())
        assert found == [104.25] * 2, name


def test_gradients_from_outside_the_schedule_are_treated_as_torch_treats_them(ranks):
    ranks(2, as_without_buffers)


class Twice(Times):
    def forward(self, x):
        if x.requires_grad:  # on a later stage, torch's shape inference cannot pass a reentrant checkpoint
            return super().forward(super().forward(x))
        x = x.detach().requires_grad_()
        for _ in range(2):
            x = checkpoint(super().forward, x, use_reentrant=True)
        return x


def late_gradients():
    """They come after their bucket looked full: from reentrant checkpoints, the loss, or a `dw_builder`."""

    def add_by_hand():
        modules[0].weight.grad += torch.tensor([10.0])

    mesh, (place, replica) = mesh_of(pp=2, dp=2), divmod(dist.get_rank(), 2)
    inputs = torch.full([MICROBATCHES, 1], 1.0 + 2 * replica)
    for path in PATHS.values():
        for dw_builder, expected in ((None, 4), (lambda: add_by_hand, 14)):
            modules, outside = [Twice(torch.float32)], Times(torch.float32)
            buffers = GradBuffers(nn.ModuleList([outside, *modules]), mesh, bucket_bytes=1, **path)
            schedule = schedule_of("1F1B", modules, lambda x, _, f=outside: f(x).mean(), dw_builder)
            attach_schedule(schedule)
            for _ in range(2):
                run(schedule.step, "1F1B", inputs, inputs)
                assert_gradients(buffers, [modules[0].weight, outside.weight], [expected, 2 * place], 0)
                buffers.zero()
            buffers.close()


@pytest.mark.slow
def test_late_gradients_are_divided_too(ranks):
    ranks(4, late_gradients)


def listed_actions():
    inputs, name = torch.ones(MICROBATCHES, 1), "InterleavedZeroBubble"
    for form, expected in (("compute_only", 1), ("compute_comms", 1), ("no division", 4)):
        modules, buffers, source = ones(name)
        if form == "no division":
            for actions in source.pipeline_order_with_comms.values():
                actions[:] = [a for a in actions if "REDUCE_GRAD" not in a.computation_type.name]
        form = form.replace("no division", "compute_comms")
        schedule = schedules._PipelineScheduleRuntime(source._stages, MICROBATCHES, loss_fn=source._loss_fn)
        attach_schedule(schedule)
        with tempfile.NamedTemporaryFile() as file:
            source._dump_csv(file.name, form)
            schedule._load_csv(file.name, form)
        run(schedule.step, name, inputs, inputs)
        assert [buffers.full_grad(module.weight) for module in modules] == [expected] * 2, form
        source._stages[0].scale_grads(4)  # as a user's own loop would
        assert buffers.full_grad(modules[0].weight) == expected / 4

    modules, buffers, schedule = ones(name)
    schedule.register_custom_function(schedules.REDUCE_GRAD, lambda action, ctx: None)
    attach_schedule(schedule)
    run(schedule.step, name, inputs, inputs)
    assert [buffers.full_grad(module.weight) for module in modules] == [4, 4]


def test_schedules_from_a_csv_and_with_custom_actions(ranks):
    ranks(2, listed_actions)


def test_only_a_schedule_can_be_attached():
    with pytest.raises(GradkitError, match="takes a schedule"):
        attach_schedule(nn.Linear(1, 1))
