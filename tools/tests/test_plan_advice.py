"""What `gradkit plan --device-memory` advises."""

import json
import re
import textwrap
from itertools import combinations
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from gradkit.core.internal import local_tensor
from gradkit.tools.bench.peers.handover_model import WEIGHT, handover_model
from gradkit.tools.shapes import MODELS
from testing.command import gradkit, slow

GIB = 2**30
ONE_GPU = ("--mesh=dp=1", "--device-memory=48")
LAYERS = [[(128, 128), (128,)]] * 12


def printed(*flags):
    status, output, errors = gradkit("plan", *flags)
    assert status == 0, errors
    return output


def words(*flags):
    return " ".join(printed(*flags).split())


def advice(*flags):
    return json.loads(printed("--json", *flags))["advice"]


def test_an_8b_model_fits_one_gpu_of_48_gb():
    for gibibytes in (45, 48):
        first, *_, last = rows = advice("--mesh=dp=1", f"--device-memory={gibibytes}")
        assert all(row["compact_sums"] and row["offload_state"] for row in rows)
        assert all(row["total"] < 32 * GIB and row["path"] == "replicate" for row in rows)
        assert (first["moment_dtype"], last["moment_dtype"]) == ("fp32", "int8")
    assert not re.search("zero|sdp|wire|ranks", printed(*ONE_GPU), re.IGNORECASE)


def test_one_microbatch_on_one_gpu_needs_no_sums():
    assert not advice("--mesh=dp=1", "--device-memory=45", "--microbatches=1")[0]["compact_sums"]


def test_on_several_gpus_it_says_what_else_the_script_must_change():
    sharded, whole = (
        words(f"--model={model}", "--mesh=dp=8", "--device-memory=80")
        for model in ("llama3-8b", "distilgpt2")
    )
    assert "Leave DDP out: compose does its work, and its buckets would add 15.0 GiB" in sharded
    assert "consolidate_state_dict(to=0)" in sharded
    assert ("zero_stage=" in whole) == ("consolidate_state_dict" in whole)


def test_without_a_mesh_one_gpu_comes_first_and_then_the_default():
    both = printed("--device-memory=48")
    assert both.startswith(printed(*ONE_GPU))
    assert both.endswith(printed("--mesh=dp=64", "--device-memory=48"))


def test_the_manual_shows_what_it_prints():
    page = (Path(__file__).parents[2] / "docs/memory.md").read_text(encoding="utf-8")
    shown = re.findall(r"```sh\ngradkit plan ([^\n]*)\n```\n\n```text\n(.*?)```", page, re.DOTALL)
    assert shown
    for flags, output in shown:
        assert [line.strip() for line in output.strip().splitlines()] == [
            line.strip() for line in printed(*flags.split()).strip().splitlines()
        ]


@pytest.mark.parametrize("mesh", ["dp=1", "dp=8", "dp=32"])
def test_rows_are_few_leave_room_and_each_costs_more_for_a_clear_gain(mesh):
    def cost(row):
        traffic = row["sent_between_hosts"], row["sent_inside_hosts"]
        moments = ["fp32", "bf16", "int8"].index(row["moment_dtype"])
        return row["offload_state"], moments, traffic, row["compact_sums"]

    rows = advice(f"--mesh={mesh}", "--device-memory=80", "--activations=12")
    assert 2 <= len(rows) <= 4
    assert all(row["total"] <= 68 * GIB for row in rows)
    for earlier, later in combinations(rows, 2):
        assert cost(earlier) < cost(later)
        assert later["total"] <= earlier["total"] - 8 * GIB or later["host"] < 2 / 3 * earlier["host"]


def test_where_all_fits_it_advises_the_defaults_alone():
    (row,) = advice("--model=distilgpt2", *ONE_GPU)
    assert row["code"].endswith("optimizer = compose(model, optimizer)")


@pytest.mark.parametrize(
    ("flag", "option", "value"),
    [
        ("--moment-dtype=fp32", "moment_dtype", "fp32"),
        ("--master-dtype=none", "master_dtype", "none"),
        ("--no-compact-sums", "compact_sums", False),
        ("--compact-sums", "compact_sums", True),
        ("--no-offload-state", "offload_state", False),
        ("--offload-state", "offload_state", True),
    ],
)
def test_an_option_that_is_given_is_kept(flag, option, value):
    assert {row[option] for row in advice("--mesh=dp=1", "--device-memory=80", flag)} == {value}


