import json

import pytest
import torch
import torch.distributed as dist

from gradkit.core import Mesh
from gradkit.grad_buffers import GradBuffers
from gradkit.grad_buffers.buffers import store_behind
from gradkit.step import ComposedOptimizer
from gradkit.tools.bench.handover_model import handover_model
from gradkit.tools.choices import WireName
from gradkit.tools.shapes import MODELS
from testing.collectives import over_sockets, record_collectives
from testing.command import gradkit
from testing.memory import live_bytes

LAYERS = [[(200, 120), (200,)], [(77, 201), (77,)], [(3, 77)]]
BUCKET_BYTES = 80_000
STORED = ("weights", "gradients", "optimizer")


def planned(*flags):
    status, output, errors = gradkit("plan", "--json", *flags)
    assert status == 0, errors
    return json.loads(output)


@over_sockets()
def really_run(path, wire):
    where = {
        "replicate": {},
        "zero1": {"shard": "dp"},
        "zero2": {"shard": "dp", "zero_stage": 2},
        "hsdp": {"mesh": Mesh.create({"r": 2, "s": 2}), "replicate": "r", "shard": "s"},
    }[path]
    model = handover_model(LAYERS, dist.get_rank(), torch.bfloat16, torch.device("cpu"))
    buffers = GradBuffers(model, wire=WireName(wire).dtype, hosts=2, bucket_bytes=BUCKET_BYTES, **where)
    optimizer = ComposedOptimizer(model.parameters())
    with record_collectives() as calls:
        with buffers.no_sync():
            model(torch.zeros(())).backward()
        model(torch.zeros(())).backward()
        optimizer.step()
    sends = [(call.peer // 2 == dist.get_rank() // 2, call.sent) for call in calls if call.name == "send"]
    measured = {
        "buckets": len(store_behind(buffers).buckets),
        "sent_inside_hosts": sum(nbytes for inside, nbytes in sends if inside),
        "sent_between_hosts": sum(nbytes for inside, nbytes in sends if not inside),
        "stored": live_bytes(),
    }
    buffers.close()
    del model, buffers, optimizer
    return {**measured, "stored": measured["stored"] - live_bytes()}


def test_the_plan_holds_in_a_real_run(ranks, monkeypatch):
    monkeypatch.setitem(MODELS, "ragged", lambda: LAYERS)
    flags = [
        "--mesh=dp=4",
        "--ranks-per-host=2",
        "--microbatches=2",
        "--backend=gloo",
        f"--bucket-bytes={BUCKET_BYTES}",
    ]
    costs = {(cost["path"], cost["wire"]): cost for cost in planned("--model=ragged", *flags)["costs"]}
    for case in [
        ("replicate", "full"),
        ("replicate", "int8"),
        ("zero1", "bf16"),
        ("zero2", "fp16"),
        ("hsdp", "bf16"),
    ]:
        runs, cost = ranks(4, really_run, *case), costs[case]
        mean = {key: sum(run[key] for run in runs) / 4 for key in runs[0]}
        for key in ("buckets", "sent_inside_hosts", "sent_between_hosts"):
            assert mean[key] == pytest.approx(cost[key], rel=0.01), (case, key)
        assert mean["stored"] == pytest.approx(sum(cost[key] for key in (*STORED, "staging")), rel=0.1), case


def test_communicators_are_counted_by_what_their_algorithm_connects():
    def gigabytes(*flags):
        costs = planned("--model=tiny", *flags)["costs"]
        return {(cost["path"], cost["wire"]): cost["communicators"] / 1e9 for cost in costs}

    one_node, ring = gigabytes("--mesh=dp=8"), 3.3 / 7
    assert one_node["zero1", "full"] == pytest.approx(ring)
    assert one_node["zero1", "bf16"] == one_node["hsdp", "bf16"] == pytest.approx(3.3 + ring)
    four_nodes = gigabytes("--mesh=dp=32")
    assert four_nodes["hsdp", "full"] == pytest.approx(2 * ring)
    assert four_nodes["zero1", "bf16"] == pytest.approx(3.3 + 2 * ring + 3 * ring / 16)
    assert (
        set(gigabytes("--mesh=dp=8", "--backend=gloo").values())
        == set(gigabytes("--mesh=dp=1").values())
        == {0}
    )


def test_hsdp_with_one_shard_costs_what_an_all_reduce_does():
    costs = planned("--model=tiny", "--mesh=dp=8,tp=8")["costs"]
    hsdp, replicate = (
        [c | {"path": ""} for c in costs if c["path"] == path] for path in ("hsdp", "replicate")
    )
    assert hsdp == replicate


def test_tensor_and_pipeline_axes_divide_the_model():
    whole = planned("--model=llama3-70b", "--mesh=dp=8")["parameters"]
    assert whole == 70_553_706_496
    divided = planned("--model=llama3-70b", "--mesh=pp=2,dp=8,tp=8")
    assert divided["parameters"] == pytest.approx(whole / 16, rel=0.01)
    assert {cost["sent_inside_hosts"] for cost in divided["costs"]} == {
        0
    }  # a host holds one tensor-parallel group
    assert "two_level" in gradkit("plan")[1]


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--mesh=dp=0", "Cannot read the mesh"),
        ("--mesh=dp=2,dp=2", "Cannot read the mesh"),
        ("--mesh=ep=2", "Cannot read the mesh"),
        ("--mesh=dp=100000000", "the limit is 131,072"),
        ("--mesh=dp=12", "unevenly"),
        ("--mesh=pp=64", "too few"),
        ("--shards=3", "Change --shards"),
    ],
)
def test_bad_flags_get_one_line(flag, message):
    status, _, errors = gradkit("plan", flag)
    assert (status, errors.count("\n")) == (1, 1)
    assert message in errors
