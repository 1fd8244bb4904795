"""Traffic, overlap and memory."""

import gc
import time
from collections import Counter
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode

from gradkit import kernels
from gradkit.core.tensors.gradients import store_of
from gradkit.core.transport import memory
from gradkit.grad_buffers import GradBuffers
from testing.buffers import assert_gradients, every_path, give, weights, world_size
from testing.collectives import in_two_hops, over_sockets, record_collectives
from testing.memory import freeze_heap

SIZE = 1024


def step(buffers, model):
    with buffers.no_sync():
        give(model, [1] * len(model))
    give(model, [1] * len(model))
    buffers.finish()
    buffers.zero()


@over_sockets()
@in_two_hops()
def traffic():
    # Whole buffers' worth of bytes that a rank sends in a step of two microbatches.
    volumes = {"all-reduce": 1.5, "zero-1": 0.75, "zero-2": 1.5, "hsdp-1": 1, "hsdp-2": 1.5}
    for name, path in every_path().items():
        for wire, width in ((None, 4), (torch.bfloat16, 2)):
            model = weights(*[SIZE] * 3)
            buffers = GradBuffers(model, wire=wire, bucket_bytes=4 * SIZE, **path)
            with record_collectives() as calls:
                step(buffers, model)
            sends = [call for call in calls if call.name == "send"]
            assert sum(call.sent for call in sends) == volumes[name] * 3 * SIZE * width, name
            agreements = [call.name for call in calls if call.name not in ("send", "recv")]
            assert agreements == ["all_reduce"] * path.get("zero_stage", 1), name


def test_bytes_and_collectives(ranks):
    ranks(4, traffic)


@over_sockets()
def leaves_early():
    def wait_for_a_send(_):
        deadline = time.monotonic() + (20 if overlap else 0.05)
        while "send" not in calls.names and time.monotonic() < deadline:
            time.sleep(0.005)
        seen.append("send" in calls.names)

    for path in every_path().values():
        for overlap in (True, False):
            model, seen = weights(SIZE, SIZE), []
            buffers = GradBuffers(model, bucket_bytes=1, overlap=overlap, **path)
            model[0].register_hook(wait_for_a_send)
            with record_collectives() as calls:
                give(model, [1, 1])
                buffers.finish()
            assert seen == [overlap]


def test_buckets_leave_before_backward_ends(ranks):
    ranks(2, leaves_early)


def own_collectives():
    patience, memory.PATIENCE_SECONDS = memory.PATIENCE_SECONDS, 0.05
    for path in every_path().values():
        model = weights(*[SIZE] * 8)
        buffers = GradBuffers(model, bucket_bytes=1, **path)
        for parameter in model[:-1]:
            parameter.register_hook(lambda _: dist.all_reduce(torch.ones(1)))
        give(model, [1] * 7 + [None if dist.get_rank() else 4])  # rank 1 holds back every bucket
        assert_gradients(buffers, model, [1] * 7 + [2], 0)
    memory.PATIENCE_SECONDS = patience


def test_a_model_with_its_own_collectives_does_not_deadlock(ranks):
    ranks(2, own_collectives, timeout=60)


def live_bytes():
    tensors = (each for each in gc.get_objects() if type(each) is torch.Tensor)
    return sum({t.untyped_storage().data_ptr(): t.untyped_storage().nbytes() for t in tensors}.values())


class Allocations(TorchDispatchMode):
    """Counts the new tensors of SIZE bytes or more."""

    def __init__(self):
        super().__init__()
        self.large = Counter()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **(kwargs or {}))
        is_new = not any(each.alias_info for each in operator._schema.returns)
        if is_new and isinstance(result, torch.Tensor) and result.nbytes >= SIZE:
            self.large[str(operator), result.dtype, result.nbytes] += 1
        return result


