"""The scripts in examples/, under torchrun, against torch alone in one process."""

import os
import re
import runpy
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
from torch import nn

from testing.command import started

EXAMPLES = Path(__file__).parent.parent / "examples"

pytestmark = pytest.mark.slow  # each starts torchrun, whose ranks import torch afresh


def names_in(script):
    return runpy.run_path(str(EXAMPLES / script))


def output_of(script, ranks, *arguments):
    launch = ["-m", "torch.distributed.run", f"--nproc-per-node={ranks}", "--local-addr=127.0.0.1"]
    launch += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
    with (
        mock.patch.dict(os.environ, CUDA_VISIBLE_DEVICES=""),
        started([sys.executable, *launch, EXAMPLES / script, *arguments]) as process,
    ):
        out, errors = process.communicate(timeout=400)
    assert process.returncode == 0, errors
    return out


def printed_by(script, ranks, *arguments):
    """A row of step, loss and norm for each line."""
    out = output_of(script, ranks, *arguments)
    return torch.tensor(
        [list(map(float, row)) for row in re.findall(r"step (\d+) loss (\S+) norm (\S+)", out)]
    )


def alone(model, optimizers, max_norm, loss_of, replicas, steps=range(20)):
    """The same rows, where the loss is that of the first replica. `replicas` has a count for each step."""
    rows = []
    for step, count in zip(steps, replicas, strict=True):
        losses = [loss_of(step, replica) for replica in range(count)]
        (sum(losses) / count).backward()
        rows.append([step, losses[0].item(), nn.utils.clip_grad_norm_(model.parameters(), max_norm).item()])
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    return torch.tensor(rows)


def next_token_loss(model, batch):
    def loss_of(step, replica):
        tokens = batch(step, replica)
        return nn.functional.cross_entropy(model(tokens[:, :-1]).mT, tokens[:, 1:])

    return loss_of


def assert_follows(found, expected, max_norm, tolerance):
    assert expected[-1, 1] < 0.8 * expected[0, 1], "nothing is learned"
    assert expected[:, 2].max() > max_norm, "nothing is clipped"
    torch.testing.assert_close(found, expected, rtol=tolerance, atol=2e-5)


def test_the_ddp_script_prints_the_same_after_the_switch():
    assert_follows(printed_by("ddp_after.py", 2), printed_by("ddp_before.py", 2), 0.5, 1e-4)


def test_fsdp2_with_tensor_parallelism_and_muon():
    script = names_in("fsdp2_tp_muon.py")
    model = script["build"]()
    muon = torch.optim.Muon(model[1:3].parameters(), lr=0.02)
    adamw = torch.optim.AdamW([*model[0].parameters(), *model[3].parameters()], lr=0.01)
    expected = alone(model, [muon, adamw], 0.5, next_token_loss(model, script["batch"]), [2] * 20)
    assert_follows(printed_by("fsdp2_tp_muon.py", 4), expected, 0.5, 2e-2)  # torch multiplies in bf16


def test_a_pipeline_with_zero_resumes_on_fewer_ranks(tmp_path):
    script = names_in("pipeline_zero.py")
    model = script["build"]()
    adamw = torch.optim.AdamW(model.parameters(), lr=0.03)
    expected = alone(model, [adamw], 0.2, next_token_loss(model, script["batch"]), [2] * 15 + [1] * 5)
    first = printed_by("pipeline_zero.py", 4, "--steps=15", f"--checkpoint={tmp_path}")
    second = printed_by("pipeline_zero.py", 2, f"--checkpoint={tmp_path}")
    assert_follows(torch.cat([first, second]), expected, 0.2, 1e-3)


def test_lora_with_lean_state(tmp_path):
    peft, transformers = pytest.importorskip("peft"), pytest.importorskip("transformers")
    from testing.language_models import letter_tokenizer, tiny_llama

    tokenizer = letter_tokenizer()
    tokenizer.save_pretrained(tmp_path)
    tiny_llama(vocab_size=len(tokenizer)).save_pretrained(tmp_path)
    script = names_in("lora.py")

    def base():
        return transformers.AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.bfloat16).float()

    def loss_of(step, rank, model):
        batch = tokenizer(script["sentences"](step, rank), padding=True, return_tensors="pt")
        return model(**batch, labels=batch.input_ids.masked_fill(batch.attention_mask == 0, -100)).loss

    torch.manual_seed(0)
    model = peft.get_peft_model(base(), peft.LoraConfig(r=8, target_modules="all-linear"))
    adamw = torch.optim.AdamW(model.parameters(), lr=3e-3)
    expected = alone(model, [adamw], 1.0, lambda *key: loss_of(*key, model), [2] * 20)
    found = printed_by("lora.py", 2, f"--model={tmp_path}", f"--out={tmp_path / 'adapter'}")
    torch.testing.assert_close(found[:, 1], expected[:, 1], rtol=1e-2, atol=0)  # bf16 against fp32
    saved = peft.PeftModel.from_pretrained(base(), tmp_path / "adapter")
    assert loss_of(0, 0, saved).item() == pytest.approx(loss_of(0, 0, model).item(), rel=1e-2)
    assert loss_of(0, 0, saved) < 0.9 * expected[0, 1]


def test_the_page_on_rules_leads_from_a_formula_to_a_sharded_run_and_its_benchmark(tmp_path):
    page = (EXAMPLES.parent / "docs/own-rules.md").read_text(encoding="utf-8")
    script = tmp_path / "lion.py"
    script.write_text(re.search(r"```python\n(.*?)```", page, re.DOTALL)[1])
    losses = re.findall(r"loss ([\d.]+)", output_of(script, 2))
    assert len(losses) == 2
    assert max(map(float, losses)) < 0.1  # it starts near 0.33

    command = re.search(r"```sh\ngradkit (.*)", page)[1].replace("lion.py", str(script)).split()
    with started(
        [sys.executable, "-m", "gradkit.tools", *command, "--size", "64K", "--no-compile"]
    ) as process:
        out, errors = process.communicate(timeout=400)
    assert process.returncode == 0, errors
    assert "eager torch" in out
