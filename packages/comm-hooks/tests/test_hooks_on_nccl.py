"""The transport and the hooks on real NCCL ranks, one for each GPU."""

from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from gradkit.comm_hooks import QuantizedState, allreduce_hook, bf16_hook, fp16_hook, quantized_hook
from gradkit.core import Transport
from gradkit.core.transport.lanes import lane_for
from testing.hooked_models import Weights

pytestmark = pytest.mark.gpu

BUSY_CYCLES = 2 * 10**9  # about a second
ROUTES = [(None, "native"), (None, "direct"), (torch.bfloat16, "direct"), (torch.int8, "two_level")]


@pytest.fixture
def on_gpus(ranks):
    def run(function, at_least=1):
        size = min(torch.cuda.device_count(), 4)
        if size < at_least:
            pytest.skip(f"needs {at_least} GPUs")
        ranks(size, function, timeout=300)
        ranks.discard(size)

    return run


def nccl_group():
    device = torch.device("cuda", dist.get_rank())
    torch.cuda.set_device(device)
    return dist.new_group(backend="nccl", timeout=timedelta(minutes=2)), device


def test_a_lane_runs_beside_the_compute_stream_and_keeps_its_inputs():
    device = torch.device("cuda", 0)
    lane, out, values = lane_for(device), torch.zeros(2**20, device=device), torch.ones(2**20, device=device)
    torch.cuda.synchronize()

    def slow_copy(source):
        torch.cuda._sleep(BUSY_CYCLES)
        out.copy_(source)

    pending = lane.submit(lambda source=values: slow_copy(source), [values])
    del values
    torch.full((2**20,), 7.0, device=device)  # the allocator would reuse that memory
    torch.cuda.current_stream().synchronize()
    assert not pending.ends_within(0)
    assert (pending.as_future(out).wait() == 1).all()


def reduce_behind_a_busy_lane():
    (group, device), size = nccl_group(), dist.get_world_size()
    rows = torch.rand(size, 5000 * size, generator=torch.Generator().manual_seed(0))
    for wire, algorithm in ROUTES:
        transport = Transport(group, device, wire=wire, algorithm=algorithm, hosts=2 - size % 2)
        for warm in (False, True):
            tensor, out = rows[dist.get_rank()].to(device), torch.empty(5000, device=device)
            torch.cuda.synchronize()
            if warm:
                transport.channel.submit(lambda: torch.cuda._sleep(BUSY_CYCLES))
                torch.cuda.set_sync_debug_mode("error")
            transport.reduce_scatter(out, tensor)
            pending = transport.all_reduce(tensor)
            torch.cuda.set_sync_debug_mode("default")
            torch.cuda.current_stream().synchronize()
            assert not (warm and pending.ends_within(0)), "the host or the compute stream waited"
            pending.wait()
            exact, limit = rows.double().sum(0), size * (1e-6 if wire is None else 3 * 2**-8)
            torch.testing.assert_close(tensor.cpu().double(), exact, rtol=0, atol=limit)
            torch.testing.assert_close(
                out.cpu().double(), exact.chunk(size)[dist.get_rank()], rtol=0, atol=limit
            )


def test_neither_the_host_nor_the_compute_stream_waits(on_gpus):
    on_gpus(reduce_behind_a_busy_lane, at_least=2)


def train_with_each_hook():
    (group, device), size = nccl_group(), dist.get_world_size()
    rows = torch.rand(size, 3, 5000, generator=torch.Generator().manual_seed(0))
    for hook, limit in [
        (allreduce_hook, 1e-6),
        (fp16_hook, 2**-10),
        (bf16_hook, 2**-7),
        (quantized_hook, 2**-6),
    ]:
        model = Weights(5000, 5000, 5000).to(device)
        ddp = DistributedDataParallel(model, process_group=group, bucket_cap_mb=0.01)
        ddp.register_comm_hook(QuantizedState(group) if hook is quantized_hook else group, hook)
        for _ in range(3):
            ddp.zero_grad()
            ddp(*rows[dist.get_rank()].to(device)).backward()
            result = torch.stack([weight.grad for weight in model.weights]).cpu().double()
            torch.testing.assert_close(result, rows.double().mean(0), rtol=0, atol=limit)


def test_hooks_match_fp64(on_gpus):
    on_gpus(train_with_each_hook)