@over_sockets()
def memory_use(stage):
    count, ranks = 8, world_size()
    model, bucket = weights(*[SIZE] * 2 * count, dtype=torch.bfloat16), 8 * SIZE
    freeze_heap()  # hides all earlier tensors
    buffers = GradBuffers(model, shard="dp", zero_stage=stage, bucket_bytes=bucket)
    sizes = []
    for steps in (3, 197):
        for _ in range(steps):
            step(buffers, model)
        sizes.append(live_bytes())
    with Allocations() as allocations:
        step(buffers, model)
    kept = bucket * count * (1 / ranks + (stage == 1))
    assert kept <= sizes[1] <= kept + 4 * bucket
    assert sizes[1] <= sizes[0] + 64  # gloo's thread may still hold the last step's few flags
    plain = weights(*[SIZE] * 2 * count, dtype=torch.bfloat16)
    with Allocations() as autograds:
        for _ in range(2):
            give(plain, [1] * len(plain))
            plain.zero_grad()
    assert autograds.large
    assert allocations.large == autograds.large
    return f"stage {stage}: {[size / (2 * count * SIZE) for size in sizes]} bytes a parameter"


@pytest.mark.slow
def test_memory_is_bounded_and_flat(ranks):
    print([ranks(2, memory_use, stage)[0] for stage in (1, 2)])


def fill_neighbours_out_of_order():
    model = weights((4096,), (4096,))
    GradBuffers(model, shard="dp", bucket_bytes=4096 * 4)
    spy = mock.Mock(wraps=kernels.ReferenceBackend(), spec=kernels.ReferenceBackend)
    with kernels.use_backend(spy):
        give(list(model)[::-1], [1.0, 1.0])
        store_of(model[0]).finish()
    return spy.accumulate.call_count


def test_a_bucket_that_is_just_early_is_still_packed_in_one_pass(ranks):
    assert ranks(2, fill_neighbours_out_of_order) == [2, 2]


class Passes(TorchDispatchMode):
    """Counts torch's own operations that write a parameter's worth or more."""

    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **(kwargs or {}))
        is_large = type(result) is torch.Tensor and result.numel() >= SIZE
        is_large = is_large and result.dtype is not torch.uint8  # a link's copy of a peer's row
        if is_large and not operator.is_view and "empty" not in str(operator):
            self.counts[str(operator)] += 1
        return result


@in_two_hops()
def passes_of_a_warm_step():
    launches_a_bucket = {  # in a step of two microbatches
        "all-reduce": {"accumulate": 2, "add_cast": 1, "sum_rows": 2},  # it packs and unpacks the way back
        "zero-1": {"accumulate": 1, "add_cast": 1, "sum_rows": 1},
        "zero-2": {"accumulate": 2, "sum_rows": 2},
    }
    buckets, members, real = 3, 4, kernels.backend_for("cpu")
    for name, path in every_path().items():
        model = weights(*[SIZE] * buckets * members, dtype=torch.bfloat16)
        buffers = GradBuffers(model, wire=torch.bfloat16, bucket_bytes=4 * SIZE * members, **path)
        step(buffers, model)
        spy, gradients = mock.Mock(wraps=real, spec=type(real)), [torch.ones_like(p) for p in model]
        with kernels.use_backend(spy), Passes() as passes:
            with buffers.no_sync():
                torch.autograd.backward(list(model), gradients)
            torch.autograd.backward(list(model), gradients)
            buffers.finish()
            buffers.zero()
        launches = Counter(kernel for kernel, *_ in spy.method_calls if kernel != "serves")
        # Through shared memory, the way back also copies the peer's row, as gloo would.
        assert launches.pop("copy_past_cache", 0) <= buckets * (name == "all-reduce"), name
        assert launches == {kernel: n * buckets for kernel, n in launches_a_bucket[name].items()}, name
        # Autograd's own, of `gradients`. `.grad` takes the second pass's first one as it is.
        assert passes.counts == {"aten.copy_.default": 2 * len(model) - 1}, name


def test_launches_grow_with_buckets_and_nothing_is_zeroed(ranks):
    ranks(2, passes_of_a_warm_step)
