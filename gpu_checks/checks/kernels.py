"""Each kernel against fp64, at lengths that end inside a tile."""

import math
from functools import partial
from typing import Any

import torch

from gpu_checks.trial import Check, Trial
from gradkit import kernels
from gradkit.step import ComposedOptimizer, FusedAdamW, ShardView
from gradkit.tools import kernel_table
from gradkit.tools.bench.harness.workload import OURS
from gradkit.tools.bench.workloads.case import Case
from gradkit.tools.bench.workloads.kernels import BENCHMARKS

DTYPES = (torch.bfloat16, torch.float16, torch.float32)
LEAN = [  # weights, master and moments
    (torch.bfloat16, torch.int16, torch.bfloat16),
    (torch.bfloat16, torch.int8, torch.int8),
    (torch.bfloat16, None, torch.int8),
    (torch.float16, torch.int8, torch.bfloat16),
]


def shapes_for(trial: Trial) -> list[tuple[int, ...]]:
    return [(1,), (7, 11), (4096,), (70_001,) if trial.short else (2**23 + 5,)]


def runs_on_triton(trial: Trial) -> None:
    """Without Triton gradkit only warns, and all other checks would pass on the reference."""
    name = kernels.backend_for(trial.device).name
    trial.holds(f"the back end is triton, not {name}", name == "triton")


def does_its_benchmarks_job(name: str, trial: Trial) -> None:
    build, _, takes_many, takes_dtype = BENCHMARKS[name]
    shapes = shapes_for(trial)
    dtypes = DTYPES if takes_dtype else DTYPES[:1]
    lists = [shapes] if takes_many else [[shape] for shape in shapes[1:]]
    for dtype in dtypes:
        for some in lists:
            workload = build(Case(str(some), some, dtype, trial.device))
            for _ in range(2):  # the second run finds tables, state and residuals of the first
                trial.at_most(workload.name, workload.error_of(OURS), workload.tolerance)


def takes_norms(trial: Trial) -> None:
    """Also of values whose squares lie outside fp32."""
    for dtype, magnitude in [(torch.bfloat16, 1.0), (torch.float32, 1e-30), (torch.float32, 1e30)]:
        tensors = [(torch.randn(shape) * magnitude).to(dtype) for shape in shapes_for(trial)]
        exact = torch.cat([tensor.flatten() for tensor in tensors]).double()
        for p in (1.0, 2.0, 3.0, math.inf):
            sums = kernels.power_sums([[tensor.to(trial.device) for tensor in tensors]], p)
            norm = kernels.norm_from_power_sums(sums, p)[0]
            trial.near(f"the {p}-norm of {dtype} near {magnitude}", norm, exact.norm(p), 1e-6)


def follows_adamw(dtype: torch.dtype, trial: Trial) -> None:
    """Over steps with different gradients, of which one is skipped. The benchmark's are all the same."""
    start = [torch.randn(shape).to(dtype).double() for shape in shapes_for(trial)[1:]]
    exact = [weight.clone() for weight in start]
    oracle = torch.optim.AdamW(exact, lr=0.1, betas=(0.8, 0.9), eps=0.1, weight_decay=0.1)
    settings = kernels.AdamWSettings(lr=0.1, beta1=0.8, beta2=0.9, eps=0.1, weight_decay=0.1)
    weights = [weight.to(trial.device, dtype) for weight in start]
    masters = [weight.float() for weight in weights] if dtype != torch.float32 else None
    means, variances = ([torch.zeros_like(w, dtype=torch.float32) for w in weights] for _ in range(2))
    steps = [torch.zeros((), device=trial.device) for _ in weights]
    for skip in (False, True, False, False):
        grads = [torch.randn(weight.shape) for weight in weights]
        on_device = [grad.to(trial.device) for grad in grads]
        kernels.adamw_(
            kernels.AdamWTensors(weights, on_device, means, variances, steps, masters),
            settings,
            factor=torch.tensor(0.5, device=trial.device),
            skip=torch.tensor(skip, device=trial.device),
        )
        if not skip:
            for weight, grad in zip(exact, grads, strict=True):
                weight.grad = grad.double() / 2
            oracle.step()
    for weight, master, before, after in zip(weights, masters or weights, start, exact, strict=True):
        trial.near(f"the movement of {weight.numel()} weights", master.cpu() - before, after - before, 3e-6)
        trial.holds("a weight is its master, rounded to nearest", torch.equal(weight, master.to(dtype)))


