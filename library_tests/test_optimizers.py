"""torchao's, bitsandbytes' and schedule-free optimizers, against the same ones alone in one process."""

import copy
import os

import pytest
import torch
import torch.distributed.checkpoint as dcp
from bitsandbytes import optim as bnb
from schedulefree import AdamWScheduleFree, RAdamScheduleFree, SGDScheduleFree
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, distribute_tensor
from torch.utils._pytree import tree_leaves
from torchao import optim as ao

from gradkit.grad_buffers import GradBuffers
from gradkit.step import ComposedOptimizer, SkipNonFinite, load_checkpoint, save_checkpoint
from testing.buffers import assert_near
from testing.checkpoints import assert_identical, reloaded
from testing.layouts import device_mesh

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled", "ignore:Detected an existing")

KINDS = {
    "ao.AdamW8bit": ao.AdamW8bit,
    "ao.AdamW4bit": ao.AdamW4bit,
    "ao.AdamWFp8": ao.AdamWFp8,
    "bnb.AdamW8bit": bnb.AdamW8bit,
    "bnb.Lion8bit": bnb.Lion8bit,
    "AdamWScheduleFree": AdamWScheduleFree,
    "RAdamScheduleFree": RAdamScheduleFree,
    "SGDScheduleFree": SGDScheduleFree,
}
PATHS = {
    "no buffers": None,
    "all-reduce": {},
    "tensors": {"shard": "dp", "split": "tensors"},
    "zero-2": {"shard": "dp", "split": "tensors", "zero_stage": 2, "overlap_gather": True},
    "elements": {"shard": "dp", "bucket_bytes": 1},
    "fsdp": None,
}
STEPS = 7  # RAdam stands still at first


def model_of(dtype, seed=0):
    torch.manual_seed(seed)
    return torch.nn.Linear(128, 64).to(dtype)


def build(kind, path, dtype, seed=0, **options):
    model = model_of(dtype, seed)
    if path == "fsdp":
        fully_shard(model, mesh=device_mesh(dp=2))
    if PATHS[path] is not None:
        GradBuffers(model, **PATHS[path])
    groups = [{"params": [model.weight], "lr": 0.02}, {"params": [model.bias]}]
    elementwise = path == "elements"
    return model, ComposedOptimizer(
        groups, kind, lr=0.01, stages=[SkipNonFinite()], elementwise=elementwise, **options
    )


def alone(kind, dtype):
    model = model_of(dtype)
    return model, kind([{"params": [model.weight], "lr": 0.02}, {"params": [model.bias]}], lr=0.01)


def train(model, optimizer, steps):
    """Returns the weights to evaluate."""
    getattr(optimizer, "train", list)()
    for step in steps:
        for p in model.parameters():
            grad = torch.randn(p.shape, generator=torch.Generator().manual_seed(step)).bfloat16().to(p.dtype)
            is_sharded = isinstance(p, DTensor)
            p.grad = (
                distribute_tensor(grad, p.device_mesh, p.placements, src_data_rank=None)
                if is_sharded
                else grad
            )
        optimizer.step()
        optimizer.zero_grad()
    getattr(optimizer, "eval", list)()
    return [(p.full_tensor() if isinstance(p, DTensor) else p).detach().clone() for p in model.parameters()]


def forms(state):
    values = [v.to_local() if isinstance(v, DTensor) else v for v in tree_leaves(dict(sorted(state.items())))]
    return [(type(value), getattr(value, "dtype", None)) for value in values]


def through_state_dicts(_, saving, loading):
    loading[0].load_state_dict(copy.deepcopy(saving[0].state_dict()))
    loading[1].load_state_dict(reloaded(getattr(saving[1], "shard_state_dict", saving[1].state_dict)()))


def through_a_whole_state(_, saving, loading):
    loading[0].load_state_dict(copy.deepcopy(saving[0].state_dict()))
    loading[1].load_state_dict(reloaded(saving[1].consolidate_state_dict()))


def through_a_checkpoint(folder, saving, loading):
    save_checkpoint(folder / "ours", *saving)
    load_checkpoint(folder / "ours", *loading)


def through_torch(folder, saving, loading):
    dcp.save(dict(enumerate(get_state_dict(*saving))), checkpoint_id=folder / "torchs")
    dcp.load(dicts := dict(zip("01", get_state_dict(*loading), strict=True)), checkpoint_id=folder / "torchs")
    set_state_dict(*loading, model_state_dict=dicts["0"], optim_state_dict=dicts["1"])


