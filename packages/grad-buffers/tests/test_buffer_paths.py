"""Every path and option against one process in fp64."""

import itertools
import os
import random
from contextlib import nullcontext

import pytest
import torch
import torch.distributed as dist

from gradkit.core.ranks.exchanges import gather_objects
from gradkit.core.ranks.team import Team
from gradkit.grad_buffers import GradBuffers
from gradkit.grad_buffers.buffers import store_behind
from testing.buffers import (
    assert_gradients,
    assert_near,
    batch,
    every_path,
    give,
    mesh_of,
    mlp,
    weights,
    world_size,
)

LONG = os.environ.get("GRADKIT_LONG") == "1"

# Two roundings a hop, and HSDP has two reductions. int8's step is 1/127 of a block's largest value.
ROUNDING = {torch.float64: 1e-14, torch.float32: 3e-7, torch.float16: 2**-10, torch.bfloat16: 2**-7}
ROUNDING |= {torch.int8: 1 / 64}


def rank():
    return dist.get_rank() if dist.is_initialized() else 0


def summed_by_one_process(step, microbatches):
    model = mlp(torch.float64)
    keys = itertools.product(range(world_size()), range(microbatches))
    model(torch.cat([batch(step, *key, dtype=torch.float64) for key in keys])).square().sum().backward()
    return [parameter.grad for parameter in model.parameters()]


def check_two_steps(microbatches, options):
    model = mlp(torch.float64)
    buffers = GradBuffers(model, bucket_bytes=1024, **options)
    factor = options["scale"] / (world_size() if options["average"] else 1)
    for step in range(2):
        for index in range(microbatches):
            with buffers.no_sync() if index < microbatches - 1 else nullcontext():
                model(batch(step, rank(), index, dtype=torch.float64)).square().sum().backward()
        expected = [gradient * factor for gradient in summed_by_one_process(step, microbatches)]
        assert_gradients(buffers, model.parameters(), expected, 3 * ROUNDING[options["dtype"]], options)
        assert buffers.local_grad(model[0].bias).dtype == options["dtype"]
        buffers.zero()


def whole_table():
    paths = every_path()
    if world_size() == 4:
        mesh = mesh_of(dp=2, cp=2)
        paths = {name: path for name, path in paths.items() if "hsdp" in name}
        paths["dp-cp"] = {"mesh": mesh, "replicate": ("dp", "cp")}
        paths["dp-cp-zero"] = {"mesh": mesh, "shard": ("dp", "cp")}
    dtypes = itertools.cycle([torch.float32, torch.float64, torch.bfloat16, torch.float32, torch.float16])
    scales = itertools.cycle([1.0, 0.3, -2.0])
    for path, microbatches, overlap, average in itertools.product(
        paths.values(), (1, 3), (True, False), (True, False)
    ):
        options = {"overlap": overlap, "average": average, "dtype": next(dtypes), "scale": next(scales)}
        check_two_steps(microbatches, path | options)


def test_the_table_in_one_process():
    whole_table()


@pytest.mark.slow
@pytest.mark.parametrize("size", [2, 4])
def test_the_table(ranks, size):
    ranks(size, whole_table)


def draw_options(rng):
    options = dict(rng.choice(list(every_path().values())))
    options["wire"] = wire = rng.choice([None, None, torch.bfloat16, torch.float16, torch.int8])
    options["algorithm"] = rng.choice([None, "direct", "two_level", *["native"] * (wire is None)])
    if world_size() == 4 and options["mesh"].size("dp") == 4:
        options["hosts"] = rng.choice([2, ["a", "b", "a", "b"]])
    options["split"] = rng.choice(["elements", "tensors", lambda p: "tensors" if p.dim() > 1 else "elements"])
    options["bucket_bytes"] = rng.choice([1, 2000, None])
    return options | {"overlap": rng.random() < 0.8, "average": rng.random() < 0.7}


def draw_pass(rng, generator, model):
    """Every rank's gradients for one backward pass. Some ranks reach no parameter at all."""
    chances = [rng.choice([0, 0.5, 0.8, 1]) for _ in range(world_size())]
    return [
        [
            torch.randn(p.shape, generator=generator).to(p.dtype) if rng.random() < chance else None
            for p in model
        ]
        for chance in chances
    ]


