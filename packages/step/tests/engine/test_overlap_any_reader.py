"""With `overlap_gather`, any reader gets current weights, and compiled blocks keep the overlap."""

import copy
import io
import itertools
import math
import os
import shutil
import warnings
from contextlib import contextmanager
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.tensor import Replicate, distribute_tensor
from torch.utils.checkpoint import checkpoint

from gradkit.grad_buffers import GradBuffers
from gradkit.grad_buffers.weights.sharded import FlatWeights
from gradkit.step import ComposedOptimizer
from testing.layouts import device_mesh

LONG = os.environ.get("GRADKIT_LONG") == "1"


@contextmanager
def late_gathers():
    """The real gathers run, but their weights are NaN until they are waited for. Gives those that are so."""
    gather, late = FlatWeights.gather, set()

    def gather_late(weights):
        gather(weights)
        weights.wait()
        arrived = weights._flat.clone()
        weights._flat.fill_(math.nan)
        late.add(weights)
        weights._gather = mock.Mock(wait=lambda: (weights._flat.copy_(arrived), late.remove(weights)))

    with mock.patch.object(FlatWeights, "gather", gather_late), warnings.catch_warnings():
        warnings.filterwarnings("error", module="gradkit|.*test_overlap")
        yield late


def sharded(model, **options):
    buffers = GradBuffers(model, shard="dp", bucket_bytes=1, overlap_gather=True, **options)
    return buffers, ComposedOptimizer(model, torch.optim.SGD, lr=0.1)


def assert_trains_as_one_process(run, optimizer, reference, before_step=lambda step: None, steps=4):
    expected = torch.optim.SGD(reference.parameters(), lr=0.1)
    for step, batch in enumerate(torch.randn(steps, 2, 3, 4, generator=torch.Generator().manual_seed(1))):
        before_step(step)
        output, wanted = run(batch[dist.get_rank()]), reference(batch.double())
        torch.testing.assert_close(output, wanted[dist.get_rank()].float())
        for result, each in ((output, optimizer), (wanted, expected)):
            result.square().mean().backward()
            each.step()
            each.zero_grad()


class ReadsItsTable(nn.Module):
    def __init__(self, read):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.table, self.read = nn.Linear(4, 4), nn.Embedding(4, 4), read
        self.kept = [self.table.weight]

    def forward(self, inputs):
        return self.read(self, self.first(inputs)).tanh()


READS = {
    "attribute": lambda model, x: x @ model.table.weight,
    "kept in a list": lambda model, x: x @ model.kept[0].T,
    "parameters()": lambda model, x: x @ next(model.table.parameters()),
    "inside a list": lambda model, x: x @ torch.cat([model.table.weight, model.first.weight])[:4],
    "keyword": lambda model, x: nn.functional.linear(x, weight=model.table.weight),
    "data": lambda model, x: x @ model.table.weight.data + model.table.weight.sum(),
}


def parent_reads_a_table():
    for read in READS.values():
        with late_gathers() as late:
            model = ReadsItsTable(read)
            reference, (_, optimizer) = copy.deepcopy(model).double(), sharded(model)
            model.table(torch.tensor([0]))  # once, for a log
            assert_trains_as_one_process(model, optimizer, reference)
            model.zero_grad()
            assert len(late) == 3


def test_a_parent_reads_current_weights_of_a_child_that_was_called_once(ranks):
    ranks(2, parent_reads_a_table)


