"""The same optimizers in the framework adapters, against the framework alone."""

import torch
from bitsandbytes import optim as bnb
from lightning.pytorch.strategies import DDPStrategy
from schedulefree import AdamWScheduleFree
from transformers import Trainer

from gradkit.step.huggingface import ComposedTrainer
from gradkit.step.lightning import ComposedStrategy
from packages.step.tests.integrations import test_huggingface as hf
from packages.step.tests.integrations import test_lightning as pl
from testing.checkpoints import assert_identical


def wide_llama(dtype=torch.float32):
    """Its matrices are large enough to be quantised."""
    torch.manual_seed(0)
    config = hf.tiny_llama().config
    config.intermediate_size = 256
    return hf.transformers.LlamaForCausalLM(config).to(dtype)


def in_the_trainer(folder):
    with hf.launched(), torch.compiler.set_stance("force_eager"):
        for name in ("adamw_8bit", "adamw_torch_8bit", "schedule_free_adamw"):
            arguments = {"optim": name, **hf.SAVING}
            plain = hf.build(Trainer, folder / "plain", arguments, model=wide_llama())
            ours = hf.build(ComposedTrainer, folder / name, arguments, model=wide_llama(), zero_stage=1)
            expected, whole = hf.outcome(plain), hf.outcome(ours)
            # A gradient that differs in its last bit can move a moment to the next of its 256 levels.
            near = 5e-4 if "8bit" in name else 1e-5
            torch.testing.assert_close(whole, expected, rtol=1e-4, atol=near)
            for saved, tolerance in ((name, 0), ("plain", near)):
                resume = folder / saved / "checkpoint-3"
                resumed = hf.run(
                    ComposedTrainer,
                    folder / "again",
                    arguments,
                    model=wide_llama(),
                    zero_stage=1,
                    resume=resume,
                )
                torch.testing.assert_close(resumed, whole, rtol=tolerance, atol=tolerance)
            losses = [trainer.evaluate(hf.texts())["eval_loss"] for trainer in (ours, plain)]
            assert abs(losses[0] - losses[1]) < 10 * near
            torch.testing.assert_close(
                ours.model.state_dict(), plain.model.state_dict(), rtol=1e-4, atol=near
            )

        lean = hf.build(
            ComposedTrainer,
            folder,
            {"optim": "adamw_8bit"},
            model=wide_llama(torch.bfloat16),
            master_dtype=None,
        )
        lean.train()
        states = lean.optimizer.state.values()
        assert not any("master" in state for state in states)
        assert torch.uint8 in {state["state1"].dtype for state in states}


def test_the_trainer_builds_them_and_resumes_under_zero(ranks, tmp_path):
    ranks(2, in_the_trainer, tmp_path, timeout=600)


class ScheduleFree(pl.Regression):
    def configure_optimizers(self):
        self.kept = AdamWScheduleFree(self.parameters(), lr=0.05, eps=0.1)
        return self.kept

    def on_train_epoch_start(self):
        self.optimizers().train()

    def on_train_epoch_end(self):
        self.kept.eval()


def eight_bit(groups, **options):
    return bnb.AdamW8bit(groups, min_8bit_size=16, **options)


def in_lightning(folder):
    bnb.GlobalOptimManager.get_instance().initialize()  # a Trainer leaves overrides there, by position
    for make in (ScheduleFree, lambda: pl.Regression(eight_bit)):
        whole = pl.run(ComposedStrategy(zero_stage=1), make())
        torch.testing.assert_close(whole, pl.run(DDPStrategy(), make()), rtol=1e-4, atol=1e-4)
        (trainer := pl.build(ComposedStrategy(zero_stage=1), max_epochs=1)).fit(make())
        trainer.save_checkpoint(folder / "half.ckpt")
        resumed = pl.run(ComposedStrategy(zero_stage=1), make(), resume=folder / "half.ckpt")
        assert_identical(resumed, {**whole, "norms": whole["norms"][-len(resumed["norms"]) :]})


def test_lightning_keeps_them_and_resumes_under_zero(ranks, tmp_path):
    ranks(2, in_lightning, tmp_path, timeout=600)
