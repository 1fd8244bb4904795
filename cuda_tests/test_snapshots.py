"""The pinned memory of a background save."""

import gc

import pytest
import torch
from torch import nn

from gradkit.step import async_save_checkpoint, load_checkpoint
from gradkit.step.checkpoint import staging
from gradkit.tools.bench.torch_private import keep_gpu_busy
from testing.checkpoints import assert_identical

pytestmark = pytest.mark.gpu


def model_of_odd_tensors():
    model = nn.Sequential(nn.Linear(1025, 1024), nn.Conv2d(3, 5, 2), nn.BatchNorm1d(3).bfloat16())
    model.register_buffer("empty", torch.zeros(0, 3))
    model.register_buffer("flags", torch.tensor([True, False, True]))
    model.register_buffer("waves", torch.randn(3, dtype=torch.complex128))
    return model.to("cuda", memory_format=torch.channels_last)


def test_it_holds_the_moment_of_the_call_behind_a_busy_gpu(tmp_path):
    model = model_of_odd_tensors()
    for value in (1.0, 2.0):  # the second save reuses the first one's memory
        keep_gpu_busy(0.3)
        model[0].weight.data.fill_(value)
        expected = {name: tensor.clone() for name, tensor in model.state_dict().items()}
        saving = async_save_checkpoint(tmp_path, model, None)
        model[0].weight.data.zero_()
        saving.result()
        load_checkpoint(tmp_path, other := model_of_odd_tensors(), None)
        assert_identical(dict(other.state_dict()), expected)
    assert all(copy.is_pinned() for copy in staging._kept[model][1] if copy.numel())


@pytest.mark.stand_ins
def test_it_pins_what_it_needs_and_gives_that_back_with_the_model(tmp_path):
    from testing.cuda.kernels import runtime

    gc.collect()
    model, before = model_of_odd_tensors(), runtime.stand_in_pinned_bytes()
    needed = sum(tensor.nbytes for tensor in model.state_dict().values())
    for _ in range(2):
        async_save_checkpoint(tmp_path, model, None).result()
        assert needed <= runtime.stand_in_pinned_bytes() - before < 1.01 * needed
    load_checkpoint(tmp_path, model, None)  # which waits for the thread
    del model
    assert runtime.stand_in_pinned_bytes() - before < 0.01 * needed
