"""Rows of very unequal lengths travel in windows: the same sums, in an inbox of bounded size."""

import itertools
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from gradkit.core import Transport
from gradkit.core.transport import links
from gradkit.core.transport.algorithms import direct
from gradkit.core.transport.links.collective import CollectiveLink
from testing.collectives import in_two_hops
from testing.fake_world import fake_world

ROWS = [(0, 0, 9, 0), (1, 12, 0, 7)]  # in blocks of the int8 wire


def reduced(transport, values, bounds, scatter):
    """Twice, so that the second sum adds to the first."""
    rank = dist.get_rank()
    out = values.new_empty(bounds[rank + 1] - bounds[rank] if scatter else bounds[-1])
    for overwrite in (True, False):
        pending = transport.send(
            lambda payload, wire, factor: wire.pack(payload, values, factor, None),
            bounds,
            out,
            scatter=scatter,
            scale=0.5,
            overwrite=overwrite,
        )
        transport.reclaim()
    return out, pending.wait()


def staged_bytes(transport):
    return {name: len(area) for name, area in transport._algorithm.link.scratch._areas.items()}


@in_two_hops()
def windows_change_no_bit():
    routes = [(links.LINKS, "direct"), ([CollectiveLink], "direct"), (links.LINKS, "two_level")]
    for (kinds, algorithm), wire in itertools.product(routes, (None, torch.int8)):
        with mock.patch.object(links, "LINKS", kinds):
            whole, windowed = (Transport(None, "cpu", wire=wire, algorithm=algorithm, hosts=2) for _ in "ab")
        for rows, scatter in itertools.product(ROWS, (True, False)):
            bounds = [0, *itertools.accumulate(1024 * blocks for blocks in rows)]
            everyone = torch.randn(4, bounds[-1], generator=torch.Generator().manual_seed(0))
            expected, _ = reduced(whole, everyone[dist.get_rank()], bounds, scatter)
            with mock.patch.object(direct, "SMALL_INBOX_BYTES", 0):
                out, squares = reduced(windowed, everyone[dist.get_rank()], bounds, scatter)
            assert torch.equal(out, expected)
            torch.testing.assert_close(squares, out.double().square().sum(), rtol=1e-6, atol=0)
            exact = everyone.double().sum(0)[bounds[dist.get_rank()] if scatter else 0 :][: len(out)]
            torch.testing.assert_close(out.double(), exact, rtol=0, atol=0.15 if wire else 1e-5)
        if algorithm == "direct" and dist.get_rank() == 1:
            assert staged_bytes(windowed)["inbox"] < staged_bytes(whole)["inbox"]
        whole.close()
        windowed.close()


def test_windows_change_no_bit_of_a_sum(ranks):
    ranks(4, windows_change_no_bit)


@pytest.mark.parametrize(("algorithm", "messages"), [("direct", 2), ("two_level", 5)])
def test_the_owner_of_one_matrix_on_64_ranks_stages_a_few_messages(algorithm, messages):
    values = torch.empty(4096 * 14336, device="meta")  # 112 MiB in bf16
    with fake_world(64):
        transport = Transport(None, "meta", wire=torch.bfloat16, algorithm=algorithm, hosts=8)
        reduced(transport, values, [0] + [len(values)] * 64, scatter=True)
        assert sum(staged_bytes(transport).values()) <= messages * 112 << 20
