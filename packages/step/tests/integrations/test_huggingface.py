"""ComposedTrainer against the plain Trainer: the same arguments must give the same run."""

import os
import sys
from contextlib import contextmanager
from itertools import pairwise
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor

transformers = pytest.importorskip("transformers")
accelerate = pytest.importorskip("accelerate")

from transformers import Seq2SeqTrainer, Trainer, TrainerCallback  # noqa: E402

from gradkit.core import GradkitError  # noqa: E402
from gradkit.kernels import use_backend  # noqa: E402
from gradkit.step import ComposedOptimizer, FusedAdamW, LossScale, SkipNonFinite, compose  # noqa: E402
from gradkit.step.huggingface import ComposedTrainer  # noqa: E402
from testing import checkpoints  # noqa: E402
from testing.collectives import record_collectives  # noqa: E402
from testing.fp16 import with_fp16_on_cpus  # noqa: E402
from testing.language_models import tiny_llama  # noqa: E402
from testing.layouts import device_mesh  # noqa: E402
from testing.stores import with_nccl_alone  # noqa: E402

MAX_NORM = 0.5
ARGUMENTS = {
    "use_cpu": True,
    "per_device_train_batch_size": 2,
    "gradient_accumulation_steps": 3,  # an epoch ends on a shorter step
    "max_steps": 6,
    "learning_rate": 1e-2,
    "adam_epsilon": 1e-2,  # large, or Adam would hide the gradient's scale
    "weight_decay": 0.1,
    "lr_scheduler_type": "cosine",
    "warmup_steps": 2,
    "max_grad_norm": MAX_NORM,
    "logging_steps": 1,
    "save_strategy": "no",
    "disable_tqdm": True,
    "report_to": [],
}
SAVING = {"save_strategy": "steps", "save_steps": 3}


@contextmanager
def launched():
    """The environment of torchrun, and no state left over for the next test."""
    variables = {"OMP_NUM_THREADS": "1", "MASTER_ADDR": "127.0.0.1"}
    if dist.is_initialized():
        rank, size = str(dist.get_rank()), str(dist.get_world_size())
        variables.update(RANK=rank, LOCAL_RANK=rank, WORLD_SIZE=size, LOCAL_WORLD_SIZE=size)
    # The Trainer collects all garbage at the start of each run, which takes longer than these runs.
    with mock.patch.dict(os.environ, variables), mock.patch("gc.collect"):
        try:
            yield
        finally:
            accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
            accelerate.state.GradientState._reset_state()


@pytest.fixture(autouse=True)
def _launched():
    with launched():
        yield


def texts():
    """Of unequal lengths, so that a mean of means differs from the mean over tokens."""
    tokens = torch.randint(31, (28, 8), generator=torch.Generator().manual_seed(1))
    return [
        {"input_ids": row, "labels": row.masked_fill(torch.arange(8) > 1 + index % 7, -100)}
        for index, row in enumerate(tokens)
    ]


def build(kind, folder, arguments=None, *, model=None, **options):
    given = transformers.Seq2SeqTrainingArguments(str(folder), **{**ARGUMENTS, **(arguments or {})})
    trainer = kind(model or tiny_llama(), given, train_dataset=texts(), **options)
    trainer.remove_callback(transformers.PrinterCallback)
    return trainer


def run(*args, resume=None, **kwargs):
    return outcome(build(*args, **kwargs), resume)


def outcome(trainer, resume=None):
    trainer.train(resume and str(resume))
    if dist.is_initialized():
        dist.barrier()  # the first rank may still be saving
    steps = [entry for entry in trainer.state.log_history if "grad_norm" in entry]
    logs = {
        key: torch.tensor([step[key] for step in steps]) for key in ("grad_norm", "loss", "learning_rate")
    }
    return logs | {name: checkpoints.whole(own) for name, own in trainer.model.state_dict().items()}


def assert_close(ours, theirs):
    torch.testing.assert_close(ours, theirs, rtol=2e-5, atol=2e-6)


def assert_equal(ours, theirs):
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


