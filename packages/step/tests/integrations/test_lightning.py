"""ComposedStrategy against Lightning's own DDP: the same module and flags must give the same run."""

import logging
import sys
from itertools import pairwise

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.optim import lr_scheduler
from torch.utils.checkpoint import checkpoint

lightning = pytest.importorskip("lightning")

from lightning.pytorch.callbacks import BaseFinetuning, ModelCheckpoint  # noqa: E402
from lightning.pytorch.plugins import MixedPrecision  # noqa: E402
from lightning.pytorch.plugins.environments import LightningEnvironment  # noqa: E402
from lightning.pytorch.strategies import DDPStrategy  # noqa: E402
from lightning.pytorch.utilities import grad_norm as lightnings_grad_norm  # noqa: E402

from gradkit.core import GradkitError  # noqa: E402
from gradkit.norms import grad_norm  # noqa: E402
from gradkit.step import ComposedOptimizer, SkipNonFinite, TokenMean, compose  # noqa: E402
from gradkit.step.lightning import ComposedStrategy  # noqa: E402
from testing.collectives import over_sockets, record_collectives  # noqa: E402
from testing.fp16 import OVERFLOWING_SCALE  # noqa: E402
from testing.stores import with_nccl_alone  # noqa: E402

MAX_NORM = 0.3


class AlreadyStarted(LightningEnvironment):
    creates_processes_externally = True

    def local_rank(self):
        return dist.get_rank()


class Regression(lightning.LightningModule):
    def __init__(self, make_optimizer=None):
        super().__init__()
        torch.manual_seed(0)
        self.net = nn.Sequential(nn.Linear(5, 9, bias=False), nn.BatchNorm1d(9), nn.Tanh(), nn.Linear(9, 3))
        self.net[3].bias.requires_grad_(False)
        self.make_optimizer, self.norms = make_optimizer, []

    def train_dataloader(self):
        data = torch.randn(56, 8, generator=torch.Generator().manual_seed(1))
        return torch.utils.data.DataLoader(data, batch_size=4)

    def training_step(self, batch):
        return (self.net(batch[:, :5]) - 3 * batch[:, 5:]).square().mean()

    def configure_optimizers(self):
        groups = [
            {"params": [p for p in self.parameters() if p.dim() == 2]},
            {"params": [p for p in self.parameters() if p.dim() == 1], "weight_decay": 0.0, "lr": 0.02},
        ]
        # A large eps, or Adam would hide the gradient's scale.
        optimizer = (self.make_optimizer or torch.optim.AdamW)(groups, lr=0.05, eps=0.1, weight_decay=0.1)
        phases = [
            lr_scheduler.LinearLR(optimizer, 0.5, total_iters=2),
            lr_scheduler.StepLR(optimizer, 1, 0.8),
        ]
        scheduler = lr_scheduler.SequentialLR(optimizer, phases, [2])
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]

    def on_before_optimizer_step(self, optimizer):
        if not isinstance(self.trainer.strategy, ComposedStrategy):
            gradients = [p.grad.double().flatten() for p in self.parameters() if p.requires_grad]
            self.norms.append(torch.cat(gradients).norm().item())

    def on_train_batch_end(self, *_):
        if (
            isinstance(self.trainer.strategy, ComposedStrategy)
            and not self.trainer.fit_loop._should_accumulate()
        ):
            self.norms.append(self.trainer.callback_metrics["gradkit/grad_norm"].item())


def build(strategy, **flags):
    logging.getLogger("lightning.pytorch.utilities.rank_zero").setLevel(logging.ERROR)
    strategy.cluster_environment = AlreadyStarted()
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    usual = {"max_epochs": 2, "accumulate_grad_batches": 3, "gradient_clip_val": MAX_NORM}
    flags = {"enable_checkpointing": False, **quiet, **usual, **flags}
    return lightning.Trainer(accelerator="cpu", devices=dist.get_world_size(), strategy=strategy, **flags)


