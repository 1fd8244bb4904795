"""Norms in one process, against fp64."""

import math

import pytest
import torch
from torch import nn

from gradkit import kernels
from gradkit.core import GradkitError
from gradkit.norms import NonFiniteNormError, grad_norm, total_norm
from testing.layouts import exact_norm, with_grad

ORDERS = [2, 1, 0.5, 3, 20, 0, math.inf, -math.inf]


@pytest.mark.parametrize(
    ("value", "count", "dtype", "expected"),
    [
        (60000, 4, torch.float16, 120000),
        (1e25, 4, torch.float32, 2e25),
        (1e-30, 4, torch.float32, 2e-30),
        (0.01, 2**26, torch.float32, 81.92),
        (1, 1000, torch.bfloat16, math.sqrt(1000)),
        (1e200, 4, torch.float64, 2e200),
        (1e-200, 4, torch.float64, 2e-200),
    ],
)
def test_nothing_overflows_underflows_or_drifts(value, count, dtype, expected):
    norm = total_norm(torch.full((count,), value, dtype=dtype))
    assert norm.item() == pytest.approx(expected, rel=1e-7, abs=0)
    assert (type(norm), norm.shape) == (torch.Tensor, ())
    assert norm.dtype == torch.promote_types(dtype, torch.float32)


def test_the_zero_norm_counts_elements_not_tensors():
    assert total_norm([torch.ones(3), torch.ones(3)], 0) == 6


@pytest.mark.parametrize("value", [1e30, 1e-30])
def test_a_high_order_stays_in_range(value):
    tensors = [torch.full((3,), value), torch.full((1,), value, dtype=torch.float64)]
    assert total_norm(tensors, 100).item() == pytest.approx(value * 4**0.01, rel=1e-7, abs=0)


@pytest.mark.parametrize("backend", ["cpu", "reference"])
@pytest.mark.parametrize("p", ORDERS)
def test_any_mixture_of_dtypes_and_strides(p, backend):
    torch.manual_seed(0)
    tensors = [
        torch.randn(7, 5).t(),
        torch.randn(9, 4, dtype=torch.bfloat16)[::2, 1:],
        torch.randn(2, 3, 4, 5).to(memory_format=torch.channels_last),
        torch.randn(1).expand(6),
        torch.randn(5, dtype=torch.complex64).conj(),
        torch.randn(()),
        torch.empty(0, 3),
    ]
    with kernels.use_backend(backend):
        assert total_norm(tensors, p).item() == pytest.approx(exact_norm(tensors, p), rel=1e-7)


@pytest.mark.parametrize("p", ORDERS)
@pytest.mark.parametrize("bad", [math.nan, math.inf])
def test_a_non_finite_value_reaches_every_order(p, bad):
    tensors = [torch.ones(2), torch.tensor([0.0, bad]), torch.ones(2, dtype=torch.bfloat16)]
    norm = total_norm(tensors, p)
    assert norm.isnan() if math.isnan(bad) or p <= 0 else norm == math.inf
    with pytest.raises(NonFiniteNormError, match="non-finite"):
        total_norm(tensors, p, error_if_nonfinite=True)


def test_a_norm_too_large_for_its_dtype_is_non_finite():
    with pytest.raises(RuntimeError, match="non-finite"):
        total_norm(torch.full((4,), 3e38), error_if_nonfinite=True)


@pytest.mark.filterwarnings("ignore:Sparse")
class TestSparse:
    def test_an_index_that_occurs_twice_is_one_element(self):
        assert grad_norm(with_grad(torch.sparse_coo_tensor([[1, 1]], [1.0, 2.0], (4,)))) == 3

    def test_16_bit_entries_are_added_in_fp32(self):
        values = torch.tensor([256.0, 1.0], dtype=torch.bfloat16)
        assert total_norm(torch.sparse_coo_tensor([[0, 0]], values, (1,))) == 257

    @pytest.mark.parametrize("p", ORDERS)
    @pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr])
    @pytest.mark.parametrize("dense", [[[1.0, 0], [0, -3]], [[1.0, 2], [4, -3]], [[0.0, 0], [0, 0]]])
    def test_the_norm_is_that_of_the_dense_tensor(self, dense, layout, p):
        dense = torch.tensor(dense)
        assert total_norm(dense.to_sparse(layout=layout), p).item() == pytest.approx(exact_norm([dense], p))


@pytest.mark.parametrize("p", ORDERS)
def test_the_norm_of_nothing_is_zero(p):
    assert total_norm([], p) == total_norm([torch.empty(0), None], p) == grad_norm(nn.Linear(2, 2), p) == 0


def test_a_tensor_listed_twice_counts_once():
    parameter = with_grad([3.0, 4.0])
    assert grad_norm([parameter, parameter]) == total_norm([parameter.grad] * 2) == 5


def test_main_grad_comes_before_grad():
    first, second = with_grad([100.0], torch.bfloat16), with_grad([4.0])
    first.main_grad, second.main_grad = torch.tensor([3.0]), None
    assert grad_norm([first, second]) == 5


def test_the_arguments_are_torchs():
    model = nn.Linear(3, 3)
    expected = nn.utils.get_total_norm(model.parameters(), "inf", False, True)
    norm = total_norm(model.parameters(), "inf", False, True)
    assert norm == total_norm(model, math.inf) == expected
    assert not norm.requires_grad


def test_an_exhausted_generator_warns_at_the_callers_line():
    parameters = nn.Linear(2, 2).parameters()
    grad_norm(parameters)
    with pytest.warns(UserWarning, match="exhausted") as caught:
        grad_norm(parameters)
    assert [warning.filename for warning in caught] == [__file__]


@pytest.mark.parametrize(
    ("tensors", "options", "message"),
    [
        ([torch.ones(1), torch.ones(2, dtype=torch.int32)], {}, r"Tensor 1, of shape \(2,\).*int32"),
        ([torch.ones(2, dtype=torch.float8_e4m3fn)], {}, "Tensor 0.*float8"),
        (list(nn.Linear(1, 1).named_parameters()), {}, "found a tuple"),
        ([], {"norm_type": -1}, "norm_type"),
        ([], {"norm_type": math.nan}, "norm_type"),
        ([], {"norm_type": "fro"}, "norm_type"),
        ([], {"pipeline": "pp"}, "Pass mesh="),
        ([], {"mesh": "dp"}, "Expected a Mesh"),
    ],
)
def test_bad_input_is_named(tensors, options, message):
    with pytest.raises(ValueError, match=message) as caught:
        total_norm(tensors, **options)
    assert isinstance(caught.value, GradkitError)


def test_an_error_has_the_parameters_name():
    model = nn.Sequential(nn.Linear(2, 2))
    model[0].bias.main_grad = torch.ones(2, dtype=torch.int64)
    with pytest.raises(TypeError, match=r"Parameter '0.bias', of shape \(2,\).*int64"):
        grad_norm(model)