def steps_and_resumes(name, path, folder):
    kind, is_quantised = KINDS[name], "ScheduleFree" not in name
    for dtype, options in (
        (torch.float32, {}),
        (torch.bfloat16, {"master_dtype": None}),
        (torch.bfloat16, {}),
    ):
        if options and is_quantised and path == "fsdp":
            continue  # see `fail_alone_under_fsdp`
        plain = alone(kind, dtype)
        if not options:  # masters make it a run in fp32
            plain[0].float()
        train(*plain, range(2))
        saving = build(kind, path, dtype, **options)
        train(*saving, range(2))
        resumed = []
        for route in (through_state_dicts, through_a_whole_state, through_a_checkpoint, through_torch):
            loading = build(kind, path, dtype, seed=1, **options)
            if is_quantised and path == "elements" and route in (through_a_whole_state, through_torch):
                with pytest.raises(BaseException, match="own shard"):
                    route(folder, saving, loading)
                continue
            route(folder, saving, loading)
            for ours, theirs in zip(loading[0].parameters(), saving[0].parameters(), strict=True):
                assert forms(loading[1].state.get(ours, {})) == forms(saving[1].state.get(theirs, {})), route
            resumed.append(train(*loading, range(2, STEPS)))
        found, expected = train(*saving, range(2, STEPS)), train(*plain, range(2, STEPS))
        assert_identical(resumed, [found] * len(resumed))
        for ours, theirs, first in zip(found, expected, model_of(dtype).parameters(), strict=True):
            assert not torch.equal(ours, first)
            assert_near(ours, theirs.to(dtype), 1e-6 if dtype == torch.float32 else 0, (dtype, options))
        if own := options and saving[1].state.get(saving[0].weight):
            assert forms(own) == forms(plain[1].state[plain[0].weight])


def on_paths(name, paths, folder):
    # torchao compiles its update for every shape and dtype, which takes minutes.
    with torch.compiler.set_stance("default" if os.environ.get("GRADKIT_LONG") else "force_eager"):
        for path in paths:
            try:
                steps_and_resumes(name, path, folder)
            except BaseException as error:
                raise AssertionError(path) from error


@pytest.mark.parametrize("name", KINDS)
def test_it_steps_saves_and_resumes_in_one_process(name, tmp_path):
    on_paths(name, ["no buffers"], tmp_path)


@pytest.mark.parametrize("name", ["ao.AdamW8bit", "bnb.AdamW8bit", "AdamWScheduleFree"])
def test_it_steps_saves_and_resumes_on_every_path(name, ranks, tmp_path):
    ranks(2, on_paths, name, ["all-reduce", "tensors", "zero-2", "elements"], tmp_path, timeout=900)


@pytest.mark.parametrize("name", ["ao.AdamW8bit", "AdamWScheduleFree"])
def test_it_steps_saves_and_resumes_under_fsdp(name, ranks, tmp_path):
    ranks(2, on_paths, name, ["fsdp"], tmp_path, timeout=900)


def fail_alone_under_fsdp():
    for kind, dtype in ((ao.AdamW8bit, torch.bfloat16), (bnb.AdamW8bit, torch.float32)):
        model = fully_shard(model_of(dtype), mesh=device_mesh(dp=2))
        with (
            torch.compiler.set_stance("force_eager"),
            pytest.raises(RuntimeError, match=r"dtype|DTensor|sharding strategy"),
        ):
            train(model, kind(model.parameters()), range(1))


def test_what_the_manual_rules_out_fails_without_gradkit_too(ranks):
    ranks(2, fail_alone_under_fsdp)


@pytest.mark.parametrize("name", ["ao.AdamW8bit", "bnb.AdamW8bit", "AdamWScheduleFree"])
def test_the_state_of_the_plain_optimizer_loads(name):
    with torch.compiler.set_stance("force_eager"):
        train(*(plain := alone(KINDS[name], torch.bfloat16)), range(2))
        loading = build(KINDS[name], "all-reduce", torch.bfloat16, seed=1, master_dtype=None)
        loading[0].load_state_dict(plain[0].state_dict())
        loading[1].load_state_dict(plain[1].state_dict())  # and shares no memory with it afterwards
        assert_identical(train(*loading, range(2, 4)), train(*plain, range(2, 4)))


def test_torchao_compiles_its_update_inside_the_step():
    from torch._dynamo.utils import counters

    model, twin = (torch.nn.Linear(128, 64, bias=False) for _ in range(2))
    twin.load_state_dict(model.state_dict())
    torch.compiler.reset()  # the long form has compiled it already
    counters.clear()
    found = train(model, ComposedOptimizer(model, ao.AdamW8bit), range(2))
    assert counters["stats"]["unique_graphs"] == 1
    assert_identical(found, train(twin, ao.AdamW8bit(twin.parameters()), range(2)))