def run(strategy, module=None, resume=None, **flags):
    module = module or Regression()
    build(strategy, **flags).fit(module, ckpt_path=resume)
    state = {name: value.clone() for name, value in module.state_dict().items()}
    return {"norms": torch.tensor(module.norms), **state}


def assert_close(ours, theirs):
    torch.testing.assert_close(ours, theirs, rtol=2e-5, atol=2e-6)


def assert_equal(ours, theirs):
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


def follows_ddp():
    clipped, unclipped = run(DDPStrategy()), run(DDPStrategy(), gradient_clip_val=None)
    by_value = run(DDPStrategy(), gradient_clip_algorithm="value")
    assert (clipped["norms"] > MAX_NORM).all()
    for other in (clipped, by_value):
        assert (other["net.3.weight"] - unclipped["net.3.weight"]).abs().max() > 1e-3
    for zero_stage in (0, 1, 2):
        ours = run(ComposedStrategy(zero_stage=zero_stage))
        assert_close(ours, clipped)
    assert_close(run(ComposedStrategy(zero_stage=1), gradient_clip_val=None), unclipped)
    assert_close(run(ComposedStrategy(zero_stage=1), gradient_clip_algorithm="value"), by_value)
    assert_close(run(ComposedStrategy(zero_stage=1), Regression(ComposedOptimizer)), clipped)
    adagrad = run(ComposedStrategy(zero_stage=1), Regression(adagrad_with_state))
    assert_close(adagrad, run(DDPStrategy(), Regression(adagrad_with_state)))
    mixed = run(ComposedStrategy(zero_stage=1), precision="bf16-mixed", max_epochs=1)
    torch.testing.assert_close(
        mixed, run(DDPStrategy(), precision="bf16-mixed", max_epochs=1), rtol=0, atol=1e-3
    )
    return ours


def adagrad_with_state(groups, **options):
    return torch.optim.Adagrad(groups, initial_accumulator_value=0.5, **options)


