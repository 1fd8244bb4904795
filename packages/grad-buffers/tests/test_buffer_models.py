"""What real models and careless users do to the buffers."""

import copy
import gc
import pickle
import weakref

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.checkpoint import checkpoint

from gradkit.core import GradkitError
from gradkit.grad_buffers import GradBuffers
from gradkit.norms import grad_norm
from testing.buffers import assert_gradients, assert_near, batch, every_path, give, mlp, weights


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
    "run", [shared_and_checkpointed, not_reentrant, with_graph, compiled_whole, compiled_by_block]
)
def test_ways_to_run_backward(ranks, run):
    ranks(2, trains_as_one_process, run.__name__)


def unusual_gradients():
    def fail(_):
        raise MemoryError

    rank = dist.get_rank()
    for path in every_path().values():
        table = nn.Embedding(4, 40, sparse=True, dtype=torch.bfloat16)
        buffers = GradBuffers(table, **path)
        with buffers.no_sync():
            table(torch.tensor([rank, 3, 3])).sum().backward()
        buffers.add(table.weight, torch.autograd.grad(table.weight.sum(), table.weight))
        table(torch.tensor([2])).sum().backward()
        assert_gradients(buffers, [table.weight], [torch.tensor([[1.5], [1.5], [2], [3]]).expand(4, 40)], 0)

        model = mlp()
        buffers = GradBuffers(model, bucket_bytes=512, **path)
        hidden = model[: [3, 6][rank]](batch(0))  # rank 1 fails before its first gradient
        hidden.register_hook(fail)
        with pytest.raises(MemoryError):
            model[[3, 6][rank] :](hidden).sum().backward()
        buffers.zero()
        give(model.parameters(), [1 + 2 * rank] * 8)
        assert_gradients(buffers, model.parameters(), [2] * 8, 0)

        ddp = nn.parallel.DistributedDataParallel(nn.Linear(5, 1))
        buffers = GradBuffers(ddp, **path)
        ddp(torch.full([5], 1.0 + 2 * rank)).backward()
        assert_gradients(buffers, ddp.parameters(), [2, 1], 0)


def test_sparse_added_and_interrupted_gradients_and_ddp_without_the_hook(ranks):
    ranks(2, unusual_gradients, timeout=60)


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


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (GradBuffers, "0.weight already has"),
        (lambda model: model.bfloat16(), "0.weight was torch.float32"),
        (lambda model: setattr(model[3], "bias", nn.Parameter(torch.ones(11))), "3.bias was replaced"),
        (lambda model: model.append(nn.Linear(3, 3)), "6.weight was replaced or added"),
    ],
)
def test_misuse_names_the_parameter(misuse, message):
    model = mlp()
    buffers = GradBuffers(model)
    with pytest.raises(GradkitError, match=message):  # noqa: PT012 - either call may notice
        misuse(model)
        buffers.finish()


@pytest.mark.parametrize(
    "options", [{"zero_stage": 2}, {"zero_stage": 3}, {"split": "rows"}, {"shard": "tp"}, {"bucket_bytes": 0}]
)
def test_bad_arguments(options):
    with pytest.raises(GradkitError, match=r"zero_stage|split|Unknown axis|bucket_bytes"):
        GradBuffers(mlp(), **options)


def test_buffers_live_as_long_as_the_model():
    model = weights(4)
    GradBuffers(model)
    gc.collect()
    give(model, [3])
    assert_near(model[0].grad, 3)
    assert_near(grad_norm(model), 6)
    memory = weakref.ref(model[0].main_grad.untyped_storage())
    del model
    gc.collect()
    assert memory() is None


def test_close_releases_hooks_and_memory():
    model = weights(4)
    buffers = GradBuffers(model)
    give(model, [3])
    memory = weakref.ref(model[0].main_grad.untyped_storage())
    buffers.close()
    gc.collect()
    assert memory() is None
    assert not vars(model[0])
    give(model, [1])
    assert_near(model[0].grad, 1)
    with pytest.raises(GradkitError, match="closed"):
        buffers.finish()


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda each: pickle.loads(pickle.dumps(each))])
def test_a_copy_of_a_parameter_has_its_own_gradient(duplicate):
    for parameter in (weights(4)[0], torch.ones(4, requires_grad=True)):
        GradBuffers([parameter])
        give([parameter], [3])
        other = duplicate(parameter)
        other.grad = None  # torch copies that of a plain tensor
        give([other], [1])
        assert (grad_norm(other), grad_norm(parameter)) == (2, 6)
