"""Every wire by every algorithm, against sums in fp64."""

import itertools
import math
from contextlib import closing
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from gradkit.core import Residuals, Transport
from gradkit.core.transport import links
from gradkit.core.transport.algorithms import default_algorithm
from gradkit.core.transport.links.collective import CollectiveLink
from gradkit.core.transport.wires import CastWire, Int8Wire
from gradkit.kernels import use_backend
from testing.collectives import in_two_hops, over_sockets, record_collectives
from testing.user_wire import Fp24Wire

# For each wire, the most that one packing changes a value, as a fraction of the largest value beside it.
WIRES = {None: 2**-23, torch.bfloat16: 2**-8, torch.float16: 2**-11, torch.int8: 1 / 254, Fp24Wire(): 2**-15}


def connect(wire, algorithm=None, hosts=None, as_on_nccl=False, **settings):
    with mock.patch.object(links, "LINKS", [CollectiveLink] if as_on_nccl else links.LINKS):
        return closing(Transport(None, "cpu", wire=wire, algorithm=algorithm, hosts=hosts, **settings))


def routes(wire):
    yield from [("direct", None, False), ("direct", None, True), ("two_level", 1, False)]
    if wire is None:
        yield "native", None, False
    if dist.get_world_size() == 4:
        yield from itertools.product(["two_level"], [2, list("abab"), list("baab")], [False, True])


def every_transport(wires=WIRES):
    for wire in wires:
        for route in routes(wire):
            with connect(wire, *route) as transport:
                yield transport, wire, (wire, *route)


def draw(length, dtype=torch.float32, seed=0):
    """A row for each rank, the same on all of them."""
    generator = torch.Generator().manual_seed(length + seed)
    return (torch.rand(dist.get_world_size(), length, generator=generator) * 2 - 1).to(dtype)


def assert_sum(result, exact, rounding, case):
    # Each rank's values, the nodes' sums and the total are each rounded once, and every value is below 1.
    limit = rounding * dist.get_world_size() * (3 if case[1] == "two_level" else 2)
    torch.testing.assert_close(result.double(), exact, rtol=0, atol=limit, msg=lambda text: f"{case}: {text}")


def all_reduce_everywhere():
    results = []
    for transport, wire, case in every_transport():
        for length in (0, 1, 3072, 4099):
            rows = draw(length)
            tensor = rows[dist.get_rank()].clone()
            squares = transport.all_reduce(tensor, scale=0.25).wait()
            assert_sum(tensor, rows.double().sum(0) / 4, WIRES[wire] / 4, case)
            assert squares is None or math.isclose(squares, tensor.double().square().sum(), rel_tol=1e-6)
            results.append(tensor.numpy().tobytes())
    return results


@pytest.mark.parametrize("size", [1, 2, 3, 4])
def test_all_reduce_matches_fp64_and_is_the_same_on_all_ranks(ranks, size):
    first, *others = ranks(size, all_reduce_everywhere)
    assert all(other == first for other in others)


def reduce_scatter_everywhere():
    rank, size = dist.get_rank(), dist.get_world_size()
    for transport, wire, case in every_transport():
        for length in (0, 1, 1025, 5120):
            rows = draw(length * size)
            tensor, out = rows[rank].clone(), torch.full((length,), math.nan)
            transport.reduce_scatter(out, tensor, scale=0.5, residuals=Residuals()).wait()
            assert_sum(out, rows.double().sum(0).view(size, length)[rank] / 2, WIRES[wire] / 2, case)
            assert torch.equal(tensor, rows[rank]), case


@pytest.mark.parametrize("size", [1, 3, pytest.param(4, marks=pytest.mark.slow)])
def test_reduce_scatter_matches_fp64_and_leaves_its_input(ranks, size):
    ranks(size, reduce_scatter_everywhere)


def uneven_bounds(unit):
    lengths = [3, 0, 1, 2][: dist.get_world_size()]
    return [0, *itertools.accumulate(length * unit for length in lengths)]


def send_uneven_rows():
    rank, bounds = dist.get_rank(), uneven_bounds(Int8Wire.block * Fp24Wire.block)
    rows = draw(bounds[-1])

    def pack(payload, wire, factor):
        wire.pack(payload, rows[rank], factor, None)

    for transport, wire, case in every_transport():
        for scatter in (True, False):
            exact = rows.double().sum(0)[slice(*bounds[rank : rank + 2]) if scatter else slice(None)]
            out = torch.ones(len(exact))
            transport.send(pack, bounds, out, scatter=scatter, overwrite=False, residuals=Residuals())
            transport.reclaim()
            assert_sum(out, exact + 1, WIRES[wire], case)


@pytest.mark.parametrize("size", [3, pytest.param(4, marks=pytest.mark.slow)])
def test_packed_messages_with_uneven_rows_add_to_their_target(ranks, size):
    ranks(size, send_uneven_rows)


