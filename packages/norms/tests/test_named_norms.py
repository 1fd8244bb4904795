import math

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.tensor import Partial, Shard

from gradkit import kernels
from gradkit.core import GradkitError
from gradkit.norms import NormAccumulator, grad_norms, group_parameters
from testing.collectives import record_collectives
from testing.layouts import by_rank, device_mesh, draw_model, exact_norm, placed, with_grad


class CountingBackend(kernels.ReferenceBackend):
    elements = 0

    def power_sums(self, groups, p):
        self.elements += sum(tensor.numel() for group in groups for tensor in group)
        return super().power_sums(groups, p)


def as_floats(norms):
    return {name: norm.item() for name, norm in norms.items()}


def test_groups_that_overlap_are_read_once():
    first, second = with_grad([3.0, 0.0]), with_grad([4.0])
    groups = {"both": [first, second, first], "first": first, "none": [], None: second, "absent": None}
    with kernels.use_backend(CountingBackend()) as backend:
        assert as_floats(grad_norms(groups)) == {"both": 5, "first": 3, "none": 0}
    assert backend.elements == 3


def test_an_accumulator_reads_a_tensor_once_when_it_is_added():
    norms, values = NormAccumulator(), torch.tensor([3.0])
    with kernels.use_backend(CountingBackend()) as backend:
        norms.add("update", values)
        norms.add("update", values.fill_(4.0))
        norms.add("update", None)
        norms.add(None, values.zero_())
        norms.norm("update").zero_()
        norms.norms()["update"].zero_()
        assert (norms.norm("update"), as_floats(norms.norms())) == (5, {"update": 5})
    assert backend.elements == 2


def test_adding_after_a_query_continues():
    norms = NormAccumulator(1, names=["a", "b"])
    norms.add("a", torch.tensor([-1.0]))
    assert as_floats(norms.norms()) == {"a": 1, "b": 0}
    norms.add_owner_only("a", torch.tensor([2.0]))
    assert (norms.norm("a"), norms.squared_norm("a")) == (3, 9)


def test_the_squared_norm_is_fp64():
    norms = NormAccumulator()
    norms.add("a", torch.full((4,), 2.0**100))
    assert norms.squared_norm("a").item() == 2.0**202
    assert norms.norm("a").dtype == torch.float32


def test_norms_come_on_the_device_asked_for():
    norms = NormAccumulator(device="meta")
    norms.add("a", torch.ones(2))
    assert norms.norm("a").is_meta


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda norms: norms.add("b", torch.ones(1)), "not among `names`"),
        (lambda norms: norms.add("a", torch.ones(1, dtype=torch.int8)), "'a'.*int8"),
        (lambda norms: norms.add("a", [torch.ones(1)]), "one tensor at a time"),
        (lambda norms: norms.norm("b"), "No rank added"),
        (lambda _: NormAccumulator(names="ab"), r"Pass \['ab'\]"),
        (lambda _: grad_norms({"a": []}, names="ab"), r"Pass \['ab'\]"),
        (lambda _: grad_norms({"b": []}, names=["a"]), "not among `names`"),
        (lambda _: grad_norms(nn.Linear(1, 1)), "group_parameters"),
        (lambda _: group_parameters(nn.Linear(1, 1), 0), "depth"),
        (lambda _: group_parameters(nn.Linear(1, 1), 1, patterns="*"), "either"),
    ],
)
def test_a_mistake_is_named_and_loses_nothing(mistake, message):
    norms = NormAccumulator(names=["a"])
    norms.add("a", torch.tensor([3.0]))
    with pytest.raises(GradkitError, match=message):
        mistake(norms)
    assert as_floats(norms.norms()) == {"a": 3}


def test_parameters_are_grouped_by_depth_or_pattern_without_wrappers():
    model = nn.Module()
    model.gain = nn.Parameter(torch.ones(1))
    model.blocks = nn.Sequential(checkpoint_wrapper(nn.Linear(1, 1)), nn.Linear(1, 1, bias=False))
    model.head = nn.Linear(1, 1)

    def sizes(*args, **kwargs):
        return {name: len(group) for name, group in group_parameters(model, *args, **kwargs).items()}

    assert sizes() == {"gain": 1, "blocks": 3, "head": 2}
    assert sizes(3) == {"gain": 1, "blocks.0": 2, "blocks.1": 1, "head": 2}
    assert sizes(patterns="blocks.?.weight") == {"blocks.?.weight": 2}
    assert sizes(patterns={"bias": "*.bias", "head": "head.*", "no": "x"}) == {"bias": 2, "head": 2, "no": 0}