def follows_the_plain_trainer(folder):
    with launched():
        clipped, unclipped = run(Trainer, folder), run(Trainer, folder, {"max_grad_norm": 0.0})
        assert (clipped["grad_norm"] > MAX_NORM).all()
        assert (clipped["lm_head.weight"] - unclipped["lm_head.weight"]).abs().max() > 1e-3
        for zero_stage in (0, 1, 2):
            assert_close(run(ComposedTrainer, folder, zero_stage=zero_stage), clipped)
        assert_close(run(ComposedTrainer, folder, {"max_grad_norm": 0.0}, zero_stage=1), unclipped)
        adafactor, whole = {"optim": "adafactor", "max_steps": 2}, {"split": "tensors"}
        by_tensors = run(ComposedTrainer, folder, adafactor, zero_stage=1, buffer_options=whole)
        assert_close(by_tensors, run(Trainer, folder, adafactor))
        other = {"optim": "sgd", "average_tokens_across_devices": False}
        renamed = hasattr(transformers.TrainingArguments, "activation_checkpointing")
        other["activation_checkpointing" if renamed else "gradient_checkpointing"] = True
        ours = run(ComposedTrainer, folder, other, zero_stage=1)
        assert_close(ours, run(Trainer, folder, other))
        return ours


def test_one_process_follows_the_plain_trainer(tmp_path):
    follows_the_plain_trainer(tmp_path)


@pytest.mark.slow
def test_two_ranks_follow_the_plain_trainer(ranks, tmp_path):
    assert_equal(*ranks(2, follows_the_plain_trainer, tmp_path))


def resumes(folder):
    with launched():
        for dtype in (torch.bfloat16, torch.float32):
            options = {"zero_stage": 2, "stages": [SkipNonFinite()]}
            whole = run(ComposedTrainer, folder / "ours", SAVING, model=tiny_llama(dtype), **options)
            saved = folder / "ours" / "checkpoint-3"
            assert_equal(
                run(ComposedTrainer, folder, model=tiny_llama(dtype), resume=saved, **options), whole
            )
        assert_close(run(Trainer, folder, resume=saved), whole)
        run(Trainer, folder / "plain", SAVING)
        assert_close(run(ComposedTrainer, folder, resume=folder / "plain/checkpoint-3", zero_stage=1), whole)
        return whole


@pytest.mark.slow
def test_a_resumed_run_equals_an_undisturbed_one(ranks, tmp_path):
    whole, _ = ranks(2, resumes, tmp_path)
    alone = build(ComposedTrainer, tmp_path, {"per_device_train_batch_size": 4}, stages=[SkipNonFinite()])
    assert_close(outcome(alone, tmp_path / "ours/checkpoint-3"), whole)


def resumes_with_narrow_state(folder):
    with launched():
        options = {"zero_stage": 1, "master_dtype": torch.int8, "moment_dtype": torch.int8}
        whole = run(ComposedTrainer, folder / "ours", SAVING, model=tiny_llama(torch.bfloat16), **options)
        saved = folder / "ours" / "checkpoint-3"
        assert_equal(
            run(ComposedTrainer, folder, model=tiny_llama(torch.bfloat16), resume=saved, **options), whole
        )
        state = torch.load(saved / "optimizer.pt")["state"][0]
        assert (state["master.int8"].dtype, state["exp_avg"].dtype) == (torch.int8, torch.int8)
        wide = run(ComposedTrainer, folder, model=tiny_llama(torch.bfloat16), resume=saved)
        torch.testing.assert_close(wide["loss"], whole["loss"], rtol=2e-3, atol=0)


@pytest.mark.slow
def test_narrow_state_resumes_in_its_own_format_or_another(ranks, tmp_path):
    ranks(2, resumes_with_narrow_state, tmp_path)


def test_formats_reach_a_fused_adamw_and_are_refused_where_they_could_not(tmp_path):
    def given(kind):
        model = tiny_llama()
        optimizers = kind(model.parameters()), None
        return build(
            ComposedTrainer,
            tmp_path,
            {"max_steps": 1},
            model=model,
            optimizers=optimizers,
            moment_dtype=torch.bfloat16,
        )

    with use_backend("reference"):
        (trainer := given(FusedAdamW)).train()
    assert {own["exp_avg"].dtype for own in trainer.optimizer.state.values()} == {torch.bfloat16}
    for kind in (ComposedOptimizer, torch.optim.RMSprop):
        with pytest.raises(GradkitError, match="moment_dtype"):
            given(kind).train()