def all_gather_everywhere():
    rank, size = dist.get_rank(), dist.get_world_size()
    for transport, _, case in every_transport([None, torch.int8]):
        for dtype, bounds in itertools.product(
            [torch.bfloat16, torch.int64], [None, uneven_bounds(7), [0] * size + [5]]
        ):
            cuts = bounds or range(0, 7 * size + 1, 7)
            whole = (draw(cuts[-1])[0] * 1000).to(dtype)
            tensor = torch.zeros_like(whole)
            tensor[cuts[rank] : cuts[rank + 1]] = whole[cuts[rank] : cuts[rank + 1]]
            transport.all_gather(tensor, bounds).wait()
            assert torch.equal(tensor, whole), (case, bounds)


@pytest.mark.parametrize("size", [1, 3, 4])
def test_all_gather_is_exact_whatever_the_wire(ranks, size):
    ranks(size, all_gather_everywhere)


def gather_in_inference_mode():
    for transport, _, case in every_transport([None]):
        made_outside = torch.full((2,), dist.get_rank())
        with torch.inference_mode():
            for tensor in (made_outside, made_outside.clone()):
                transport.all_gather(tensor).wait()
                assert tensor.tolist() == [0, 1], case


def test_all_gather_works_in_inference_mode(ranks):
    ranks(2, gather_in_inference_mode)


def gather_again_and_again():
    rank, size = dist.get_rank(), dist.get_world_size()
    for transport, _, case in every_transport([None]):
        prepared = []
        for bounds in (range(0, 7 * size + 1, 7), uneven_bounds(5)):
            tensor = torch.empty(bounds[-1])
            prepared.append(
                (tensor, slice(*bounds[rank : rank + 2]), transport.prepare_gather(tensor, bounds))
            )
        for seed, (tensor, own, gather) in itertools.product((1, 2), prepared):
            whole = draw(len(tensor), seed=seed)[0]
            tensor.zero_()[own] = whole[own]
            transport.all_gather(torch.zeros(1000 * seed * size))  # replaces the staging memory
            gather().wait()
            assert torch.equal(tensor, whole), case


@pytest.mark.parametrize("size", [1, 4])
def test_a_prepared_gather_sends_the_current_values(ranks, size):
    ranks(size, gather_again_and_again)


@use_backend("reference")  # compiling a kernel for each pair of dtypes would take longer than all these tests
def reduce_other_dtypes():
    for dtype, rounding in [(torch.bfloat16, 2**-8), (torch.float16, 2**-11), (torch.float64, 2**-52)]:
        rows = draw(1000, dtype)
        for wire in (None, torch.float64):
            with connect(wire, dtype=dtype) as transport:
                tensor = rows[dist.get_rank()].clone()
                transport.all_reduce(tensor).wait()
            # One rounding, of the total. fp16 also divides values into its subnormal range.
            torch.testing.assert_close(
                tensor.double(), rows.double().sum(0), rtol=rounding, atol=rounding / 1000
            )
    with connect(torch.bfloat16) as transport:
        out = torch.empty(1)
        transport.reduce_scatter(out, torch.full((4,), 256.0 if dist.get_rank() == 0 else 1.0)).wait()
        assert out == 259  # bf16 has no such number, and its running sum would stay at 256


def test_sums_are_wider_than_the_values(ranks):
    ranks(4, reduce_other_dtypes)


