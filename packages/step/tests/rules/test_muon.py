"""Muon in one process: against fp64 singular values, and against torch's."""

import contextlib
import copy
import inspect

import pytest
import torch
from torch import nn

from gradkit.core import GradkitError
from gradkit.kernels import use_backend
from gradkit.step import ComposedOptimizer, FusedAdamW, Muon, load_checkpoint, muon_groups, save_checkpoint
from gradkit.step.rules.muon import newton_schulz, schedule
from gradkit.step.rules.muon.holdings import Holdings
from gradkit.step.rules.muon.options import Cutting
from gradkit.step.shards.region import Region
from gradkit.tools.shapes import layers_of
from testing import muon
from testing.checkpoints import assert_identical, reloaded
from testing.narrow import BF16, FP32, INT8, INT16
from testing.resumable import gradient

FP64 = torch.float64
QUICK_SHAPES, SLOW_SHAPES = [(150, 200), (520, 130), (1, 9)], [(150, 150), (130, 520), (50, 201)]


@pytest.mark.parametrize(("dtype", "tolerance"), [(FP64, 1e-12), (FP32, 1e-5), (BF16, 0.025)], ids=str)
@pytest.mark.parametrize(
    "shape", [*QUICK_SHAPES, *(pytest.param(shape, marks=pytest.mark.slow) for shape in SLOW_SHAPES)], ids=str
)
@pytest.mark.parametrize("steps", [muon.USUAL, [(4.1, -6.9, 2.9), (3.9, -6.3, 2.6), (2.8, -3.1, 1.2)], []])
@pytest.mark.parametrize("one_by_one", [set(), {"cpu"}], ids=["as a GPU does", "as a CPU does"])
def test_the_iteration_maps_the_singular_values_in_panels_too(
    monkeypatch, shape, dtype, tolerance, steps, one_by_one
):
    monkeypatch.setitem(newton_schulz._PANEL_ROWS, "cpu", 40)
    monkeypatch.setattr(newton_schulz, "_ONE_BY_ONE", one_by_one)
    stack = (
        torch.randn(2, *shape, generator=torch.Generator().manual_seed(0))
        * torch.tensor([1e-3, 1e4]).view(2, 1, 1)
    ).to(dtype)
    expected = torch.stack([muon.orthogonalised(each, steps) for each in stack])
    torch.use_deterministic_algorithms(True)  # which fills new memory with NaN
    try:
        newton_schulz.orthogonalise_(stack, steps, 1e-7)
    finally:
        torch.use_deterministic_algorithms(False)
    assert (stack - expected).norm() / expected.norm() < tolerance * (4 if shape[0] == 1 else 1)


def pair(**options):
    torch.manual_seed(0)
    ours = [nn.Parameter(torch.randn(shape) * 0.1) for shape in [(48, 48), (96, 32), (32, 40)]]
    theirs = copy.deepcopy(ours)
    return ours, theirs, Muon(ours, matmul_dtype=FP32, **options), torch.optim.Muon(theirs, **options)


def step_both(ours, theirs, *optimizers):
    before = [[weight.detach().clone() for weight in side] for side in (ours, theirs)]
    for one, other in zip(ours, theirs, strict=True):
        one.grad, other.grad = (grad := torch.randn_like(one)), grad.clone()
    for optimizer in optimizers:
        optimizer.step()
    for one, other, *starts in zip(ours, theirs, *before, strict=True):
        assert torch.dist(one - starts[0], other - starts[1]) < 0.03 * torch.dist(
            other, starts[1]
        )  # its bf16


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"nesterov": False, "momentum": 0.5, "weight_decay": 1.0, "lr": 0.05},
        {"adjust_lr_fn": "match_rms_adamw", "lr": torch.tensor(0.01)},
        {"ns_steps": 3, "ns_coefficients": (2.0, -1.5, 0.5), "eps": 50.0},
    ],
    ids=str,
)
def test_it_has_torchs_arguments_and_results(options):
    theirs, ours = (list(inspect.signature(kind).parameters.values()) for kind in (torch.optim.Muon, Muon))
    assert [(p.name, p.default) for p in ours[: len(theirs)]] == [(p.name, p.default) for p in theirs]
    both = pair(**options)
    for _ in range(3):
        step_both(*both)
    for one, other in zip(both[2].state.values(), both[3].state.values(), strict=True):
        torch.testing.assert_close(one, other)


