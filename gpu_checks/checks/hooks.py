"""The communication hooks under DDP."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

from gpu_checks import cuda
from gpu_checks.model import BUCKET_BYTES, Batch
from gpu_checks.set_ups import MICROBATCHES, NO_BUFFERS, SetUp, Spread
from gpu_checks.trial import Check, Trial
from gradkit.comm_hooks import (
    Fp32AccumState,
    QuantizedState,
    allreduce_hook,
    bf16_hook,
    fp16_hook,
    fp32_accum_hook,
    quantized_hook,
    sum_hook,
)

STEPS = 4  # DDP rebuilds its buckets in the second, and waits for the device to do so


def reduces(hook: Callable[..., Any], set_up: SetUp, trial: Trial, *, as_views: bool = False) -> None:
    spread = Spread(trial, set_up)
    spread.model = ddp = DistributedDataParallel(
        spread.model, bucket_cap_mb=BUCKET_BYTES / 2**21, gradient_as_bucket_view=as_views
    )
    if spread.buffers:
        ddp.register_comm_hook(Fp32AccumState(spread.buffers), hook)
    else:
        ddp.register_comm_hook(QuantizedState() if hook is quantized_hook else None, hook)

    def loss_of(microbatch: Batch) -> torch.Tensor:
        return microbatch.mean_loss(ddp) / (MICROBATCHES * (trial.ranks if hook is sum_hook else 1))

    for step in range(STEPS):
        rows = spread.rows(step)
        with cuda.no_host_waits(trial, when=step == STEPS - 1):
            spread.backward(rows, loss_of)
        spread.compare_gradients(step)
        if spread.buffers:
            spread.buffers.zero()
        else:
            ddp.zero_grad()
    spread.close()


def checks(ranks: int) -> list[Check]:
    # Without buffers, a set-up's wire says only how exact the hook can be.
    cases: list[tuple[Callable[..., Any], SetUp]] = [
        (allreduce_hook, SetUp(NO_BUFFERS)),
        (allreduce_hook, SetUp(NO_BUFFERS, dtype=torch.bfloat16)),
        (sum_hook, SetUp(NO_BUFFERS)),
        (bf16_hook, SetUp(NO_BUFFERS, "bf16")),
        (fp16_hook, SetUp(NO_BUFFERS, "fp16")),
        (quantized_hook, SetUp(NO_BUFFERS, "int8")),
        (fp32_accum_hook, SetUp("all-reduce")),
        (fp32_accum_hook, SetUp("ZeRO-1", "bf16", torch.bfloat16)),
    ]
    as_views = partial(reduces, bf16_hook, SetUp(NO_BUFFERS, "bf16"), as_views=True)
    return [
        *(Check(f"{hook.__name__}, {set_up}", partial(reduces, hook, set_up)) for hook, set_up in cases),
        Check("bf16_hook, gradient_as_bucket_view", as_views),
    ]