def reduce_non_finite_values():
    rank, size, rows = dist.get_rank(), dist.get_world_size(), draw(2048)
    for transport, wire, case in every_transport():
        gathered, scattered, out = Residuals(), Residuals(), torch.empty(2048 // size)
        for bad, culprit in [(math.nan, size - 1), (math.inf, 0), (-math.inf, 1), (None, None)]:
            tensor = rows[rank].clone()
            if rank == culprit:
                tensor[5::512] = bad
            transport.reduce_scatter(out, tensor, residuals=scattered).wait()
            transport.all_reduce(tensor, residuals=gathered).wait()
            assert bad is None or not (tensor[5::512].isfinite().any() or out[5].isfinite()), case
        exact = rows.double().sum(0)
        assert_sum(tensor, exact, 2 * WIRES[wire], case)  # residuals bring the last step's rounding too
        assert_sum(out, exact.view(size, -1)[rank], 2 * WIRES[wire], case)


@pytest.mark.parametrize("size", [2, pytest.param(4, marks=pytest.mark.slow)])
def test_nan_and_inf_arrive_and_do_not_poison_the_next_step(ranks, size):
    ranks(size, reduce_non_finite_values)


def average_beyond_fp16():
    with connect(torch.float16) as transport:
        tensor, out = torch.full((2,), 0.0 if dist.get_rank() else 100000.0), torch.empty(1)
        transport.reduce_scatter(out, tensor, scale=0.5).wait()
        transport.all_reduce(tensor, scale=0.5).wait()
        total, too_large = torch.full((1,), 60000.0), torch.full((1,), 1e6)
        transport.all_reduce(total).wait()
        transport.all_reduce(too_large).wait()
    return [value.item() for value in (out, tensor[0], total, too_large)]


def test_fp16_divides_before_it_sends(ranks):
    mean = torch.tensor(50000.0).half().item()
    assert ranks(2, average_beyond_fp16) == [[mean, mean, 120000, math.inf]] * 2


def error_of_the_mean(transport, rows, residuals, steps):
    total = torch.zeros(rows.shape[1], dtype=torch.float64)
    for _ in range(steps):
        tensor = rows[dist.get_rank()].clone()
        transport.all_reduce(tensor, residuals=residuals).wait()
        total += tensor
    return (total / steps - rows.double().sum(0)).abs().max()


def feed_errors_back():
    rows = draw(1500)
    for route in [("direct", None), ("two_level", 2)]:
        with connect(torch.int8, *route) as transport:
            residuals, lost = Residuals(), error_of_the_mean(transport, rows, None, 2)
            assert error_of_the_mean(transport, rows, residuals, 32) < lost / 16
            error_of_the_mean(transport, rows * 1e6, residuals, 1)
            residuals.clear_if(torch.tensor(False))
            assert residuals.tensors()[0].any()
            residuals.clear_if(torch.tensor(True))
            assert error_of_the_mean(transport, rows, residuals, 1) == lost


def test_error_feedback_converges_and_can_be_cleared(ranks):
    ranks(4, feed_errors_back)


@over_sockets()
@in_two_hops()
def count_bytes():
    rank, length = dist.get_rank(), 4096
    for wire, nbytes in [(None, 4 * length), (torch.bfloat16, 2 * length), (torch.int8, length * 260 // 256)]:
        for algorithm, leaving_node in [("direct", nbytes // 2), ("two_level", nbytes // 4)]:
            with connect(wire, algorithm, hosts=2) as transport:
                with record_collectives() as scatter:
                    transport.reduce_scatter(torch.empty(length // 4), torch.ones(length)).wait()
                with record_collectives() as both:
                    transport.all_reduce(torch.ones(length)).wait()
            assert (scatter.sent, both.sent) == (nbytes * 3 // 4, nbytes * 3 // 2)
            assert sum(call.sent for call in scatter if call.peer // 2 != rank // 2) == leaving_node
            assert sum(call.sent for call in both if call.peer // 2 != rank // 2) == 2 * leaving_node


def test_bytes_sent_follow_the_wire_and_two_levels_keep_them_inside_nodes(ranks):
    ranks(4, count_bytes)


@over_sockets()
def reduce_with_padding():
    with connect(torch.bfloat16) as transport:
        transport.all_reduce(torch.full((128,), math.nan)).wait()
        with mock.patch.object(dist, "isend", wraps=dist.isend) as isend:
            transport.all_reduce(torch.ones(1)).wait()
    assert isend.called
    assert all(call.args[0].view(torch.bfloat16).isfinite().all() for call in isend.call_args_list)


def test_padding_carries_no_stale_memory(ranks):
    ranks(2, reduce_with_padding)


@pytest.mark.parametrize(
    ("backend", "wire", "node_sizes", "expected"),
    [
        ("nccl", CastWire(torch.float32), [8, 8], "native"),
        ("nccl", CastWire(torch.bfloat16), [8], "direct"),
        ("nccl", CastWire(torch.bfloat16), [8, 8], "two_level"),
        ("nccl", Int8Wire(), [1, 1, 1], "direct"),
        ("nccl", Int8Wire(), [8, 4], "direct"),
        ("gloo", CastWire(torch.float32), [4], "direct"),
        ("gloo", CastWire(torch.float32), [2, 2], "two_level"),
    ],
)
def test_default_algorithm(backend, wire, node_sizes, expected):
    assert default_algorithm(backend, wire, node_sizes) == expected


def choose_algorithms():
    chosen = [Transport(None, "cpu", hosts=hosts).algorithm for hosts in (None, 2, 3, list("abab"))]
    with mock.patch.dict("os.environ", GROUP_RANK=str(dist.get_rank() // 2)):
        return [*chosen, Transport(None, "cpu").algorithm]


def test_nodes_are_given_or_found(ranks):
    assert ranks(4, choose_algorithms) == [["direct", "two_level", "direct", "two_level", "two_level"]] * 4


def reduce_in_subgroups():
    rank = dist.get_rank()
    group, _ = dist.new_subgroups_by_enumeration([[0, 2, 3], [1]])
    tensor = torch.full((3,), 10.0**rank)
    Transport(group, "cpu").all_reduce(tensor).wait()
    return tensor[0].item()


def test_a_subgroup_needs_only_its_members(ranks):
    assert ranks(4, reduce_in_subgroups) == [1101, 10, 1101, 1101]
