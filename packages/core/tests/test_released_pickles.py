"""Objects that the first release pickled still load and work. Never rewrite the fixture."""

import importlib
import pickle
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
from torch import nn

from gradkit.clip import AutoClip, ZClip
from gradkit.comm_hooks import QuantizedState
from gradkit.core import Mesh, NoCheckpointError, Residuals, Transport, set_layout
from gradkit.core.internal import as_wire, keep_stored_names, layout_of
from gradkit.norms import NormAccumulator
from testing.collectives import record_collectives
from testing.fake_world import fake_world

FIXTURE = Path(__file__).parent / "fixtures/objects-v1.pt"
PACKAGES = [importlib.import_module(f"gradkit.{name}") for name in ("core", "norms", "clip", "comm_hooks")]


def write(file):
    """How the fixture was made, by commit 132b956."""
    objects = {"public": {(p.__name__, name): getattr(p, name) for p in PACKAGES for name in p.__all__}}
    objects |= {"error": NoCheckpointError("nothing there"), "state": QuantizedState()}
    objects |= {"auto": AutoClip(50, window=3), "z": ZClip(0.5, 2.0, warmup_steps=2, eps=0.0, max_norm=50)}
    for norm in (1.0, 5.0):
        objects["auto"].threshold(torch.tensor(norm))
        objects["z"].threshold(torch.tensor(norm))
    objects["transports"] = [Transport(None, "cpu", wire=wire) for wire in (torch.bfloat16, torch.int8)]
    objects["residuals"] = Residuals()
    objects["residuals"].at("hop", as_wire(torch.int8, torch.float32), torch.ones(2)).fill_(7)
    objects["norms"] = NormAccumulator(mesh=Mesh.create({"dp": 1}))
    objects["norms"].add("a", torch.tensor([3.0]))
    objects["norms"].norms()
    with fake_world(4, rank=3):
        mesh, model = Mesh.create({"dp": 2, "tp": 2}), nn.Linear(1, 1)
        set_layout(model.weight, mesh, sharded={"tp": 0}, tied="dp")
        set_layout(model.bias, mesh, partial="tp")
        model(torch.ones(1)).backward()
        objects |= {"mesh": mesh, "model": model, "partial norms": NormAccumulator(names=["a"], mesh=mesh)}
        objects["partial norms"].add("a", model.bias.grad)
    torch.save(objects, file)


@pytest.fixture
def stored():
    return torch.load(FIXTURE, weights_only=False)


@pytest.mark.slow
def test_they_load_in_a_process_that_has_not_imported_gradkit():
    script = f"import torch; torch.load({str(FIXTURE)!r}, weights_only=False)"
    subprocess.run([sys.executable, "-c", script], check=True)


def test_public_classes_and_functions_are_todays(stored):
    assert len(stored["public"]) == 37
    for (package, name), found in stored["public"].items():
        assert found is getattr(sys.modules[package], name)
    assert (type(stored["error"]), str(stored["error"])) == (NoCheckpointError, "nothing there")
    assert (type(stored["state"]), stored["state"].group) == (QuantizedState, None)


def test_a_model_keeps_its_layouts_and_a_mesh_its_ranks(stored):
    weight, bias = map(layout_of, stored["model"].parameters())
    assert [(cut.team.ranks, cut.dim) for cut in weight.cuts] == [((2, 3), 0)]
    assert (weight.tied.ranks, bias.partial.ranks, bias.summed.partial) == ((1, 3), (2, 3), None)
    with fake_world(4, rank=3):
        mesh = stored["mesh"]
        assert (mesh.axis_names, mesh.rank("dp"), mesh.group(("dp", "tp")).size()) == (("dp", "tp"), 1, 4)


def test_accumulators_go_on(stored):
    norms = stored["norms"]
    assert (norms.norm("a"), norms.squared_norm("a")) == (3, 9)
    norms.add("a", torch.tensor([4.0]))
    assert norms.norm("a") == 5
    with fake_world(4, rank=3), record_collectives() as calls:
        stored["partial norms"].norms()
    assert [(call.name, call.ranks) for call in calls] == [
        ("all_reduce", (2, 3)),
        ("all_gather", (0, 1, 2, 3)),
    ]


def test_clipping_rules_go_on(stored):
    # 1 and 5 have the mean 3 and the deviation 2, so 11 has z = 4, and is clipped to 3 + 2 ** 2 / z * 2.
    assert stored["z"].threshold(torch.tensor(11.0)) == 5
    assert [stored["auto"].threshold(torch.tensor(9.0)) for _ in range(2)] == [5, 9]


def test_transports_and_residuals_go_on(stored):
    for transport in stored["transports"]:
        transport.all_reduce(values := torch.tensor([2.0]), scale=0.5).wait()
        assert values == 1
    assert [each.tolist() for each in stored["residuals"].tensors()] == [[7, 7]]


@pytest.mark.parametrize("module", ["gone", "gone.folder.file", "errors", "errors.file"])
def test_an_old_module_may_be_gone_or_still_there(module):
    path = f"gradkit.core.{module}"
    with mock.patch.dict(sys.modules), mock.patch.dict(vars(sys.modules["gradkit.core.errors"])):
        keep_stored_names({f"{path}.Old": Mesh})
        assert pickle.loads(f"c{path}\nOld\n.".encode()) is Mesh
        with pytest.raises(AssertionError, match="something else"):
            keep_stored_names({f"{path}.Old": Transport})
