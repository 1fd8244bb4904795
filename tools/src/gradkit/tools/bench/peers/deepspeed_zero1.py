"""DeepSpeed's ZeRO-1, as it comes and with its all-reduce through shared memory."""

import contextlib
import functools
import io
import os
import secrets
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from torch import Tensor

from gradkit.tools.bench.peers.step import StepJob
from gradkit.tools.bench.peers.trainer import Trainer


def deepspeed_zero1(job: StepJob, shared_memory: bool = False) -> Trainer:
    deepspeed, model = _deepspeed(job.device), job.model()
    config = {
        "train_micro_batch_size_per_gpu": 1,
        "gradient_accumulation_steps": job.microbatches,
        "gradient_clipping": job.hyperparameters.max_norm,
        "bf16": {"enabled": True},
        "data_types": {"grad_accum_dtype": "fp32"},
        "zero_optimization": {"stage": 1},
        "steps_per_print": 2**62,
    }
    optimizer = torch.optim.AdamW(model.parameters(), fused=True, **job.hyperparameters.adamw)
    with contextlib.redirect_stdout(io.StringIO()):  # it prints its memory use
        engine = deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0]

    def step() -> Any:
        with _reducing_in_shared_memory(deepspeed) if shared_memory else contextlib.nullcontext():
            for _ in range(job.microbatches):
                engine.backward(engine(job.signal()))
                engine.step()
        return engine.get_global_grad_norm()

    return Trainer(model, step)


def _deepspeed(device: torch.device) -> Any:
    os.environ.setdefault("DS_ACCELERATOR", device.type)
    os.environ.setdefault("LOCAL_RANK", str(device.index or 0))
    import deepspeed

    deepspeed.utils.logger.setLevel("ERROR")
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # or a failed build would end the run
    return deepspeed


@functools.cache
def has_shared_memory() -> bool:
    """Builds and connects DeepSpeed's extension, or says why not. All ranks get the same answer."""
    ranks, extension, problem = dist.get_world_size(), None, None
    if ranks == 1 or os.environ.get("LOCAL_WORLD_SIZE") != str(ranks):
        problem = "it takes several ranks, all on one node"
    else:
        try:
            accelerator = _deepspeed(torch.device("cpu")).get_accelerator()
            with contextlib.redirect_stdout(io.StringIO()):
                extension = accelerator.create_op_builder("ShareMemCommBuilder").load(verbose=False)
            if extension.vector_kernel_level() < 2:
                problem = "it sums bf16 only with AVX-512"
        except Exception as error:  # the compiler's, ninja's or another release's
            problem = f"it does not build ({' '.join(str(error).split())[:200]})"
    problems: list[str | None] = [None] * ranks
    dist.all_gather_object(problems, problem)
    if not any(problems):
        _connect(extension)
    elif dist.get_rank() == 0:
        print(f"DeepSpeed's shared memory is left out: {next(filter(None, problems))}.", file=sys.stderr)
    return not any(problems)


def _connect(extension: Any) -> None:
    """DeepSpeed names its segments after the master's address, and never removes them."""
    names, ranks = [secrets.token_hex(8)], dist.get_world_size()
    dist.broadcast_object_list(names)
    try:
        with mock.patch.dict(os.environ, LOCAL_SIZE=str(ranks), MASTER_ADDR=names[0]):
            extension.initialize(ranks, dist.get_rank())
        dist.barrier()
    finally:
        for segment in Path("/dev/shm").glob(f"deepspeed_*_{names[0]}_*"):
            segment.unlink(missing_ok=True)


@contextlib.contextmanager
def _reducing_in_shared_memory(deepspeed: Any) -> Iterator[None]:
    """DeepSpeed calls that all-reduce only for inference. This gives it ZeRO's gradients too."""
    over_gloo = deepspeed.comm.all_reduce

    def all_reduce(tensor: Tensor, *arguments: Any, **options: Any) -> Any:
        is_plain_sum = not arguments and options.keys() <= {"group"}  # every group here is the world
        if is_plain_sum and tensor.dtype == torch.bfloat16 and tensor.is_contiguous():
            return torch.ops.deepspeed.inference_all_reduce_(tensor)
        return over_gloo(tensor, *arguments, **options)

    deepspeed.comm.all_reduce = all_reduce
    try:
        yield
    finally:
        deepspeed.comm.all_reduce = over_gloo
