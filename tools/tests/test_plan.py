import json
import re
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

from gradkit.core import Mesh
from gradkit.core.transport import memory
from gradkit.grad_buffers import GradBuffers
from gradkit.grad_buffers.buffers import store_behind
from gradkit.grad_buffers.reduce import intake
from gradkit.grad_buffers.weights import broadcasts
from gradkit.step import ComposedOptimizer, WeightEMA
from gradkit.step.engine.plan import DEVICE_BATCH_ELEMENTS
from gradkit.step.shards import ring
from gradkit.tools.bench.peers.handover_model import handover_model
from gradkit.tools.choices import WireName
from gradkit.tools.plan import backward, state
from gradkit.tools.plan.buffers import BROADCAST_BYTES
from gradkit.tools.shapes import MODELS
from testing.collectives import over_sockets, record_collectives
from testing.command import gradkit
from testing.layouts import device_mesh
from testing.memory import live_bytes

LAYERS = [[(200, 120), (200,)], [(77, 201), (77,)], [(3, 77)]]
BUCKET_BYTES = 80_000
STORED = ("weights", "gradients", "optimizer")


def planned(*flags):
    status, output, errors = gradkit("plan", "--json", *flags)
    assert status == 0, errors
    return json.loads(output)


@over_sockets()
@mock.patch.object(memory, "PATIENCE_SECONDS", 100)  # compiling a kernel is no stall to take more memory for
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


def costs_of(*flags):
    return {(cost["path"], cost["wire"]): cost for cost in planned(*flags)["costs"]}


def bytes_of(tensors):
    return sum(getattr(tensor, "to_local", tensor.detach)().nbytes for tensor in tensors)


def run_under_fsdp():
    model = handover_model(LAYERS, dist.get_rank(), torch.bfloat16, torch.device("cpu"))
    model[0].w0.requires_grad_(False)
    for unit in (*model, model):
        fully_shard(unit, mesh=device_mesh(dp=4), mp_policy=MixedPrecisionPolicy(reduce_dtype=torch.float32))
    optimizer = ComposedOptimizer(
        model, stages=[WeightEMA(0.9)], master_dtype=torch.int8, moment_dtype=torch.int8
    )
    with record_collectives() as calls:
        for _ in range(2):
            model(torch.zeros((), requires_grad=True)).backward()
    gradients = bytes_of(p.grad for p in model.parameters() if p.requires_grad)
    optimizer.step()
    return {
        "weights": bytes_of(model.parameters()),
        "gradients": gradients,
        "optimizer": bytes_of(value for own in optimizer.state.values() for value in own.values()),
        "sent_inside_hosts": sum(max(call.sent, call.received) for call in calls) * 3 / 4,
    }


@pytest.mark.slow
def test_the_plan_of_fsdp2_with_formats_an_average_and_a_frozen_weight_holds_in_a_real_run(
    ranks, monkeypatch
):
    monkeypatch.setitem(MODELS, "ragged", lambda: LAYERS)
    flags = ["--master-dtype=int8", "--moment-dtype=int8", "--ema", r"--frozen=^0\.0$", "--microbatches=2"]
    cost = costs_of("--model=ragged", "--mesh=dp=4", *flags)["fsdp2", "full"]
    for key, measured in ranks(4, run_under_fsdp)[0].items():
        assert measured == pytest.approx(cost[key], rel=0.01), key


def test_totals_say_which_rows_fit():
    wide = costs_of("--mesh=dp=8", "--device-memory=40")
    lean = costs_of("--mesh=dp=8", "--device-memory=40", "--master-dtype=int8", "--moment-dtype=int8")
    assert lean["replicate", "full"]["optimizer"] == 3.125 * 8_030_261_248
    for cost in wide.values():
        assert cost["total"] == sum(cost[key] for key in (*STORED, "staging", "communicators", "temporary"))
    assert [costs[path, "full"]["fits"] for costs in (wide, lean) for path in ("zero1", "zero2")] == [
        False,
        True,
    ] * 2
    table = gradkit("plan", "--mesh=dp=8", "--device-memory=40", "--table")[1]
    assert re.search(r"replicate +full .* no\b", table)
    assert not costs_of("--mesh=dp=8", "--device-memory=40", "--activations=10")["zero2", "full"]["fits"]