def check_drawn_step(rng, generator, model, buffers, options):
    passes = [draw_pass(rng, generator, model) for _ in range(rng.randint(1, 3))]
    for gradients in passes:
        with buffers.no_sync() if rng.random() < 0.5 else nullcontext():
            give(model, gradients[rank()])
    if rng.random() < 0.2:
        return []  # discarded
    results = [buffers.full_grad(parameter) for parameter in model]
    divisor = world_size() if options["average"] else 1
    for index, result in enumerate(results):
        parts = [
            each[index].double() for gradients in passes for each in gradients if each[index] is not None
        ]
        assert store_behind(buffers).used[index] == bool(parts)
        zeros = torch.zeros(result.shape, dtype=torch.float64)
        size = sum(part.abs() for part in [zeros, *parts])
        if options["wire"] == torch.int8 and parts and result.numel():
            size = zeros + max(size.max(), 4)  # the last step's residual is as large as its values
        error = (result - sum(parts, zeros) / divisor).abs()
        bound = 2 * ROUNDING[options["wire"] or torch.float32] * size / divisor + 1e-7 * bool(parts)
        assert (error <= bound).all(), (index, error.max())
    return [result.tolist() for result in results]


def drawn_runs(seeds):
    results = []
    for seed in seeds:
        rng, generator = random.Random(seed), torch.Generator().manual_seed(seed)
        options = draw_options(rng)
        shapes = [
            rng.choice([(), 0, 1, 63, 257, (7, 3), (3, 200), (2, 3, 50)]) for _ in range(rng.randint(1, 6))
        ]
        model = weights(*shapes)
        for parameter in model:
            parameter.data = parameter.data.to(rng.choice([torch.float32, torch.bfloat16]))
        buffers = GradBuffers(model, **options)
        for step in range(3):
            try:
                results.append(check_drawn_step(rng, generator, model, buffers, options))
            except AssertionError as error:
                raise AssertionError(f"seed {seed}, step {step}: {options}") from error
            buffers.zero()
        buffers.close()
    return results


@pytest.mark.parametrize(
    "size", [pytest.param(2, marks=pytest.mark.slow), 3, pytest.param(4, marks=pytest.mark.slow)]
)
def test_drawn_runs_match_one_process_agree_and_repeat(ranks, size):
    seeds = range(100 * size, 100 * size + (40 if LONG else 10))
    first, *others = ranks(size, drawn_runs, seeds)
    assert all(results == first for results in others)
    assert ranks(size, drawn_runs, seeds[:3])[0] == first[:9]


def local_parts():
    shapes = [(40, 30), 500, (30, 30), (20, 15), 7]
    for split in ("elements", "tensors", lambda p: "tensors" if p.dim() == 2 else "elements"):
        model = weights(*shapes)
        buffers = GradBuffers(model, shard="dp", split=split)
        gradients = [torch.arange(float(p.numel())).view(p.shape) for p in model]
        give(model, gradients)
        for parameter, gradient in zip(model, gradients, strict=True):
            local = buffers.local_grad(parameter)
            parts = gather_objects(Team.of(None), local.clone())
            assert_near(torch.cat([part.flatten() for part in parts]), gradient.flatten(), 0)
            assert hasattr(parameter, "main_grad") == (local.shape == parameter.shape)
            assert getattr(parameter, "main_grad", local).data_ptr() == local.data_ptr()
            if (split(parameter) if callable(split) else split) == "tensors":
                assert [part.shape for part in parts if part.numel()] == [parameter.shape]
        held = sum(buffers.local_grad(parameter).numel() for parameter in model)
        assert held == pytest.approx(sum(p.numel() for p in model) / 2, rel=0.1)


def test_local_parts_tile_each_parameter_and_are_balanced(ranks):
    ranks(2, local_parts)


def awkward_shapes():
    for path in every_path().values():
        for split in ("elements", "tensors"):
            model = weights((), 0, (7, 50), (3, 0), (5, 6, 3, 4))
            model[4].data = model[4].data.contiguous(memory_format=torch.channels_last)
            buffers = GradBuffers(model, split=split, bucket_bytes=256, **path)
            gradients = [torch.arange(1.0, p.numel() + 1).view(p.shape) for p in model]
            give(model, [gradient * (dist.get_rank() + 1) for gradient in gradients])
            assert_gradients(buffers, model, [2 * gradient for gradient in gradients])
            assert buffers.full_grad(model[4]).stride() == model[4].stride()


def test_awkward_shapes_on_three_ranks(ranks):
    ranks(3, awkward_shapes)