@pytest.mark.parametrize("size", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_it_follows_ddp(ranks, size):
    first, *others = ranks(size, follows_ddp)
    for other in others:
        assert_equal(
            *({name: each[name] for name in each if "running" not in name} for each in (other, first))
        )


def resumes(folder):
    def saving(strategy, name, **flags):
        callback = ModelCheckpoint(folder / name, "{epoch}", save_top_k=-1)
        whole = run(strategy, enable_checkpointing=True, callbacks=[callback], **flags)
        return {**whole, "norms": whole["norms"][3:]}, folder / name / "epoch=0.ckpt"

    def sharded():
        return ComposedStrategy(zero_stage=2, stages=[SkipNonFinite()])

    for precision in ("bf16-true", "32-true"):
        whole, saved = saving(sharded(), precision, precision=precision)
        assert_equal(run(sharded(), resume=saved, precision=precision), whole)
    assert_close(run(DDPStrategy(), resume=saved), whole)
    formats = {"zero_stage": 1, "master_dtype": torch.int8, "moment_dtype": torch.int8}
    narrow, file = saving(ComposedStrategy(**formats), "narrow", precision="bf16-true")
    assert_equal(run(ComposedStrategy(**formats), resume=file, precision="bf16-true"), narrow)
    assert torch.load(file)["optimizer_states"][0]["state"][0]["exp_avg"].dtype == torch.int8
    assert_close(run(sharded(), resume=saving(DDPStrategy(), "plain")[1]), whole)

    trainer = build(sharded(), max_epochs=1)
    trainer.fit(Regression())
    trainer.save_checkpoint(folder / "after_fit.ckpt")
    after_fit, during = (
        torch.load(path)["optimizer_states"][0] for path in (folder / "after_fit.ckpt", saved)
    )
    assert_equal(after_fit["state"], during["state"])


def resumes_alone(saved):
    ours = run(ComposedStrategy(stages=[SkipNonFinite()]), resume=saved)
    assert_close(ours, run(DDPStrategy(), resume=saved))


@pytest.mark.slow
def test_a_resumed_run_equals_an_undisturbed_one(ranks, tmp_path):
    ranks(2, resumes, tmp_path)
    ranks(1, resumes_alone, tmp_path / "32-true/epoch=0.ckpt")


@over_sockets()
def traffic_and_state():
    class Counting(Regression):
        def backward(self, loss):
            counts.append(len(calls))
            loss.backward()

    counts, trainer = [], build(ComposedStrategy(zero_stage=1), max_epochs=1)
    with record_collectives() as calls:
        trainer.fit(Counting())
    # Lightning itself broadcasts one number with each batch, to pass on a SIGTERM.
    sent = [any(call.sent > 8 for call in calls[a:b]) for a, b in pairwise([*counts, len(calls)])]
    return sent, sum(state["exp_avg"].numel() for state in trainer.optimizers[0].state.values() if state)


@pytest.mark.slow
def test_only_the_last_microbatch_communicates_and_the_state_is_sharded(ranks):
    (sent, first), (_, second) = ranks(2, traffic_and_state)
    assert sent == [False, False, True, False, False, True, True]
    assert first + second == sum(p.numel() for p in Regression().parameters() if p.requires_grad)
    assert min(first, second) > 0


def accumulates_in_fp32():
    class Ones(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.weight = nn.Parameter(torch.zeros(()))

        def training_step(self, batch):
            return self.weight.float() * 300

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=1.0)

    def weight(strategy):
        module, flags = Ones(), {"max_epochs": 1, "gradient_clip_val": None, "precision": "bf16-true"}
        build(strategy, accumulate_grad_batches=300, **flags).fit(module, range(300))
        return module.weight.item()

    return weight(DDPStrategy()), weight(ComposedStrategy())


def test_bf16_gradients_accumulate_in_fp32(ranks):
    assert ranks(1, accumulates_in_fp32) == [(-256, -300)]


def own_hooks_work():
    class Hooked(Regression):
        def on_before_optimizer_step(self, optimizer):
            measured.append([grad_norm(self), lightnings_grad_norm(self, 2)["grad_2.0_norm_total"]])

        def configure_gradient_clipping(self, optimizer, **_):
            self.clip_gradients(optimizer, MAX_NORM, "norm")

    class WithTorchsClip(Regression):
        def configure_gradient_clipping(self, optimizer, **_):
            self.norms.append(nn.utils.clip_grad_norm_(self.parameters(), MAX_NORM).item())

        def on_train_batch_end(self, *_):
            pass

    measured, plain = [], run(DDPStrategy())
    for module in (Hooked(), WithTorchsClip()):
        assert_close(run(ComposedStrategy(zero_stage=1), module, gradient_clip_val=None), plain)
    assert_close(torch.tensor(measured).T, plain["norms"].expand(2, -1))


@pytest.mark.slow
def test_a_module_may_measure_and_clip_in_its_own_hooks(ranks):
    ranks(2, own_hooks_work)


class Unmeasured(Regression):
    def on_before_optimizer_step(self, optimizer):
        pass

    def on_train_batch_end(self, *_):
        pass


def in_fp16():
    def scaled(strategy):
        scaler = torch.amp.GradScaler("cpu", init_scale=OVERFLOWING_SCALE, backoff_factor=0.125)
        plugins = [MixedPrecision("16-mixed", "cpu", scaler)]
        return run(strategy, Unmeasured(), plugins=plugins), scaler.get_scale()

    expected = scaled(DDPStrategy())
    assert 1 < expected[1] < OVERFLOWING_SCALE
    for zero_stage in (0, 1):
        torch.testing.assert_close(
            scaled(ComposedStrategy(zero_stage=zero_stage)), expected, rtol=0, atol=3e-4
        )


@pytest.mark.slow
def test_fp16_skips_and_trains_as_under_ddp(ranks):
    ranks(2, in_fp16)


def takes_turns():
    class ByHand(Unmeasured):
        def __init__(self):
            super().__init__()
            self.automatic_optimization = False

        def configure_optimizers(self):
            return [
                torch.optim.AdamW(half.parameters(), eps=0.1, lr=0.05)
                for half in (self.net[:2], self.net[2:])
            ]

        def training_step(self, batch):
            for optimizer in self.optimizers():
                with self.toggled_optimizer(optimizer):
                    self.manual_backward(super().training_step(batch))
                    self.clip_gradients(optimizer, MAX_NORM, "norm")
                    optimizer.step()
                    optimizer.zero_grad()

    flags = {"gradient_clip_val": None, "accumulate_grad_batches": 1, "max_epochs": 1}
    expected = run(DDPStrategy(find_unused_parameters=True), ByHand(), **flags)
    for zero_stage in (0, 1):
        assert_close(run(ComposedStrategy(zero_stage=zero_stage), ByHand(), **flags), expected)
    assert_close(run(ComposedStrategy(zero_stage=1, static_graph=True), ByHand(), **flags), expected)
    with pytest.raises(GradkitError, match="stages of its own"):
        run(ComposedStrategy(stages=[SkipNonFinite()]), ByHand(), **flags)


@pytest.mark.slow
def test_manual_optimization_with_two_optimizers_follows_ddp(ranks):
    ranks(2, takes_turns)


def with_requests(strategy, module=None, **flags):
    """Also returns whether the second half of the run has asked anything of the store."""

    class Counting(lightning.Callback):
        def on_train_batch_end(self, *_):
            counts.append(len(client.requests))

    counts, callbacks = [], [Counting(), *flags.pop("callbacks", ())]
    with with_nccl_alone() as client:
        result = run(strategy, module, callbacks=callbacks, **flags)
    return result, counts[-1] > counts[len(counts) // 2]


def with_static_graph(folder):
    def scaled():
        scaler = torch.amp.GradScaler("cpu", init_scale=OVERFLOWING_SCALE, backoff_factor=0.125)
        return {"plugins": [MixedPrecision("16-mixed", "cpu", scaler)]}

    # DDP's own static graph fails under no_sync, with which an epoch here ends on a shorter step.
    expected, in_fp16 = run(DDPStrategy()), run(DDPStrategy(), Unmeasured(), **scaled())
    for zero_stage, options in enumerate(
        [{"static_graph": True}, {"buffer_options": {"static_graph": True}}] * 2
    ):
        saving = {"enable_checkpointing": True, "callbacks": [ModelCheckpoint(folder, every_n_train_steps=2)]}
        ours, has_asked = with_requests(ComposedStrategy(zero_stage=min(zero_stage, 2), **options), **saving)
        assert_close(ours, expected)
        assert not has_asked
    ours = run(ComposedStrategy(zero_stage=1, static_graph=True), Unmeasured(), **scaled())
    torch.testing.assert_close(ours, in_fp16, rtol=0, atol=3e-4)
    assert with_requests(ComposedStrategy(static_graph=True, buffer_options={"static_graph": False}))[1]


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Checkpoint directory")
def test_with_static_graph_it_follows_ddp_and_leaves_the_store_alone(ranks, tmp_path):
    ranks(2, with_static_graph, tmp_path)


def with_what_only_ddps_static_graph_allows():
    class OwnParameters(Unmeasured):
        def training_step(self, batch):
            return (
                super().training_step(batch)
                if self.global_rank
                else self.net[0](batch[:, :5]).square().mean()
            )

    class LateGradients(Unmeasured):
        def training_step(self, batch):
            hidden = self.net[:3](batch[:, :5])
            outputs = [checkpoint(self.net[3], hidden * factor, use_reentrant=True) for factor in (1, 2)]
            return (sum(outputs) - batch[:, 5:]).square().mean()

        def on_before_optimizer_step(self, optimizer):
            if self.global_rank == 0 and self.global_step > 4:
                self.norms.append(self.net[3].weight.grad.norm().item())

    class TakesTurns(Unmeasured):
        """Its ranks change together, once the first steps are over."""

        def training_step(self, batch):
            is_early = self.global_step < 4
            return super().training_step(batch) if is_early else self.net[0](batch[:, :5]).square().mean()

    flags = {"accumulate_grad_batches": 1, "max_epochs": 1}
    for kind, ddp in [
        (OwnParameters, {"static_graph": True}),
        (LateGradients, {"static_graph": True}),
        (TakesTurns, {"find_unused_parameters": True}),
    ]:
        ours, has_asked = with_requests(
            ComposedStrategy(static_graph=True, bucket_cap_mb=1e-4), kind(), **flags
        )
        assert_close(ours, run(DDPStrategy(**ddp), kind(), **flags))
        assert has_asked == (kind is not TakesTurns)


@pytest.mark.slow
def test_ddps_static_graph_keeps_the_exchange_where_the_ranks_need_it(ranks):
    ranks(2, with_what_only_ddps_static_graph_allows)


def trains_again():
    class KeepsItsOptimizer(Regression):
        def __init__(self):
            super().__init__()
            self.kept = torch.optim.SGD(self.parameters(), lr=0.1, momentum=0.9)

        def configure_optimizers(self):
            return self.kept

        def on_train_epoch_end(self):
            self.kept.param_groups[0]["lr"] /= 2

    def three_runs(make_strategy):
        module = KeepsItsOptimizer()
        run(make_strategy(), module)
        run(make_strategy(), module)
        module.kept = torch.optim.SGD(module.parameters(), lr=0.1)
        return run(DDPStrategy(), module)

    assert_close(three_runs(lambda: ComposedStrategy(zero_stage=1)), three_runs(DDPStrategy))


@pytest.mark.slow
def test_training_goes_on_with_this_strategy_or_a_plain_one(ranks):
    ranks(2, trains_again)


def refuses():
    ignoring = Regression()
    ignoring._ddp_params_and_buffers_to_ignore = ["net.0.weight"]

    class Thaw(BaseFinetuning):
        def freeze_before_training(self, module):
            self.freeze(module.net[0])

        def finetune_function(self, module, epoch, optimizer):
            self.make_trainable(module.net[0])

    for module, flags, message in [
        (ignoring, {}, "net.0.weight"),
        (Regression(), {"callbacks": [Thaw()]}, "was frozen"),
    ]:
        with pytest.raises(GradkitError, match=message):
            run(ComposedStrategy(), module, **flags)
        module.training_step(torch.randn(4, 8)).backward()
        assert module.net[3].weight.grad is not None  # the failed run released the model


def test_a_run_that_cannot_be_honoured_is_refused(ranks):
    ranks(1, refuses)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"ddp_comm_hook": print}, "ddp_comm_hook"),
        ({"process_group": object()}, "process_group"),
        ({"stages": [TokenMean()]}, "TokenMean needs"),
        ({"buffer_options": {"overlap_gather": True}}, "overlap_gather"),
    ],
)
def test_bad_arguments_are_refused(options, message):
    with pytest.raises(GradkitError, match=message):
        ComposedStrategy(**options)


def test_a_missing_lightning_names_the_extra(monkeypatch):
    monkeypatch.delitem(sys.modules, "gradkit.step.lightning")
    monkeypatch.setitem(sys.modules, "lightning.pytorch", None)
    with pytest.raises(ImportError, match=r"gradkit\[lightning\]"):
        __import__("gradkit.step.lightning")


class Sharding(Regression):
    def configure_optimizers(self):
        return compose(self, torch.optim.AdamW(self.parameters()), zero_stage=1)


def saves_under_lightnings_ddp(path):
    trainer = build(DDPStrategy(), max_epochs=1)
    trainer.fit(Sharding())
    trainer.save_checkpoint(path)


@pytest.mark.slow
def test_lightnings_own_strategy_saves_the_whole_state(ranks, tmp_path):
    ranks(2, saves_under_lightnings_ddp, tmp_path / "last.ckpt")
    (saved,) = torch.load(tmp_path / "last.ckpt")["optimizer_states"]
    assert [tuple(state["exp_avg"].shape) for state in saved["state"].values()] == [
        (9, 5),
        (9,),
        (9,),
        (3, 9),
    ]
