"""The libraries' optimizers on their own, in gradkit's checkpoints."""

import importlib

import pytest
import torch
from torch import nn

from gradkit.step import async_save_checkpoint, load_checkpoint


@pytest.mark.parametrize(
    "name",
    [
        "torchao.optim:AdamW8bit",
        "torchao.optim:AdamW4bit",
        "torchao.optim:AdamWFp8",
        "bitsandbytes.optim:AdamW8bit",
        "schedulefree:AdamWScheduleFree",
    ],
)
def test_other_libraries_optimizers_resume(tmp_path, name):
    module, _, kind = name.partition(":")

    def build(seed):
        torch.manual_seed(seed)
        model = nn.Linear(64, 256).bfloat16()
        return model, getattr(importlib.import_module(module), kind)(model.parameters(), lr=0.01)

    def train(model, optimizer, numbers):
        getattr(optimizer, "train", lambda: None)()
        for number in numbers:
            torch.manual_seed(number)
            optimizer.zero_grad()
            model(torch.randn(4, 64).bfloat16()).square().mean().backward()
            with torch.compiler.set_stance("force_eager"):
                optimizer.step()
        state = optimizer.state[model.weight]
        return model.weight, {
            key: (type(value), getattr(value, "dtype", None)) for key, value in state.items()
        }

    first, second = build(0), build(1)
    train(*first, [0, 1])
    async_save_checkpoint(tmp_path, *first)
    weight, kinds = train(*first, [2, 3])
    load_checkpoint(tmp_path, *second)
    resumed, resumed_kinds = train(*second, [2, 3])
    assert torch.equal(resumed, weight)
    assert resumed_kinds == kinds