def in_fp16_with_a_callback(folder):
    class Measuring(TrainerCallback):
        def on_pre_optimizer_step(self, *_, model, **__):
            seen.append(torch.cat([p.grad.flatten() for p in model.parameters()]).norm().nan_to_num(-1, -1))

    results = []
    for kind, options in ((Trainer, {}), (ComposedTrainer, {}), (ComposedTrainer, {"zero_stage": 1})):
        with launched():
            trainer, seen = build(kind, folder, callbacks=[Measuring()], **options), []
            with_fp16_on_cpus(trainer.accelerator)
            result = outcome(trainer)
            result["grad_norm"].nan_to_num_(-1, -1)
            results.append(
                result | {"seen": torch.stack(seen), "scale": trainer.accelerator.scaler.get_scale()}
            )
    assert_close(results[0]["seen"][[0, -1]], torch.tensor([-1, MAX_NORM]))
    torch.testing.assert_close(results[1:], results[:1] * 2, rtol=2e-3, atol=2e-4)


@pytest.mark.slow
def test_fp16_follows_the_plain_trainer_and_callbacks_see_the_gradients(ranks, tmp_path):
    ranks(2, in_fp16_with_a_callback, tmp_path)


def with_static_graph(folder):
    class Counting(TrainerCallback):
        def on_step_end(self, *_, **__):
            counts.append(len(client.requests))

    with launched():
        expected = run(Trainer, folder)
        for arguments, options in [({"ddp_static_graph": True}, {}), ({}, {"static_graph": True})]:
            counts, ours = [], {"zero_stage": 1, "buffer_options": options, "callbacks": [Counting()]}
            with with_nccl_alone() as client:
                assert_close(run(ComposedTrainer, folder, arguments | SAVING, **ours), expected)
            assert counts[1] == counts[-1] > 0


@pytest.mark.slow
def test_with_static_graph_it_follows_the_plain_trainer_and_leaves_the_store_alone(ranks, tmp_path):
    ranks(2, with_static_graph, tmp_path)


def traffic_and_state(folder):
    counts = []

    class Counting(ComposedTrainer):
        def training_step(self, *args):
            counts.append(len(calls))
            return super().training_step(*args)

    with launched():
        trainer = build(Counting, folder, {"max_steps": 2, "ddp_broadcast_buffers": False}, zero_stage=1)
        with record_collectives() as calls:
            trainer.train()
        held = sum(state["exp_avg"].numel() for state in trainer.optimizer.state.values() if state)
        with pytest.raises(GradkitError, match="enable_jit_checkpoint"), mock.patch("signal.signal"):
            build(ComposedTrainer, folder, {"enable_jit_checkpoint": True}, zero_stage=1)
        return [after > before for before, after in pairwise([*counts, len(calls)])], held


@pytest.mark.slow
def test_only_the_last_microbatch_communicates_and_the_state_is_sharded(ranks, tmp_path):
    (sent, first), (_, second) = ranks(2, traffic_and_state, tmp_path)
    assert sent == [False, False, True] * 2
    assert first + second == tiny_llama().num_parameters()
    assert min(first, second) > 0


def trains_again(folder):
    def three_runs(kind, **options):
        trainer = build(kind, folder, {"max_steps": 3}, **options)
        trainer.train()
        return outcome(trainer), run(Trainer, folder, {"max_steps": 3}, model=trainer.model)

    with launched():
        assert_close(three_runs(ComposedTrainer, zero_stage=1), three_runs(Trainer))


@pytest.mark.slow
def test_training_goes_on_with_this_trainer_or_a_plain_one(ranks, tmp_path):
    ranks(2, trains_again, tmp_path)


def test_bf16_gradients_accumulate_in_fp32(tmp_path):
    class Ones(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.zeros((), dtype=torch.bfloat16))

        def forward(self, x):
            return {"loss": self.weight.float() * 300}

    def norm(kind):
        changes = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 300, "max_steps": 1}
        trainer = build(kind, tmp_path, changes, model=Ones())
        trainer.train_dataset = [{"x": 0}] * 300
        return outcome(trainer)["grad_norm"].item()

    assert (norm(Trainer), norm(ComposedTrainer)) == (256, 300)


def test_autocast_stays_on(tmp_path):
    trainer, seen = build(ComposedTrainer, tmp_path, {"bf16": True, "max_steps": 1}), set()
    trainer.model.lm_head.register_forward_hook(lambda _, __, output: seen.add(output.dtype))
    trainer.train()
    assert seen == {torch.bfloat16}
    assert type(trainer.optimizer.optimizer) is ComposedOptimizer