def accumulate(names):
    mesh = device_mesh(dp=2)
    norms = NormAccumulator(names=names and by_rank(names, names[::-1]), mesh=mesh)
    with record_collectives() as adding:
        norms.add("sharded", placed(by_rank([3.0], [4.0]), mesh, Shard(0)))
        norms.add("replicated", torch.tensor([3.0, 4.0]))
        norms.add_owner_only("owned", torch.tensor(by_rank([3.0], [4.0])))
        norms.add_owner_only(by_rank("first", None), torch.tensor([5.0]))
    with record_collectives() as first:
        result = as_floats(norms.norms())
    with record_collectives() as again:
        assert (norms.norm("owned"), norms.squared_norm("first"), as_floats(norms.norms())) == (5, 25, result)
    assert adding == again == []
    return result, len(first)


def test_all_names_cost_one_collective_and_a_second_query_none(ranks):
    expected = dict.fromkeys(["sharded", "replicated", "owned", "first"], 5)
    assert ranks(2, accumulate, list(expected)) == [(expected, 1)] * 2
    assert [result for result, _ in ranks(2, accumulate, None)] == [expected] * 2


def partial_groups_in_different_orders():
    mesh = device_mesh(tp=2)
    entries = [("a", [1.0]), ("b", [10.0])]
    entries = by_rank(entries, entries[::-1])
    groups = {name: with_grad(values, mesh=mesh, partial="tp") for name, values in entries}
    norms = NormAccumulator()
    for name, values in entries:
        norms.add(name, tensor := placed(values, mesh, Partial()))
        tensor.to_local().zero_()
    return as_floats(grad_norms(groups)), as_floats(norms.norms())


def test_partial_gradients_meet_whatever_the_order_of_names(ranks):
    assert ranks(2, partial_groups_in_different_orders) == [({"a": 2, "b": 20},) * 2] * 2


def owner_only_without_a_mesh():
    norms = NormAccumulator()
    norms.add_owner_only("a", torch.ones(1))
    with pytest.raises(GradkitError, match="Pass mesh="):
        norms.norms()


def test_owner_only_tensors_need_a_mesh(ranks):
    ranks(2, owner_only_without_a_mesh)


def layers_on_stages():
    groups = {f"layer {dist.get_rank()}": with_grad(by_rank([3.0], [4.0]))}
    with record_collectives() as calls:
        declared = grad_norms(groups, names=["layer 0", "layer 1"], mesh=device_mesh(pp=2))
    return as_floats(declared), len(calls), as_floats(grad_norms(groups, mesh=device_mesh(pp=2)))


def test_every_stage_gets_the_norms_of_all_stages(ranks):
    expected = {"layer 0": 3, "layer 1": 4}
    assert ranks(2, layers_on_stages) == [(expected, 1, expected)] * 2


def drawn_groups(seeds):
    for seed in seeds:
        (world, drawn), p = draw_model(seed), [2, 1, math.inf][seed % 3]
        groups = {"all": drawn, "even": drawn[::2], "last": drawn[-1:]}
        parameters = {name: [each.parameter for each in group] for name, group in groups.items()}
        expected = {
            name: exact_norm([each.grad for each in group if each.grad is not None], p)
            for name, group in groups.items()
        }
        norms = grad_norms(parameters, p, names=list(groups), mesh=world)
        assert as_floats(norms) == pytest.approx(expected, rel=1e-6, abs=3e-7), seed

        unsplit = [each for each in drawn if not each.partial_ranks]
        weights = NormAccumulator(p, names=["weights"], mesh=world)
        for each in unsplit:
            weights.add("weights", each.parameter)
        expected = exact_norm([each.weight for each in unsplit], p)
        assert weights.norm("weights").item() == pytest.approx(expected, rel=1e-6), seed


@pytest.mark.parametrize(
    "seeds", [range(200, 206), pytest.param(range(206, 230), marks=pytest.mark.slow)], ids=str
)
def test_drawn_groups_and_weights_match_fp64(ranks, seeds):
    ranks(4, drawn_groups, seeds)