def test_what_fits_a_step_but_not_set_up_does_not_fit():
    """Set-up sends the frozen weights too."""
    cost = costs_of("--mesh=dp=2", "--lora=8", "--device-memory=16")["replicate", "full"]
    assert cost["total"] < 16 * 2**30 < cost["set_up"]
    assert not cost["fits"]


def test_one_device_gets_one_row():
    table = gradkit("plan", "--mesh=dp=1")[1]
    assert len(re.findall(r"\d%", table)) == 1
    assert not re.search("zero|sdp|wire|sent", table)


def test_the_new_options_bring_an_8b_model_to_four_bytes_a_parameter():
    def bytes_a_parameter(*flags):
        cost = costs_of("--mesh=dp=1", "--master-dtype=int8", "--moment-dtype=int8", *flags)[
            "replicate", "full"
        ]
        names = (STORED, ["host"], ["pcie_each_way"])
        return [sum(cost[name] for name in each) / 8_030_261_248 for each in names]

    assert bytes_a_parameter() == [2 + 4 + 3.125, 0, 0]
    assert bytes_a_parameter("--compact-sums") == [2 + 2 + 1 / 64 + 3.125, 0, 0]
    assert bytes_a_parameter("--compact-sums", "--offload-state") == [2 + 2 + 1 / 64, 3.125, 3.125]
    assert bytes_a_parameter("--offload-state", "--backend=gloo") == bytes_a_parameter()


def test_its_constants_are_the_librarys():
    assert backward.EARLY_BUCKETS == intake.EARLY_BUCKETS
    assert BROADCAST_BYTES == broadcasts.BROADCAST_BYTES
    assert (state.DEVICE_BATCH_ELEMENTS, state.SLOTS) == (DEVICE_BATCH_ELEMENTS, ring.SLOTS)


def test_lora_trains_only_its_adapters():
    plan = planned("--mesh=dp=8", "--lora=16")
    assert plan["trained"] == 41_943_040  # peft's count for all linear layers of llama3-8b
    replicate = plan["costs"][0]
    assert (replicate["weights"], replicate["optimizer"]) == (2 * plan["parameters"], 12 * plan["trained"])
    assert plan["parameters"] == 8_030_261_248 + plan["trained"]


def test_experts_are_shared_out_and_sharded_among_those_that_hold_the_same():
    experts, everything = 32 * 8 * 3 * 4096 * 14336, planned("--model=mixtral-8x7b")["parameters"]
    assert everything == 46_702_792_704
    cost = costs_of("--model=mixtral-8x7b", "--mesh=dp=16", "--expert-ranks=8")["zero1", "full"]
    assert cost["weights"] == pytest.approx(2 * (everything - experts + experts / 8), rel=1e-3)
    assert cost["optimizer"] == pytest.approx(12 * everything / 16, rel=1e-3)


@pytest.mark.parametrize("kind", ["T5", "Bart", "Mixtral"])
def test_hugging_face_models_with_an_encoder_or_experts_are_counted_whole(tmp_path, kind):
    transformers = pytest.importorskip("transformers")
    (config := getattr(transformers, f"{kind}Config")()).save_pretrained(tmp_path)
    with torch.device("meta"):
        model = getattr(
            transformers, kind + ("ForCausalLM" if kind == "Mixtral" else "ForConditionalGeneration")
        )(config)
    experts = sum(p.numel() for name, p in model.named_parameters() if ".experts." in name)
    flags = ["--expert-ranks=4"] if experts else []
    assert planned(f"--model={tmp_path}", *flags)["parameters"] == model.num_parameters() - experts * 3 // 4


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
        ("--expert-ranks=2", "has no experts"),
        ("--frozen=(", "not a regular expression"),
        ("--frozen=embed", "matches no parameter"),
        ("--frozen=.", "Nothing is left to train"),
        ("--device-memory=inf", "finite"),
        ("--host-memory=inf", "finite --host-memory"),
        ("--activations=8", "Pass --device-memory"),
    ],
)
def test_bad_flags_get_one_line(flag, message):
    status, _, errors = gradkit("plan", flag)
    assert (status, errors.count("\n")) == (1, 1)
    assert message in errors