def test_own_optimizers_schedulers_and_trainer_classes_are_kept(tmp_path):
    class Both(ComposedTrainer, Seq2SeqTrainer):
        pass

    def with_own(kind, make):
        model = tiny_llama()
        optimizer = make(model.parameters())
        scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 2)
        return run(kind, tmp_path, model=model, optimizers=(optimizer, scheduler))

    options = {"lr": 0.01, "eps": 0.01, "amsgrad": True}
    plain = with_own(Seq2SeqTrainer, lambda parameters: torch.optim.AdamW(parameters, **options))
    assert_close(with_own(Both, lambda parameters: torch.optim.AdamW(parameters, **options)), plain)
    assert_close(
        with_own(Both, lambda parameters: ComposedOptimizer(parameters, FusedAdamW, **options)), plain
    )


def test_a_callback_can_drop_a_step(tmp_path):
    class Drop(TrainerCallback):
        def on_pre_optimizer_step(self, args, state, control, optimizer, **kwargs):
            if state.global_step == 1:
                optimizer.zero_grad()

    ours, plain = (
        run(kind, tmp_path, {"max_steps": 3}, callbacks=[Drop()]) for kind in (ComposedTrainer, Trainer)
    )
    assert_close(ours["lm_head.weight"], plain["lm_head.weight"])


def test_a_stage_skips_the_step(tmp_path):
    trainer = build(ComposedTrainer, tmp_path, {"max_steps": 2}, stages=[SkipNonFinite()])
    trainer.model.lm_head.weight.register_hook(lambda gradient: gradient * torch.inf)
    trainer.train()
    assert_equal(trainer.model.state_dict(), tiny_llama().state_dict())


def test_the_logs_hold_what_stages_report_and_count_the_skips(tmp_path):
    steps = iter(range(1, 7))

    def skips_some(grads):
        grads.report("number", step := next(steps))
        grads.skip_if(step in (1, 2, 5))

    trainer = build(ComposedTrainer, tmp_path, {"logging_steps": 3}, stages=[skips_some])
    trainer.train()
    logs = [entry for entry in trainer.state.log_history if "loss" in entry]
    assert [(entry["gradkit/number"], entry["gradkit/skipped"]) for entry in logs] == [(3, 2), (6, 1)]


@contextmanager
def fsdp_on_cpus():
    """Accelerate shards only on accelerators. All that follows that one test runs on CPUs too."""
    kinds = accelerate.state.DistributedType
    as_gpus = SimpleNamespace(**{**kinds.__members__, "MULTI_GPU": kinds.MULTI_CPU})
    with launched(), mock.patch.object(accelerate.state, "DistributedType", as_gpus):
        yield


FSDP2 = {"fsdp": True, "fsdp_config": {"version": 2}}


def over_fsdp2(folder):
    with launched():
        expected = run(Trainer, folder)
    for state_dict_type in ("FULL_STATE_DICT", "SHARDED_STATE_DICT"):
        arguments = {"fsdp": True, "fsdp_config": {"version": 2, "state_dict_type": state_dict_type}}
        saved, stages = folder / state_dict_type, [SkipNonFinite()]
        with fsdp_on_cpus():
            trainer = build(ComposedTrainer, saved, arguments | SAVING, stages=stages)
            assert_close(ours := outcome(trainer), expected)
            assert type(trainer.optimizer.optimizer) is ComposedOptimizer
            assert all(isinstance(weight, DTensor) for weight in trainer.model.parameters())
        with fsdp_on_cpus():
            resumed = run(ComposedTrainer, folder, arguments, resume=saved / "checkpoint-3", stages=stages)
            assert_equal(resumed, ours)

    with launched():
        model = fully_shard(tiny_llama(), mesh=device_mesh(dp=2))
        assert_close(run(ComposedTrainer, folder, model=model), expected)
        with pytest.raises(GradkitError, match="cannot save a model that you sharded"):
            build(ComposedTrainer, folder, SAVING, model=model)
        with pytest.raises(GradkitError, match="FSDP2 already shards"):
            run(ComposedTrainer, folder, model=model, zero_stage=1)