def saved_and_loaded(value):
    torch.save(value, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


def reads_between_steps():
    reads = [
        lambda model: model.weight.detach(),
        lambda model: torch.from_numpy(model.weight.numpy(force=True)),
        lambda model: copy.deepcopy(model).weight,
        lambda model: saved_and_loaded(model).weight,
        lambda model: model.state_dict()["weight"],
        lambda model: model.double().weight.float(),
    ]
    with late_gathers() as late:
        model = nn.Linear(2, 2, bias=False)
        nn.init.zeros_(model.weight)
        buffers, optimizer = sharded(model)
        for step, read in enumerate(reads, 1):
            model.weight.sum().backward()
            optimizer.step()
            assert isinstance(model.weight, nn.Parameter)
            assert (model.weight.shape, model.weight.grad.shape, len(late)) == ((2, 2), (2, 2), 1)
            seen = read(model)
            assert {type(seen), type(model.weight)} <= {nn.Parameter, torch.Tensor}
            torch.testing.assert_close(seen, torch.full((2, 2), -0.1 * step))
        buffers.close()


def test_weights_are_current_outside_any_forward(ranks):
    ranks(2, reads_between_steps)


def reads_a_dtensor():
    mesh = device_mesh(dp=2, tp=1)
    with late_gathers() as late:
        model = nn.ParameterList([distribute_tensor(torch.zeros(4), mesh["tp"], [Replicate()])])
        _, optimizer = sharded(model, mesh=mesh)
        for step, read in enumerate([lambda w: w.to_local(), lambda w: (w * 1).to_local()] * 2, 1):
            model[0].sum().backward()
            optimizer.step()
            assert late
            with torch.set_grad_enabled(step > 2):
                torch.testing.assert_close(read(model[0]) + 0, torch.full((4,), -0.1 * step))


def test_a_dtensor_and_its_local_tensor_wait(ranks):
    ranks(2, reads_a_dtensor)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = nn.Linear(4, 4)

    def forward(self, inputs):
        return inputs + self.inner(inputs).tanh()


class CheckpointsInside(Block):
    def forward(self, inputs):
        return inputs + checkpoint(self.inner, inputs, use_reentrant=False).tanh()


class Stack(nn.Module):
    def __init__(self, block, count, call=lambda block, x: block(x)):
        super().__init__()
        torch.manual_seed(0)
        self.blocks, self.call = nn.ModuleList(block() for _ in range(count)), call
        self.before_block = lambda: None

    def forward(self, inputs):
        for block in self.blocks:
            self.before_block()
            inputs = self.call(block, inputs)
        return inputs


def in_place(block, **options):
    block.compile(**options)
    return block


def forward_alone(block, **options):
    block.forward = torch.compile(block.forward, **options)
    return block


def torchs_own():
    return nn.Sequential(nn.Linear(4, 4), nn.Tanh())


def checkpointed(block, inputs):
    return checkpoint(block, inputs, use_reentrant=False)


# More blocks than Dynamo would compile a function for, if they differed.
MODELS = {
    "plain": lambda: Stack(Block, 10),
    "torch's own": lambda: Stack(torchs_own, 3),
    "checkpoint inside": lambda: Stack(CheckpointsInside, 3),
    "checkpoint outside": lambda: Stack(Block, 3, checkpointed),
    "checkpoint wrapper": lambda: Stack(lambda: checkpoint_wrapper(Block()), 3),
}
WAYS = {"in place": in_place, "wrapped": torch.compile, "forward": forward_alone}
MOMENTS = {"before the buffers": None, "after the buffers": 0, "after a step": 1}


def compiled_blocks_overlap(kind, way, moment, backend):
    torch.compiler.reset()
    graphs, model, seen = [], MODELS[kind](), []
    reference = copy.deepcopy(model).double()

    def counted(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend(backend)(graph, inputs)

    def compile_blocks(step):
        seen.clear()
        for index, block in enumerate(model.blocks if step == MOMENTS[moment] else ()):
            model.blocks[index] = WAYS[way](block, backend=counted, fullgraph=True)

    with late_gathers() as late:
        compile_blocks(None)
        _, optimizer = sharded(model)
        model.before_block = lambda: seen.append(len(late))
        assert_trains_as_one_process(model, optimizer, reference, compile_blocks)
    # Each block's weight and bias were still travelling when the one before it had run.
    assert seen == list(range(2 * len(model.blocks), 0, -2))
    assert 1 <= len(graphs) <= 2  # the first block's input needs no gradient


SOME_CASES = [
    ("plain", "in place", "after a step"),
    ("plain", "wrapped", "before the buffers"),
    ("torch's own", "wrapped", "after a step"),
    ("checkpoint inside", "in place", "before the buffers"),
    ("checkpoint outside", "forward", "after the buffers"),
    ("checkpoint wrapper", "wrapped", "after the buffers"),
]


def each_way_to_compile():
    for case in itertools.product(MODELS, WAYS, MOMENTS) if LONG else SOME_CASES:
        try:
            compiled_blocks_overlap(*case, "aot_eager" if LONG or "checkpoint" in case[0] else "eager")
        except Exception as error:
            raise AssertionError(case) from error


@pytest.mark.slow
def test_blocks_compiled_fullgraph_keep_the_overlap(ranks):
    ranks(2, each_way_to_compile, timeout=600)


def compiled_whole():
    def training_step(model):
        return torch.compile(lambda x: model(x) + 0, backend="eager", fullgraph=True)

    for build in (lambda: Stack(Block, 2), torchs_own):
        for wrap in (training_step, lambda model: torch.compile(model, backend="eager", fullgraph=True)):
            torch.compiler.reset()
            torch.manual_seed(0)
            with late_gathers(), torch._dynamo.config.patch(recompile_limit=2):
                model = build()
                reference, (_, optimizer) = copy.deepcopy(model).double(), sharded(model)
                assert_trains_as_one_process(wrap(model), optimizer, reference)


@pytest.mark.slow
def test_a_model_that_is_one_graph_waits_for_all_weights(ranks):
    ranks(2, compiled_whole)


def compiled_code_reads_a_table(backend):
    by_attribute = torch.compile(lambda model, x: x * model.table.weight[0], backend=backend, fullgraph=True)
    by_argument = torch.compile(lambda weight, x: x * weight[0], backend=backend, fullgraph=True)
    for read in (by_attribute, lambda model, x: by_argument(model.table.weight, x)):
        torch.compiler.reset()
        with late_gathers(), torch._dynamo.config.patch(recompile_limit=2):
            model, reference = ReadsItsTable(read), ReadsItsTable(lambda m, x: x * m.table.weight[0]).double()
            _, optimizer = sharded(model)
            model.table(torch.tensor([0]))
            with pytest.warns(UserWarning, match="wait_for_weights") as caught:
                assert_trains_as_one_process(model, optimizer, reference)
            assert len([each for each in caught if "gathered" in str(each.message)]) == 1


def test_compiled_code_that_reads_another_modules_weight_ends_the_overlap_loudly(ranks):
    ranks(2, compiled_code_reads_a_table, "aot_eager")


@pytest.mark.slow
@pytest.mark.skipif(not (LONG and shutil.which("g++")), reason="needs GRADKIT_LONG=1 and a C++ compiler")
def test_with_inductor(ranks):
    ranks(2, compiled_blocks_overlap, "plain", "wrapped", "after a step", "inductor", timeout=600)
    ranks(2, compiled_code_reads_a_table, "inductor", timeout=600)