def test_the_host_must_hold_the_state_of_all_its_ranks():
    assert advice(*ONE_GPU, "--host-memory=64")[0]["moment_dtype"] == "bf16"
    rows = advice("--mesh=dp=8", "--device-memory=80", "--offload-state", "--host-memory=64")
    assert max(row["host"] for row in rows) * 8 == pytest.approx(6 * 8_030_261_248, rel=0.01)


@pytest.mark.parametrize(
    ("flags", "cause", "way_out"),
    [
        (["--device-memory=24"], "gradients 15.1 GiB, weights 15.0 GiB", "--lora"),
        (["--device-memory=32"], "with 3.2 GiB left", "keep activations under 0.8 GiB"),
        (["--model=llama3-70b"], "weights 131.4 GiB", "Use more devices (--mesh)."),
        (
            ["--no-offload-state", "--moment-dtype=int8"],
            "optimizer state",
            "Leave out --no-offload-state, and",
        ),
        (["--host-memory=16"], "with a master that fit the device pin at least 23.4 GiB", "--lora"),
    ],
)
def test_when_nothing_fits_it_says_what_is_too_large_and_the_way_out(flags, cause, way_out):
    text = words(*ONE_GPU, *flags)
    assert advice(*ONE_GPU, *flags) == []
    assert "Nothing fits" in text
    assert cause in text
    assert way_out in text
    assert ("--lora" in text) != ("70b" in text or "Leave out" in text)


def bytes_of_state_after(code):
    model = handover_model(LAYERS, dist.get_rank(), torch.bfloat16, torch.device("cpu"))
    script = {"model": model, "layers": list(model)}
    before, _, line = code.rpartition("\n")
    exec(before, script)
    script["optimizer"] = torch.optim.AdamW(model.parameters(), lr=0.01)
    exec(line, script)
    for _ in range(2):
        model(torch.zeros((), requires_grad=True)).backward()
    script["optimizer"].step()
    assert (local_tensor(model[0].w0) != WEIGHT).any()
    return sum(local_tensor(v).nbytes for own in script["optimizer"].state.values() for v in own.values())


def printed_scripts(*flags):
    """As a reader would put them together."""
    text = printed(*flags)
    imports = re.findall(r"^ +((?:from|import) .*)", text, re.MULTILINE)
    blocks = re.findall(
        r"^(   (?:mesh|for|optimizer) .*?optimizer.*?\))$\n\n", text, re.MULTILINE | re.DOTALL
    )
    return ["\n".join([*imports, textwrap.dedent(block)]) for block in blocks]


@pytest.mark.parametrize(
    ("size", "flags", "expected"),
    [
        (1, "--mesh=dp=1 --ema", ["compact_sums", "offload_state", "int8", "WeightEMA"]),
        (2, "--mesh=dp=2", ["zero_stage=1", "zero_stage=2", "fully_shard"]),
        slow(4, "--mesh=pp=2,dp=2", ["Mesh.create", "init_device_mesh"]),
    ],
)
def test_the_printed_lines_run_and_keep_the_state_that_was_planned(ranks, monkeypatch, size, flags, expected):
    stages = 2 if "pp" in flags else 1
    monkeypatch.setitem(MODELS, "square", lambda: LAYERS * stages)
    flags = ["--model=square", "--bucket-bytes=65536", *flags.split(), *["--backend=gloo"] * (size > 1)]
    planned = {}
    for mebibytes in (4.5, 3.5, 2.5, 1.8, 1.2, 0.8):
        limit = f"--device-memory={mebibytes / 1024}"
        planned |= zip(printed_scripts(*flags, limit), advice(*flags, limit), strict=True)
    assert [part for part in expected if part not in "".join(planned)] == []
    for code, row in {row["code"]: (code, row) for code, row in planned.items()}.values():
        found = sum(ranks(size, bytes_of_state_after, code)) / size
        assert found == pytest.approx(row["optimizer"] + row["host"], rel=0.01), code