@pytest.mark.slow
def test_over_fsdp2_it_follows_the_plain_trainer_and_resumes(ranks, tmp_path):
    ranks(2, over_fsdp2, tmp_path)


def with_lora(kind, folder, arguments=None, **options):
    import peft

    model = peft.get_peft_model(tiny_llama(), peft.LoraConfig(r=2, target_modules="all-linear"))
    return run(kind, folder, {"max_grad_norm": 0.1, **(arguments or {})}, model=model, **options)


def fine_tunes_with_lora(folder):
    with launched():
        expected = with_lora(Trainer, folder)
        assert (expected["grad_norm"] > 0.1).all()
        assert_close(ours := with_lora(ComposedTrainer, folder, SAVING, zero_stage=1), expected)
        assert_equal(with_lora(ComposedTrainer, folder, zero_stage=1, resume=folder / "checkpoint-3"), ours)
    with fsdp_on_cpus():
        assert_close(with_lora(ComposedTrainer, folder, FSDP2), expected)


@pytest.mark.slow
def test_pefts_lora_follows_the_plain_trainer_under_zero_and_fsdp2(ranks, tmp_path):
    pytest.importorskip("peft")
    ranks(2, fine_tunes_with_lora, tmp_path)


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        ({}, {"zero_stage": 3}, "zero_stage must be"),
        ({}, {"stages": [LossScale()]}, "LossScale needs"),
        ({}, {"buffer_options": {"average": False}}, r"Remove \['average'\]"),
    ],
)
def test_bad_arguments_are_refused(tmp_path, arguments, options, message):
    with pytest.raises(GradkitError, match=message):
        build(ComposedTrainer, tmp_path, arguments, **options)


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [("deepspeed", "zero.json", "DeepSpeed"), ("fsdp", True, "FSDP"), ("_n_gpu", 2, "torchrun")],
)
def test_other_kinds_of_parallelism_are_refused(tmp_path, name, value, message):
    trainer = build(ComposedTrainer, tmp_path)
    setattr(trainer.args, name, value)  # afterwards, since these cannot be set up without a GPU
    with pytest.raises(GradkitError, match=message):
        trainer.train()


def test_an_optimizer_that_is_swapped_in_is_refused(tmp_path):
    class Swap(TrainerCallback):
        def on_train_begin(self, *args, model, **kwargs):
            trainer.optimizer = torch.optim.SGD(model.parameters())

    trainer = build(ComposedTrainer, tmp_path, callbacks=[Swap()])
    with pytest.raises(GradkitError, match="replaced by a SGD"):
        trainer.train()
    trainer.model(torch.ones(1, 2, dtype=torch.long)).logits.sum().backward()
    assert trainer.model.lm_head.weight.grad is not None  # the failed run released the model


def test_a_missing_or_unfit_transformers_names_the_extra(monkeypatch):
    monkeypatch.delitem(sys.modules, "gradkit.step.huggingface")
    monkeypatch.delattr(Trainer, "_clip_grad_norm")
    with pytest.raises(ImportError, match=r"_clip_grad_norm.*gradkit\[hf\]"):
        __import__("gradkit.step.huggingface")
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(ImportError, match=r"needs transformers.*gradkit\[hf\]"):
        __import__("gradkit.step.huggingface")


def test_the_schedule_waits_when_a_stage_skips(tmp_path):
    plain, plan = run(Trainer, tmp_path)["learning_rate"], [False, True, False, False, False, False]
    ours = run(ComposedTrainer, tmp_path, stages=[lambda grads: grads.skip_if(plan.pop(0))])
    assert_equal(ours["learning_rate"], plain[[0, 1, 1, 2, 3, 4]])
    assert ours["grad_norm"].isfinite().all()


def saves_a_shard(folder):
    with launched():
        model = tiny_llama()
        optimizer = compose(model, torch.optim.AdamW(model.parameters()), zero_stage=1)
        trainer = build(Trainer, folder, {"max_steps": 1}, model=model, optimizers=(optimizer, None))
        trainer.train()
        if dist.get_rank() == 0:
            with pytest.raises(GradkitError, match=r"(?s)only one rank's shard.*ComposedTrainer"):
                trainer._save_optimizer_and_scheduler(str(folder))


@pytest.mark.slow
def test_the_plain_trainer_does_not_save_a_shard(ranks, tmp_path):
    ranks(2, saves_a_shard, tmp_path)
