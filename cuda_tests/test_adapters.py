"""The adapters in mixed precision, beside each framework's own DDP on NCCL."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn

pytestmark = pytest.mark.gpu

OVERFLOWING_SCALE = 2.0**19  # so that the first steps in fp16 are skipped
# Of how far the weights have moved. Sums differ in their order, and the next forward rounds that to 16 bits.
ALLOWED = {"fp16": 5e-3, "bf16": 3e-2}


def moves(model, start):
    return torch.cat(
        [(w.detach().cpu() - s).flatten() for w, s in zip(model.parameters(), start, strict=True)]
    )


def assert_alike(ours, theirs, precision):
    assert (ours["moves"] - theirs["moves"]).norm() <= ALLOWED[precision] * theirs["moves"].norm()
    assert theirs["moves"].norm() > 0.05
    assert ours["scale"] == theirs["scale"]
    assert precision == "bf16" or 0 < ours["scale"] < OVERFLOWING_SCALE


def with_trainer(folder, precision, resume=None, **options):
    import accelerate
    import transformers

    from gradkit.step.huggingface import ComposedTrainer
    from testing.language_models import tiny_llama

    arguments = transformers.TrainingArguments(
        str(folder),
        **{precision: True},
        per_device_train_batch_size=2,
        gradient_accumulation_steps=2,
        max_steps=8,
        save_steps=6,
        learning_rate=1e-2,
        adam_epsilon=1e-2,  # large, or Adam would hide the gradient's scale
        max_grad_norm=0.5,
        disable_tqdm=True,
        report_to=[],
    )
    tokens = torch.randint(31, (64, 8), generator=torch.Generator().manual_seed(1))
    texts, model = [{"input_ids": row, "labels": row} for row in tokens], tiny_llama()
    start = [weight.detach().clone() for weight in model.parameters()]
    kind = ComposedTrainer if options else transformers.Trainer
    trainer = kind(model, arguments, train_dataset=texts, **options)
    if scaler := trainer.accelerator.scaler:
        scaler.load_state_dict(scaler.state_dict() | {"scale": OVERFLOWING_SCALE})
    try:
        trainer.train(resume and str(resume))
    finally:
        accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
        accelerate.state.GradientState._reset_state()
    dist.barrier()
    return {"moves": moves(model, start), "scale": scaler and scaler.get_scale()}


def follows_the_trainer(folder, precision):
    with mock.patch("gc.collect"):  # the Trainer's collection takes longer than these runs
        theirs = with_trainer(folder / "plain", precision)
        for options in ({"zero_stage": 0}, {"zero_stage": 2, "buffer_options": {"static_graph": True}}):
            ours = with_trainer(folder / "ours", precision, **options)
            assert_alike(ours, theirs, precision)
        resumed = with_trainer(folder / "again", precision, folder / "ours/checkpoint-6", zero_stage=1)
    assert_alike(resumed, theirs, precision)


@pytest.mark.parametrize("precision", ALLOWED)
def test_composed_trainer(nccl_ranks, tmp_path, precision):
    pytest.importorskip("accelerate")
    nccl_ranks(2, follows_the_trainer, tmp_path, precision, timeout=600)


def regression():
    torch.manual_seed(0)
    layers = nn.Linear(5, 16), nn.LayerNorm(16), nn.Tanh(), nn.Linear(16, 3)
    data = torch.randn(96, 8, generator=torch.Generator().manual_seed(1))
    return nn.Sequential(*layers), torch.utils.data.DataLoader(data, batch_size=4)


def loss_of(model, batch):
    return (model(batch[:, :5]) - 3 * batch[:, 5:]).square().mean()


def with_lightning(precision, **options):
    import lightning
    from lightning.pytorch.plugins import MixedPrecision
    from lightning.pytorch.plugins.environments import LightningEnvironment
    from lightning.pytorch.strategies import DDPStrategy

    from gradkit.step.lightning import ComposedStrategy

    class AlreadyStarted(LightningEnvironment):
        creates_processes_externally = True

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = model

        def training_step(self, batch):
            return loss_of(self.net, batch)

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters(), lr=0.05, eps=0.1)

    model, loader = regression()
    start = [weight.detach().clone() for weight in model.parameters()]
    scaler = torch.amp.GradScaler(init_scale=OVERFLOWING_SCALE / 4) if precision == "fp16" else None
    lightning.Trainer(
        accelerator="cuda",
        devices=dist.get_world_size(),
        strategy=(ComposedStrategy if options else DDPStrategy)(
            cluster_environment=AlreadyStarted(), **options
        ),
        plugins=[MixedPrecision("16-mixed" if scaler else "bf16-mixed", "cuda", scaler)],
        max_epochs=2,
        accumulate_grad_batches=2,
        gradient_clip_val=0.3,
        barebones=True,
    ).fit(Module(), loader)
    return {"moves": moves(model, start), "scale": scaler and scaler.get_scale()}


def follows_lightning(precision):
    theirs = with_lightning(precision)
    for options in ({"zero_stage": 0}, {"zero_stage": 1, "static_graph": True}):
        assert_alike(with_lightning(precision, **options), theirs, precision)


@pytest.mark.parametrize("precision", ALLOWED)
def test_composed_strategy(nccl_ranks, precision):
    pytest.importorskip("lightning")
    if torch.cuda.device_count() < 2:
        pytest.skip("Lightning gives each rank a GPU of its own")
    nccl_ranks(2, follows_lightning, precision, timeout=600)


def with_accelerate(precision, **options):
    import accelerate

    from gradkit.step import compose

    model, loader = regression()
    start = [weight.detach().clone() for weight in model.parameters()]
    scaling = accelerate.utils.GradScalerKwargs(init_scale=OVERFLOWING_SCALE / 4)
    accelerator = accelerate.Accelerator(
        mixed_precision=precision, gradient_accumulation_steps=2, kwargs_handlers=[scaling]
    )
    try:
        adamw = torch.optim.AdamW(model.parameters(), lr=0.05, eps=0.1)
        wrapped, optimizer, loader = accelerator.prepare(model, adamw, loader)
        if options:
            optimizer = compose(wrapped, optimizer, **options)
        for batch in [*loader] * 2:
            with accelerator.accumulate(wrapped):
                accelerator.backward(loss_of(wrapped, batch))
                if accelerator.sync_gradients:
                    accelerator.clip_grad_norm_(wrapped.parameters(), 0.3)
                optimizer.step()
                optimizer.zero_grad()
    finally:
        accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
        accelerate.state.GradientState._reset_state()
    return {"moves": moves(model, start), "scale": accelerator.scaler and accelerator.scaler.get_scale()}


def follows_accelerate(precision):
    theirs = with_accelerate(precision)
    for zero_stage in (0, 1):
        assert_alike(with_accelerate(precision, zero_stage=zero_stage), theirs, precision)


@pytest.mark.parametrize("precision", ALLOWED)
def test_compose_under_accelerate(nccl_ranks, precision):
    pytest.importorskip("accelerate")
    nccl_ranks(2, follows_accelerate, precision, timeout=600)
