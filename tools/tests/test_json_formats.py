"""JSON that earlier releases wrote. Never rewrite a fixture: add one for each new format.

Today's output may have more fields and rows. Those of earlier versions must stay, and mean the same.
"""

import json
from pathlib import Path

import pytest
import torch

from testing.command import gradkit

FIXTURES = Path(__file__).parent / "fixtures"
PLANS = {
    "plan-v1.json": ["--model=llama3-8b", "--mesh=pp=2,dp=16,tp=2", "--shards=8", "--microbatches=3"],
    "plan-v1-gloo.json": ["--model=tiny", "--mesh=dp=4", "--ranks-per-host=2", "--backend=gloo"],
    "plan-v2.json": ["--model=llama3-8b", "--mesh=dp=16"],
    "plan-v3.json": ["--model=mixtral-8x7b", "--expert-ranks=8", "--moment-dtype=int8", "--device-memory=80"],
    "plan-v4.json": ["--model=llama3-8b", "--mesh=dp=2", "--compact-sums", "--device-memory=48"],
}
# Before version 4, staging was a rough estimate, and the total lacked autograd's gradients.
CORRECTED_IN_4 = {"staging", "total"}
BENCH, ELEMENTS = "bench-v1.json", 3000
BENCH_STEP = "bench-v2.json"


def plan(name):
    status, output, errors = gradkit("plan", *PLANS[name], "--json")
    assert status == 0, errors
    return json.loads(output)


def bench(folder):
    flags = [
        "--device=cpu",
        "--only=scale",
        "--dtype=fp32",
        f"--size={ELEMENTS}",
        "--repeats=2",
        "--threads=1",
    ]
    status, _, errors = gradkit("bench", "kernels", *flags, "--json", folder / BENCH)
    assert status == 0, errors
    return json.loads((folder / BENCH).read_text())


def bench_step(folder):
    flags = ["--device=cpu", "--ranks=1", "--model=tiny", "--microbatches=1", "--peer=flat", "--repeats=2"]
    status, _, errors = gradkit("bench", "step", *flags, "--json", folder / BENCH_STEP)
    assert status == 0, errors
    return json.loads((folder / BENCH_STEP).read_text())


def write(folder):
    """How the fixtures were made."""
    documents = {**{name: plan(name) for name in PLANS}, BENCH: bench(folder), BENCH_STEP: bench_step(folder)}
    documents[BENCH]["machine"]["device"] = documents[BENCH_STEP]["machine"]["device"] = "a CPU"
    for name, document in documents.items():
        (folder / name).write_text(json.dumps(document, indent=2) + "\n")


def stored(name):
    document = json.loads((FIXTURES / name).read_text())
    assert f"-v{document['format']}" in name
    return document


def by(rows, *fields):
    keyed = {tuple(row[field] for field in fields): row for row in rows}
    assert len(keyed) == len(rows)
    return keyed


@pytest.mark.parametrize("name", PLANS)
def test_plan_has_the_figures_of_each_version(name):
    old, new = stored(name), plan(name)
    assert new["parameters"] == old["parameters"]
    costs = by(new["costs"], "path", "wire")
    for key, cost in by(old["costs"], "path", "wire").items():
        assert types(costs[key], cost) == types(cost, cost)
        same = cost.keys() - CORRECTED_IN_4 if old["format"] < 4 else cost.keys()
        assert {field: costs[key][field] for field in same} == {field: cost[field] for field in same}
    if "advice" in old:
        for was, now in zip(old["advice"], new["advice"], strict=True):
            assert {field: now[field] for field in was} == was


def test_the_plan_of_version_1_is_in_bytes_of_one_rank():
    """To within the padding."""
    document = stored("plan-v1-gloo.json")
    parameters, costs = document["parameters"], by(document["costs"], "path", "wire")
    for path, shards in {"replicate": 1, "zero1": 4, "zero2": 4, "hsdp": 2}.items():
        cost = costs[path, "full"]
        assert cost["weights"] == pytest.approx(2 * parameters, rel=0.02)
        assert cost["optimizer"] == pytest.approx(12 * parameters / shards, rel=0.02)
    assert costs["zero2", "full"]["gradients"] == pytest.approx(4 * parameters / 4, rel=0.02)


def types(record, fields):
    return {field: type(record[field]) for field in fields}


def test_bench_has_the_fields_of_version_1(tmp_path):
    old, new = stored(BENCH), bench(tmp_path)
    assert types(new, old) == types(old, old)
    assert new["machine"]["device"]
    assert new["machine"]["torch"] == torch.__version__
    for field in old["machine"].keys() - {"device", "torch"}:
        assert new["machine"][field] == old["machine"][field]
    results = by(new["results"], "workload", "contender")
    for key, result in by(old["results"], "workload", "contender").items():
        assert types(results[key], result) == types(result, result)


def test_bench_names_wire_and_precision_as_version_2_does(tmp_path):
    old, new = stored(BENCH_STEP), bench_step(tmp_path)
    fields = "workload", "contender", "wire", "precision"
    assert by(old["results"], *fields).keys() <= by(new["results"], *fields).keys()
    assert old["results"][0].keys() <= new["results"][0].keys()


@pytest.mark.parametrize("today", [False, True], ids=["version 1", "today"])
def test_the_fields_of_bench_keep_their_meaning(tmp_path, today):
    ours, *peers = (bench(tmp_path) if today else stored(BENCH))["results"]
    assert (ours["contender"], ours["ratio"]) == ("gradkit", 1)
    assert peers
    for result in (ours, *peers):
        # Scaling reads and writes each fp32 element once.
        assert result["gigabytes_per_second"] * 1e9 * result["seconds"] == pytest.approx(8 * ELEMENTS)
        assert result["share_of_memory_limit"] > 0
    for peer in peers:
        # Two rounds lie at the median times 1 +- spread, so the ratio is one of two values.
        (a, b), (c, d) = (
            [each["seconds"] * (1 + sign * each["spread"]) for sign in (-1, 1)] for each in (peer, ours)
        )
        assert peer["ratio"] in [pytest.approx((a / c + b / d) / 2), pytest.approx((a / d + b / c) / 2)]