def keeps_lean_state(
    dtype: torch.dtype, master: torch.dtype | None, moment: torch.dtype, trial: Trial
) -> None:
    """Each step is a quarter of the weights' last bit, so they move only if nothing below it is lost."""
    last_bit, shapes = torch.finfo(dtype).eps, shapes_for(trial)[2:]
    weights = [torch.ones(shape, dtype=dtype, device=trial.device) for shape in shapes]
    exact = [torch.ones(shape, dtype=torch.float64) for shape in shapes]
    options: Any = {"lr": last_bit / 2, "betas": (0.8, 0.9), "eps": 1.0, "weight_decay": 0.0}
    ours, oracle = (
        FusedAdamW(weights, master_dtype=master, moment_dtype=moment, **options),
        torch.optim.AdamW(exact, **options),
    )
    for _ in range(32):
        for weight, twin in zip(weights, exact, strict=True):
            weight.grad = (-0.5 - torch.rand(weight.shape)).to(trial.device, dtype)
            twin.grad = weight.grad.cpu().double()
        ours.step()
        oracle.step()
    for number, (weight, twin) in enumerate(zip(weights, exact, strict=True)):
        trial.near(
            f"the mean movement of {weight.numel()} weights",
            (weight.double() - 1).mean(),
            (twin - 1).mean(),
            0.03,
        )
        for name in ("exp_avg", "exp_avg_sq"):
            trial.near(
                name, ours.state_dict()["state"][number][name].double(), oracle.state[twin][name], 0.03
            )


def has_the_references_codes(trial: Trial) -> None:
    """Only a GPU runs the approximate root that the encoders of 8-bit moments start from."""
    shape = shapes_for(trial)[-1]
    grads = [
        (torch.randn(shape) * torch.randn(shape).exp()).to(trial.device, torch.bfloat16) for _ in range(2)
    ]

    def codes() -> dict[str, torch.Tensor]:
        weight = torch.ones(shape, dtype=torch.bfloat16, device=trial.device)
        optimizer = FusedAdamW([weight], master_dtype=torch.int8, moment_dtype=torch.int8)
        for grad in grads:
            weight.grad = grad
            optimizer.step()
        return {name: value for name, value in optimizer.state[weight].items() if "exp_avg" in name}

    with kernels.use_backend("reference"):
        expected = codes()
    for name, found in codes().items():  # torch's own root is one bit off on some CPUs
        trial.at_most(
            f"the share of {name} that differs", float((found != expected[name]).float().mean()), 3e-5
        )


def has_the_references_compact_sums(trial: Trial) -> None:
    """Several threads read each exponent and one writes it, so only a GPU can show a race there."""
    wrong = kernel_table.disagreement(kernel_table.compact_sums, trial.device)
    trial.holds(f"every kernel agrees with the reference: {wrong}", wrong is None)


def lends_narrow_masters_to_stages(trial: Trial) -> None:
    class Nudge:
        def after_update(self, shards: list[ShardView]) -> None:
            for shard in shards:
                shard.weight += 2**-12

    weight = torch.ones(shapes_for(trial)[-1], dtype=torch.bfloat16, device=trial.device)
    optimizer = ComposedOptimizer(
        [weight], stages=[Nudge()], lr=0.0, master_dtype=torch.int8, moment_dtype=torch.int8
    )
    for _ in range(32):
        weight.grad = torch.ones_like(weight)
        optimizer.step()
    trial.holds("32 writes of a 32nd of the last bit add up to it", bool((weight == 1 + 2**-7).all()))


def checks(ranks: int) -> list[Check]:
    return [
        Check("the GPU runs Triton's kernels", runs_on_triton, needs_gpu=True),
        *(Check(name, partial(does_its_benchmarks_job, name)) for name in BENCHMARKS),
        Check("norms of other orders and magnitudes", takes_norms),
        *(Check(f"four steps of AdamW on {dtype}", partial(follows_adamw, dtype)) for dtype in DTYPES),
        *(Check(f"AdamW on narrow state: {each}", partial(keeps_lean_state, *each)) for each in LEAN),
        Check("8-bit moments have the reference's codes", has_the_references_codes),
        Check("compact sums are the reference's", has_the_references_compact_sums),
        Check("a stage reads and writes 8-bit masters", lends_narrow_masters_to_stages),
    ]
