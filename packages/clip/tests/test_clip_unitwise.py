import pytest
import torch
from torch import nn
from torch.distributed.tensor import Partial, Shard

from gradkit.clip import clip_grad_unitwise_, unitwise
from gradkit.core import GradkitError, set_layout
from testing.collectives import record_collectives
from testing.layouts import by_rank, device_mesh, draw_model, placed, with_grad


def unit_factors(weight, grad, clipping, eps=1e-3):
    """Equation 3 of Brock et al. on whole tensors, as a factor for each element."""

    def norms(tensor):
        squares = tensor.detach().to(torch.complex128).abs().square()
        return (squares.sum(list(range(1, tensor.dim())), True) if tensor.dim() > 1 else squares.sum()).sqrt()

    ratio = norms(grad) / norms(weight).clamp(min=eps)
    return torch.where(ratio > clipping, clipping / ratio, 1.0).expand(grad.shape)


@pytest.mark.parametrize("stage", [1 << 20, 7])
@pytest.mark.parametrize("shape", [(), (9,), (9, 2), (9, 3, 2, 2)])
def test_the_result_is_the_papers(shape, stage, monkeypatch):
    monkeypatch.setattr(unitwise, "SLICE_ELEMENTS", stage)
    torch.manual_seed(0)
    parameter, grad = nn.Parameter(torch.randn(shape)), torch.randn(shape)
    parameter.grad = grad.clone()
    clip_grad_unitwise_(parameter, 0.8)
    factors = unit_factors(parameter, grad, 0.8)
    assert len(shape) < 2 or factors.min() < factors.max() == 1
    torch.testing.assert_close(parameter.grad.double(), grad * factors, rtol=2e-7, atol=0)


def test_zero_weights_still_get_a_gradient_and_zero_gradients_no_nan():
    parameter = nn.Parameter(torch.zeros(2, 2))
    parameter.grad = torch.tensor([[3.0, 4.0], [0.0, 0.0]])
    clip_grad_unitwise_(parameter)
    assert parameter.grad.flatten().tolist() == pytest.approx([6e-6, 8e-6, 0, 0])


def test_a_row_longer_than_a_stage_is_one_unit():
    parameter = with_grad(torch.ones(2, 1 + 2**20))
    clip_grad_unitwise_(parameter, 0.25)
    assert parameter.grad.aminmax() == (0.25, 0.25)


def test_frozen_integer_weights_are_passed_over():
    parameter = with_grad([1.0])
    clip_grad_unitwise_([nn.Parameter(torch.ones(2, 2, dtype=torch.uint8), False), parameter], 0.5)
    assert parameter.grad == 0.5


@pytest.mark.filterwarnings("ignore:Sparse")
def test_an_embeddings_repeated_row_is_one_unit():
    embedding = nn.Embedding.from_pretrained(torch.ones(3, 2), freeze=False, sparse=True)
    embedding(torch.tensor([0, 0, 2])).sum().backward()
    clip_grad_unitwise_(embedding, 1.5)
    assert embedding.weight.grad.to_dense()[:, 0].tolist() == pytest.approx([1.5, 0, 1])


def clip_drawn(seeds):
    fired = 0
    for seed in seeds:
        _, drawn = draw_model(seed)
        # Partial weights have no norm of their own.
        drawn = [each for each in drawn if each.parameter is not None]
        drawn = [each for each in drawn if type(each.parameter) is nn.Parameter or not each.partial_ranks]
        clip_grad_unitwise_([each.parameter for each in drawn], 0.9)
        for each in drawn:
            if each.local is not None:
                factors = each.cut(unit_factors(each.weight, each.grad, 0.9))
                fired += bool((factors < 1).any())
                now, limits = (
                    each._replace(partial_ranks=[]).gradient_now(),
                    torch.finfo(each.parameter.dtype),
                )
                rtol, atol = max(limits.eps, 1e-6), limits.eps * limits.tiny
                torch.testing.assert_close(
                    now, each.local * factors, rtol=rtol, atol=atol, msg=f"seed {seed}"
                )
    return fired


def test_drawn_layouts_are_clipped_as_whole_tensors_are(ranks):
    assert min(ranks(4, clip_drawn, range(500, 540))) > 20


def count_collectives():
    mesh, counts = device_mesh(tp=2), []
    for dim in (0, 1):
        parameters = [with_grad(torch.ones(3, 2), mesh=mesh, sharded={"tp": dim}) for _ in range(5)]
        with record_collectives() as calls:
            clip_grad_unitwise_(parameters)
        counts.append(len(calls))
    return counts


def test_whole_rows_cost_no_collective_and_split_ones_share_one(ranks):
    assert ranks(2, count_collectives) == [[0, 1]] * 2


def layout_on_the_gradient_alone():
    parameter = nn.Parameter(torch.tensor(by_rank([3.0], [4.0])))
    parameter.grad = torch.tensor(by_rank([8.0], [6.0]))
    set_layout(parameter.grad, device_mesh(tp=2), sharded="tp")
    clip_grad_unitwise_(parameter, 1)
    return parameter.grad.item()


def test_weights_are_cut_as_their_gradient_is(ranks):
    assert ranks(2, layout_on_the_gradient_alone) == [4, 3]


def unknown_units():
    mesh, good = device_mesh(tp=2), with_grad([1.0])
    otherwise = nn.Parameter(placed(torch.ones(1, 2), mesh, Shard(0)))
    otherwise.grad = placed(torch.ones(2, 2), mesh, Partial())
    for bad, message in [
        (with_grad(torch.ones(2, 2), mesh=mesh, sharded="tp"), "Tensor 1.*unknown dimension"),
        (otherwise, "Tensor 1.*Redistribute"),
    ]:
        with record_collectives() as calls, pytest.raises(GradkitError, match=message):
            clip_grad_unitwise_([good, bad])
        assert (calls, good.grad) == ([], 1)


def test_unknown_units_raise_before_anything_changes(ranks):
    ranks(2, unknown_units)
