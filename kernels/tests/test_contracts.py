"""What every kernel promises beside its result: versions, no wait for the device, no large allocation."""

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode

from gradkit.kernels import (
    AdamWSettings,
    AdamWTensors,
    adamw_,
    add_cast_,
    cast_scale_accumulate_,
    int8_bytes,
    norm_from_power_sums,
    pack_int8_,
    power_sums,
    scale_,
    sum_int8_,
    sum_rows_,
    use_backend,
)

from .values import BF16, FP32, FP64


class Operands:
    def __init__(self, length, device):
        def zeros(shape, dtype=FP32):
            return torch.zeros(shape, dtype=dtype, device=device)

        self.grad, self.master, self.mean, self.variance = (zeros(length) for _ in range(4))
        self.weight, self.rows = zeros(length, BF16), zeros((2, length), BF16)
        self.payload = zeros(int8_bytes(length), torch.uint8)
        self.scalar, self.step, self.skip = zeros(()), zeros(()), zeros((), torch.bool)

    def versions(self):
        return {name: tensor._version for name, tensor in vars(self).items()}


def adamw(x):
    tensors = AdamWTensors([x.weight], [x.grad], [x.mean], [x.variance], [x.step], [x.master])
    adamw_(tensors, AdamWSettings(lr=x.scalar), factor=x.scalar, skip=x.skip)


def norms(x):
    orders = (2.0, 0.0, 3.0, float("inf"), float("-inf"))
    return sum(norm_from_power_sums(power_sums([[x.grad, x.weight], []], p), p) for p in orders)


# Each kernel, and the operands that it writes.
CALLS = {
    "accumulate": (lambda x: cast_scale_accumulate_(x.grad, x.weight, x.scalar), {"grad"}),
    "add_cast": (lambda x: add_cast_(x.weight, x.grad, x.mean, x.scalar), {"weight"}),
    "scale": (lambda x: scale_([x.grad, x.mean[::2]], x.scalar), {"grad", "mean"}),
    "norms": (norms, set()),
    "sum_rows": (lambda x: sum_rows_(x.grad, x.rows, own=x.weight), {"grad"}),
    "pack_int8": (lambda x: pack_int8_(x.payload, x.grad, residual=x.mean), {"payload", "mean"}),
    "sum_int8": (lambda x: sum_int8_(x.grad, x.payload[None]), {"grad"}),
    "adamw": (adamw, {"weight", "master", "mean", "variance", "step"}),
}
each_kernel = pytest.mark.parametrize(("call", "written"), CALLS.values(), ids=CALLS)


class Watcher(TorchDispatchMode):
    """Records torch's operations, and the most elements that one of them allocated."""

    def __init__(self):
        super().__init__()
        self.operations, self.largest = set(), 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        self.operations.add(func)
        if isinstance(result, torch.Tensor) and func._schema.returns[0].alias_info is None:
            self.largest = max(self.largest, result.numel())
        return result


@each_kernel
def test_a_write_bumps_the_version_and_a_read_does_not(device, call, written):
    operands = Operands(300, device)
    before = operands.versions()
    call(operands)
    assert {name for name, version in operands.versions().items() if version > before[name]} == written


def test_autograd_notices_a_saved_tensor_that_a_kernel_changed(device):
    weight = torch.ones(3, device=device, requires_grad=True)
    loss = (weight * weight).sum()
    scale_(weight, 2.0)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@each_kernel
def test_meta_tensors_of_any_size_pass_so_the_host_reads_nothing(call, written):
    result = call(Operands(10**7, "meta"))
    assert result is None or (result.is_meta and result.dtype == FP64)


def test_strided_meta_tensors_take_one_launch_however_large():
    tensor = torch.empty(2**15, 2**15, device="meta")[:, ::2]
    with Watcher() as watcher:
        scale_(tensor, 2.0)
    assert watcher.largest == tensor.numel()


@each_kernel
def test_fake_tensors_reach_no_compiled_kernel(call, written):
    with FakeTensorMode():
        operands = Operands(300, "cpu")
        result = call(operands)
    assert result is None or (type(result) is type(operands.grad) and result.dtype == FP64)


@each_kernel
@pytest.mark.parametrize("backend", ["reference", "cpu"])
def test_no_scalar_is_read_through_torch_and_no_temporary_has_the_size_of_a_gradient(backend, call, written):
    operands = Operands(2**21 + 2, "cpu")
    with use_backend(backend), Watcher() as watcher:
        call(operands)
    assert torch.ops.aten._local_scalar_dense.default not in watcher.operations
    assert watcher.largest <= 2**20


def assert_not_written(device, factor):
    signalling_nans = torch.full((300,), 0x7F800001, dtype=torch.int32, device=device)  # any product differs
    scale_(signalling_nans.view(FP32), factor)
    assert (signalling_nans == 0x7F800001).all()


def test_a_factor_of_one_writes_nothing(device):
    assert_not_written(device, 1.0)


def test_nor_does_a_tensor_of_one_where_a_kernel_can_branch_on_it(fused_device):
    assert_not_written(fused_device, torch.ones((), device=fused_device))


@pytest.mark.parametrize("dtype", [BF16, torch.float16], ids=str)
def test_fp64_reaches_16_bits_through_fp32(device, dtype):
    """Just above a tie, which fp32 makes a tie. One rounding would go up."""
    source = torch.full((64,), 1 + torch.finfo(dtype).eps / 2 + 2**-40, dtype=FP64, device=device)
    targets = [torch.zeros_like(source, dtype=dtype) for _ in range(3)]
    cast_scale_accumulate_(targets[0], source)
    add_cast_(targets[1], source, torch.zeros_like(source))
    sum_rows_(targets[2], source[None])
    assert torch.cat(targets).tolist() == [1.0] * 192
