"""A LoRA fine-tune in bf16, with ZeRO-1 and 3.1 bytes of optimizer state a trained parameter."""

import argparse
import os

import torch
import torch.distributed as dist
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

from gradkit.step import ClipNorm, SkipNonFinite, compose


def sentences(step: int, rank: int) -> list[str]:
    numbers = torch.randint(100, (4,), generator=torch.Generator().manual_seed(1000 * step + rank))
    return [f"The number after {number} is {number + 1}." for number in numbers.tolist()]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name on the hub, or a folder")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--out", help="a folder for the adapter")
    options = parser.parse_args()

    device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if torch.cuda.is_available() else "cpu")
    if device.type == "cuda":
        torch.cuda.set_device(device)
    dist.init_process_group(dist.get_default_backend_for_device(device))

    torch.manual_seed(0)
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    base = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.bfloat16)
    # peft would make the adapters fp32. Here they stay bf16, and the optimizer's masters keep the precision.
    lora = LoraConfig(r=8, target_modules="all-linear")
    model = get_peft_model(base, lora, autocast_adapter_dtype=False).to(device)

    optimizer = compose(
        model,
        torch.optim.AdamW([weight for weight in model.parameters() if weight.requires_grad], lr=3e-3),
        zero_stage=1,
        stages=[SkipNonFinite(), ClipNorm(1.0)],
        master_dtype=torch.int8,
        moment_dtype=torch.int8,
    )

    for step in range(options.steps):
        batch = tokenizer(sentences(step, dist.get_rank()), padding=True, return_tensors="pt").to(device)
        loss = model(**batch, labels=batch.input_ids.masked_fill(batch.attention_mask == 0, -100)).loss
        loss.backward()
        optimizer.step()
        if dist.get_rank() == 0:
            print(f"step {step} loss {loss:.5f} norm {optimizer.report['grad_norm']:.5f}")
    if options.out and dist.get_rank() == 0:
        model.save_pretrained(options.out)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