@pytest.mark.parametrize("in_a_checkpoint", [False, True])
def test_state_goes_to_torchs_and_back(tmp_path, in_a_checkpoint):
    ours, theirs, mine, torchs = pair(momentum=0.9)
    for (source, weights), (target, others) in [
        ((torchs, theirs), (mine, ours)),
        ((mine, ours), (torchs, theirs)),
    ]:
        step_both(weights, weights, source)
        if in_a_checkpoint:
            save_checkpoint(tmp_path, nn.ParameterList(weights), source)
            load_checkpoint(tmp_path, nn.ParameterList(others), target)
        else:
            target.load_state_dict(reloaded(source.state_dict()))
        step_both(ours, theirs, mine, torchs)
    assert mine.param_groups[0]["matmul_dtype"] == FP32


@pytest.mark.parametrize(
    ("dtype", "options", "tolerance"),
    [
        (FP32, {}, 2e-5),
        (FP64, {"matmul_dtype": FP64}, 1e-9),
        (BF16, {}, 2e-5),
        pytest.param(
            BF16,
            {"master_dtype": INT16, "moment_dtype": BF16, "matmul_dtype": BF16},
            0.05,
            marks=pytest.mark.slow,
        ),
        pytest.param(BF16, {"master_dtype": INT8, "moment_dtype": INT8}, 0.03, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_stacks_fused_weights_and_convolutions_follow_fp64_in_every_format(dtype, options, tolerance):
    with use_backend("reference" if dtype == FP64 else "cpu"):
        run = muon.Run("no buffers", dtype, **options).train([0, 1, 9, 2], unused=[1, 6], poisoned=[9])
        run.assert_follows(muon.exact(range(3), unused=[1, 6]), tolerance)
        assert run.optimizer.report["grad_norm"] > muon.LIMIT
        again = muon.Run("no buffers", dtype, **options).train(range(3), unused=[1, 6])
    assert_identical(again.moves(), run.moves())


def test_options_and_frozen_weights_may_change_between_steps():
    weights = [nn.Parameter(torch.zeros(8, 6)), nn.Parameter(torch.zeros(8, 6), requires_grad=False)]
    optimizer, grad = Muon(weights, 1.0, 0.0, 0.0, matmul_dtype=FP32), torch.randn(8, 6)
    weights[0].grad = grad
    optimizer.step()
    optimizer.param_groups[0]["parts"], weights[1].requires_grad_().grad = 2, grad
    optimizer.step()
    first, second = muon.update_of(grad), muon.update_of(grad, parts=2)
    torch.testing.assert_close(
        -torch.stack(weights).double(), torch.stack([first + second, second]), rtol=0, atol=1e-4
    )


@pytest.mark.parametrize(
    "build", [Muon, lambda weights, **options: ComposedOptimizer(weights, Muon, **options)]
)
@pytest.mark.parametrize(
    ("weight", "options", "message"),
    [
        (torch.ones(3), {}, "optimizer_class=FusedAdamW"),
        (torch.ones(3, 3, dtype=torch.complex64), {}, "real matrices"),
        (torch.ones(4, 3), {"parts": 3}, "does not divide the 4"),
        (torch.ones(4, 3), {"parts": (1, 2)}, "does not divide the 4"),
        (torch.ones(4, 3), {"parts": 0}, "positive count"),
        (torch.ones(4, 3), {"parts_dim": 0}, "parts_dim must be one of"),
        (torch.ones(4, 3), {"matmul_dtype": torch.float16}, "matmul_dtype must be one of"),
        (torch.ones(4, 3), {"adjust_lr_fn": "rms"}, "adjust_lr_fn must be one of"),
        (torch.ones(4, 3), {"ns_steps": 100}, "from 0 to 99"),
        (torch.ones(4, 3), {"ns_coefficients": (1, 2)}, "three numbers"),
        (torch.ones(4, 3), {"ns_coefficients": [(1, 2, 3)] * 6}, "Raise ns_steps"),
        (torch.ones(4, 3), {"momentum": -1}, "0 or more"),
        (torch.ones(4, 3).half(), {"master_dtype": INT16}, "For fp16 weights"),
    ],
)
def test_what_cannot_work_is_refused_when_it_is_built(build, weight, options, message):
    with pytest.raises(GradkitError, match=message):
        build([nn.Parameter(weight)], **options)


def test_autocast_and_inference_mode_change_nothing():
    def trained(context):
        weight = nn.Parameter(torch.zeros(8, 32))
        optimizer = Muon([weight], matmul_dtype=FP32)
        for step, around in enumerate((context, contextlib.nullcontext)):
            weight.grad = gradient(step, 0, weight.shape)
            with around():
                optimizer.step()
        return weight

    for context in (torch.inference_mode, lambda: torch.autocast("cpu")):
        assert torch.equal(trained(context), trained(contextlib.nullcontext))


def test_the_helper_knows_transposed_layers_parametrised_convolutions_and_padded_vectors():
    transformers = pytest.importorskip("transformers")
    model = nn.Module()
    model.fused, model.mix = transformers.Conv1D(12, 6), nn.Parameter(torch.ones(1, 1, 4))
    model.conv = nn.utils.parametrizations.weight_norm(nn.Conv1d(4, 4, 3, bias=False))
    fused, conv, rest = muon_groups(model, parts={"fused": 3})
    assert (fused["parts_dim"], conv["flatten"], len(rest["params"])) == (-1, True, 3)
    with pytest.raises(GradkitError, match="must list modules"):
        muon_groups(model, output="head")


def test_adamws_state_is_refused():
    weight = nn.Parameter(torch.ones(2, 2))
    weight.grad, other = torch.ones(2, 2), FusedAdamW([weight])
    other.step()
    with pytest.raises(GradkitError, match="not Muon's"):
        Muon([weight]).load_state_dict(other.state_dict())


def test_owners_of_llama3_are_balanced_by_arithmetic_in_each_batch():
    def parameter(shape):
        rows = shape[0] // 8
        runs = [(((rank * rows, rows),), ((0, shape[1]),)) for rank in range(8)]
        regions = tuple(Region(shape, own, order=(0, 1)) for own in runs)
        return Holdings("", regions, range(8), is_cut_anywhere=False, is_tied=False)

    shapes = [shape for layer in layers_of("llama3-8b")[1:-1] for shape in layer if len(shape) == 2]
    cost = lambda rows, columns: newton_schulz.arithmetic(rows, columns, 5, BF16)  # noqa: E731
    holdings = dict(enumerate(map(parameter, shapes)))
    for batch in schedule.batches_of(holdings, Cutting(1, -2, False), cost, schedule.DEVICE_OWNED_ELEMENTS):
        loads, elements = torch.zeros(2, 8, dtype=FP64)
        for _, (_, rows, columns), owner in batch.matrices:
            loads[owner] += min(rows, columns) ** 2 * (2 * max(rows, columns) + min(rows, columns))
            elements[owner] += rows * columns
        assert loads.max() < 1.1 * loads.mean()
        assert elements.max() <= 4096 * 14336


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv, self.mix, self.norm = nn.Linear(4, 12), nn.Conv1d(4, 4, 3, bias=False), nn.LayerNorm((4, 4))
        self.experts, self.experts_bias = nn.Parameter(torch.ones(2, 4, 4)), nn.Parameter(torch.ones(2, 4))
        self.out = nn.Linear(4, 4, bias=False)


def test_the_helper_keeps_embeddings_vectors_and_the_output_layer_for_adamw():
    def sorted_by(model, **arguments):
        groups = muon_groups(model, **arguments)
        ComposedOptimizer([dict(group) for group in groups])
        return [(g.pop("optimizer_class"), [name for name, _ in g.pop("params")], g) for g in groups]

    model = nn.Module()
    model.pos_embed, model.tokens = nn.Parameter(torch.ones(1, 3, 4)), nn.Embedding(9, 4)
    model.blocks = nn.ModuleList([Block()])
    vectors = [f"blocks.0.{name}" for name in ("experts_bias", "qkv.bias", "norm.weight", "norm.bias")]
    expected = [
        (Muon, ["blocks.0.experts", "blocks.0.out.weight"], {"lr": 2}),
        (Muon, ["blocks.0.qkv.weight"], {"lr": 2, "parts": 3}),
        (Muon, ["blocks.0.mix.weight"], {"lr": 2, "flatten": True}),
        (FusedAdamW, ["pos_embed", "tokens.weight", *vectors], {"lr": 3}),
    ]
    arguments = {"muon": {"lr": 2}, "adamw": {"lr": 3}, "parts": {"qkv": 3}}
    assert sorted_by(model, **arguments) == expected
    model.head = nn.Linear(4, 9, bias=False)
    assert sorted_by(model, **arguments)[-1][1] == [*expected[-1][1], "head.weight"]
    assert "head.weight" in sorted_by(model, output=[])[0][1]
    model.get_output_embeddings = lambda: model.blocks[0].out
    assert "blocks.0.out.weight" in sorted_by(model)[-1][1]
    with pytest.raises(GradkitError, match="matches"):
        muon_groups(model, parts={"qvk": 3})
