"""The ways in which real models run backward: checkpointed, compiled, sparse, interrupted and under DDP."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.checkpoint import checkpoint

from gradkit.grad_buffers import GradBuffers
from testing.buffers import assert_gradients, batch, every_path, give, mlp


def plain(model, x):
    model(x).square().sum().backward()


def shared_and_checkpointed(model, x, reentrant=True):
    hidden = model[:2](x)
    for _ in range(2):
        hidden = checkpoint(model[2], hidden, use_reentrant=reentrant).sin()
    checkpoint(model[3:], hidden, use_reentrant=reentrant).square().sum().backward()


def not_reentrant(model, x):
    shared_and_checkpointed(model, x, reentrant=False)


def with_graph(model, x):
    model(x).square().sum().backward(create_graph=True)


def compiled_whole(model, x):
    plain(torch.compile(model, backend="aot_eager"), x)


def compiled_by_block(model, x):
    model[3] = torch.compile(model[3], backend="aot_eager")  # replaced after set-up, harmlessly
    plain(model, x)


def trains_as_one_process(name):
    run, reference = globals()[name], mlp(torch.float64)
    eager = plain if "compiled" in name else run
    eager(reference, torch.cat([batch(rank, dtype=torch.float64) for rank in range(2)]))
    for path in every_path().values():
        model = mlp()
        buffers = GradBuffers(model, bucket_bytes=512, **path)
        run(model, batch(dist.get_rank()))
        assert_gradients(buffers, model.parameters(), [p.grad / 2 for p in reference.parameters()], 1e-5)


@pytest.mark.parametrize(
    "run",
    [
        shared_and_checkpointed,
        not_reentrant,
        with_graph,
        pytest.param(compiled_whole, marks=pytest.mark.slow),
        compiled_by_block,
    ],
)
def test_ways_to_run_backward(ranks, run):
    ranks(2, trains_as_one_process, run.__name__)


def two_reentrant_segments():
    for path in every_path().values():
        model = nn.ParameterList([torch.tensor(2.0)])
        buffers = GradBuffers(model, **path)
        x = torch.ones((), requires_grad=True)
        for _ in range(2):
            x = checkpoint(model[0].mul, x, use_reentrant=True)
        x.backward()
        assert_gradients(buffers, model, [4], 0)


def test_two_reentrant_segments_may_share_a_parameter(ranks):
    ranks(2, two_reentrant_segments, timeout=60)


def test_a_sparse_gradient_of_single_elements_reaches_its_own_parameter():
    vectors = [nn.Parameter(torch.ones(3)) for _ in range(4)]
    buffers = GradBuffers(vectors)
    for size, vector in enumerate(vectors, 1):
        (torch.gather(vector, 0, torch.tensor([1, 1, 2]), sparse_grad=True).sum() * size).backward()
    assert [buffers.full_grad(vector).tolist() for vector in vectors] == [[0, 2 * n, n] for n in range(1, 5)]


def sparse_and_added():
    rank = dist.get_rank()
    for path in every_path().values():
        table = nn.Embedding(4, 40, sparse=True, dtype=torch.bfloat16)
        buffers = GradBuffers(table, **path)
        with buffers.no_sync():
            table(torch.tensor([rank, 3, 3])).sum().backward()
        buffers.add(table.weight, torch.autograd.grad(table.weight.sum(), table.weight))
        table(torch.tensor([2])).sum().backward()
        assert_gradients(buffers, [table.weight], [torch.tensor([[1.5], [1.5], [2], [3]]).expand(4, 40)], 0)


def test_sparse_gradients_and_those_that_no_hook_saw_add_up(ranks):
    ranks(2, sparse_and_added, timeout=60)


def interrupted():
    def fail(_):
        raise MemoryError

    rank = dist.get_rank()
    for path in every_path().values():
        model = mlp()
        buffers = GradBuffers(model, bucket_bytes=512, **path)
        hidden = model[: [3, 6][rank]](batch(0))  # rank 1 fails before its first gradient
        hidden.register_hook(fail)
        with pytest.raises(MemoryError):
            model[[3, 6][rank] :](hidden).sum().backward()
        buffers.zero()
        give(model.parameters(), [1 + 2 * rank] * 8)
        assert_gradients(buffers, model.parameters(), [2] * 8, 0)


@pytest.mark.slow
def test_zero_recovers_from_a_backward_that_failed_at_different_places(ranks):
    ranks(2, interrupted, timeout=60)


def ddp_without_the_hook():
    rank = dist.get_rank()
    for path in every_path().values():
        ddp = nn.parallel.DistributedDataParallel(nn.Linear(5, 1))
        buffers = GradBuffers(ddp, **path)
        ddp(torch.full([5], 1.0 + 2 * rank)).backward()
        assert_gradients(buffers, ddp.parameters(), [2, 1], 0)


def test_a_ddp_needs_no_hook(ranks):
    ranks(2, ddp_without_the_hook, timeout=60)


def test_dynamo_traces_nothing_of_the_buffers():
    graphs, model = [], mlp()
    buffers = GradBuffers(model, bucket_bytes=512)

    @torch.compile(backend=lambda graph, _: graphs.append(graph) or graph)
    def step(x):
        model(x).square().sum().backward()
        buffers.finish()

    step(batch(0))
    plain(reference := mlp(), batch(0))
    assert len(graphs) == 1
    assert_gradients(buffers, model.parameters(), [p.grad for p in reference.parameters()])
