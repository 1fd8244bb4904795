"""The error of gradkit's DDP hooks and of torch's, against a mean in fp64. Nothing is timed.

From the repository's root: python -m benchmarks.reduction_error [RANKS ...]
"""

import argparse

import torch
import torch.distributed as dist
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.nn.parallel import DistributedDataParallel

from gradkit import comm_hooks
from testing.hooked_models import Weights
from testing.ranks import RankPools


def torch_bf16(state, bucket):
    # On a CPU, DDP refuses this hook by its name.
    return default_hooks.bf16_compress_hook(state, bucket)


# Each row's label, the dtype of the gradients, and the hook. None is DDP's own all-reduce.
ROWS = [
    ("torch `bf16_compress_hook`", torch.float32, torch_bf16),
    ("gradkit `bf16_hook`", torch.float32, comm_hooks.bf16_hook),
    ("torch `fp16_compress_hook`", torch.float32, default_hooks.fp16_compress_hook),
    ("gradkit `fp16_hook`", torch.float32, comm_hooks.fp16_hook),
    ("gradkit `quantized_hook`, first step", torch.float32, comm_hooks.quantized_hook),
    ("torch, no hook", torch.bfloat16, None),
    ("gradkit `allreduce_hook`", torch.bfloat16, comm_hooks.allreduce_hook),
]


def errors(length=2**18):
    """By label, `|result - mean| / |mean|` for independent, standard normal gradients."""
    drawn = torch.randn(dist.get_world_size(), length, generator=torch.Generator().manual_seed(0))
    by_label = {}
    for label, dtype, hook in ROWS:
        model, gradients = Weights(length, dtype=dtype), drawn.to(dtype)
        ddp = DistributedDataParallel(model)
        if hook is not None:
            ddp.register_comm_hook(
                comm_hooks.QuantizedState() if hook is comm_hooks.quantized_hook else None, hook
            )
        ddp(gradients[dist.get_rank()]).backward()
        mean = gradients.double().mean(0)
        by_label[label] = ((model.weights[0].grad - mean).norm() / mean.norm()).item()
    return by_label


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ranks", nargs="*", type=int, default=[2, 4, 8])
    sizes, pools, columns = parser.parse_args().ranks, RankPools(), []
    for size in sizes:
        columns.append(pools(size, errors, timeout=600)[0])
        pools.discard(size)
    print("| Hook | Gradients |", *(f"{size} ranks |" for size in sizes))
    print("|---|---|" + "---:|" * len(sizes))
    for label, dtype, _ in ROWS:
        kind = "fp32" if dtype == torch.float32 else "bf16"
        print(f"| {label} | {kind} |", *(f"{column[label]:.2e} |" for column in columns))


if __name__ == "__main__":
    main()
