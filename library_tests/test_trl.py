"""TRL's SFTTrainer with ComposedTrainer, against SFTTrainer alone."""

import datasets
from peft import LoraConfig
from transformers import PrinterCallback
from trl import SFTConfig, SFTTrainer

from gradkit.step import SkipNonFinite
from gradkit.step.huggingface import ComposedTrainer
from packages.step.tests.integrations import test_huggingface as hf
from testing.language_models import letter_tokenizer, tiny_llama

MAX_NORM = 0.05


class ComposedSFTTrainer(ComposedTrainer, SFTTrainer):
    pass


def build(kind, folder, has_lora, arguments, **options):
    tokenizer = letter_tokenizer()
    texts = [f"The number after {7**power} is {7**power + 1}." for power in range(28)]
    trainer = kind(
        tiny_llama(vocab_size=len(tokenizer)),
        SFTConfig(str(folder), **{**hf.ARGUMENTS, "bf16": False, "max_grad_norm": MAX_NORM, **arguments}),
        train_dataset=datasets.Dataset.from_dict({"text": texts}),
        processing_class=tokenizer,
        peft_config=LoraConfig(r=2, target_modules="all-linear") if has_lora else None,
        **options,
    )
    trainer.remove_callback(PrinterCallback)
    return trainer


def follows_and_resumes(root):
    for has_lora in (False, True):
        folder = root / str(has_lora)
        with hf.launched():
            expected = hf.outcome(build(SFTTrainer, folder, has_lora, {}))
            assert (expected["grad_norm"] > MAX_NORM).all()
            options = {"zero_stage": 1, "stages": [SkipNonFinite()]}
            trainer = build(ComposedSFTTrainer, folder, has_lora, hf.SAVING, **options)
            hf.assert_close(ours := hf.outcome(trainer), expected)
            assert {"mean_token_accuracy", "gradkit/skipped_in_a_row"} <= trainer.state.log_history[0].keys()
            again = build(ComposedSFTTrainer, folder, has_lora, {}, **options)
            hf.assert_equal(hf.outcome(again, folder / "checkpoint-3"), ours)
        with hf.fsdp_on_cpus():
            hf.assert_close(hf.outcome(build(ComposedSFTTrainer, folder, has_lora, hf.FSDP2)), expected)


def test_sft_with_and_without_lora_under_zero_and_fsdp2(ranks, tmp_path):
    ranks(2, follows_and_resumes, tmp_path, timeout=400)
