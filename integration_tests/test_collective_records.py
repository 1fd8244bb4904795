import threading

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor, Partial, init_device_mesh

from testing.collectives import record_collectives


def make_calls():
    rank = dist.get_rank()
    values, exchanged, letter = torch.ones(4), torch.empty(2, dtype=torch.bfloat16), torch.tensor([rank])
    partial = DTensor.from_local(torch.ones(3), init_device_mesh("cpu", (2,)), [Partial()])

    def in_background():
        dist.all_to_all_single(exchanged, torch.full_like(exchanged, rank))
        (dist.irecv(letter, 0) if rank else dist.isend(letter, 1)).wait()

    with record_collectives() as calls:
        dist.all_reduce(values)
        thread = threading.Thread(target=in_background, name="background")
        thread.start()
        thread.join()
        summed = partial.full_tensor().tolist()
    dist.barrier()
    assert (values.tolist(), exchanged.tolist(), letter.item(), summed) == ([2] * 4, [0, 1], 0, [2] * 3)
    return [(call.name, call.sent, call.received, call.peer, call.thread == "background") for call in calls]


def test_calls_of_any_thread_are_recorded_and_still_run(ranks):
    first, second = ranks(2, make_calls)
    before = [("all_reduce", 16, 16, None, False), ("all_to_all", 4, 4, None, True)]
    after = [("all_reduce", 12, 12, None, False)]
    assert first == [*before, ("send", 8, 0, 1, True), *after]
    assert second == [*before, ("recv", 0, 8, 0, True), *after]


def train_with_ddp():
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1, bias=False))
    loss = model(torch.full((4,), float(dist.get_rank()))).sum()
    with record_collectives() as calls:
        loss.backward()
    return calls.names, calls.sent, model.module.weight.grad.tolist()


def test_calls_made_from_cpp_are_recorded(ranks):
    assert ranks(2, train_with_ddp) == [(["all_reduce"], 16, [[0.5] * 4])] * 2
