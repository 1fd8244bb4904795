"""A job with NCCL alone: the hosts meet through the store, and gloo's failure says what to set."""

import os
import threading
from datetime import timedelta
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.testing._internal.distributed.fake_pg  # registers the back end

from gradkit.core import StateError, Transport
from gradkit.core.internal import (
    Team,
    any_rank,
    background_exchange,
    gather_integers,
    gather_large_objects,
    gather_objects,
)
from gradkit.core.ranks import store_exchange
from gradkit.core.ranks.store_exchange import StoreExchange
from gradkit.core.torch_private import all_groups
from testing.collectives import record_collectives


def device_only(**options):
    return Team.of(dist.new_group(backend="cuda:gloo", **options))


def over_tcp():
    """A store as torchrun's, served by the first rank."""
    server = dist.TCPStore("127.0.0.1", 0, is_master=True) if dist.get_rank() == 0 else None
    port = gather_objects(Team.of(None), server and server.port)[0]
    return mock.patch.object(
        store_exchange, "default_store", return_value=server or dist.TCPStore("127.0.0.1", port)
    )


def exchanges():
    team, rank = device_only(), dist.get_rank()
    groups = len(all_groups())
    with record_collectives() as calls:
        assert gather_integers(team, [rank, True]) == [[each, 1] for each in range(3)]
        assert gather_objects(team, {"odd": rank % 2}) == [{"odd": 0}, {"odd": 1}, {"odd": 0}]
        assert any_rank(team, [False, rank == 0, rank == 2, True]) == [False, True, True, True]
        assert any_rank(team, []) == []
    assert (calls.names, len(all_groups())) == ([], groups)


def test_hosts_exchange_with_no_collective_and_no_group(ranks):
    ranks(3, exchanges)


def many_exchanges():
    team = device_only()
    with over_tcp() as default_store:
        exchange, counts = StoreExchange(team, "many"), []
        for number in range(60):
            flags = [number % 3 == dist.get_rank(), number % 2 == dist.get_rank() == 1]
            assert exchange.any_rank(flags) == [True, bool(number % 2)]
            if number in (1, 59):
                dist.barrier()
                counts.append(default_store().num_keys())
                dist.barrier()
    assert counts[0] == counts[1]


def test_exchanges_leave_nothing_in_the_store(ranks):
    ranks(3, many_exchanges)


def after_a_restart():
    team, rank = device_only(timeout=timedelta(seconds=30)), dist.get_rank()
    with over_tcp() as default_store:
        assert StoreExchange(team, "reborn").gather_objects("old") == ["old"] * 3
        if rank:  # a second world died while its ranks were meeting
            default_store().append(team.name_for("reborn"), f"{rank:016}")
        assert StoreExchange(team, "reborn").gather_objects(rank) == [0, 1, 2]
        dist.barrier()


def test_what_an_earlier_world_left_in_the_store_is_never_taken_for_an_answer(ranks):
    ranks(3, after_a_restart)


def beside_a_waiting_thread():
    team, merged = device_only(), []
    with over_tcp():
        apart, main = background_exchange(team, "beside"), StoreExchange(team, "main")
        thread = threading.Thread(target=lambda: merged.append(apart.any_rank([dist.get_rank() == 1])))
        if dist.get_rank() == 0:
            thread.start()
            thread.join(0.2)
        assert main.gather_integers([7]) == [[7]] * 3
        if dist.get_rank():
            thread.start()
        thread.join()
        dist.barrier()
    assert merged == [[True]]


def test_an_exchange_in_the_background_does_not_block_the_store(ranks):
    ranks(3, beside_a_waiting_thread)


def one_rank_stays_away():
    team = device_only(timeout=timedelta(seconds=2))
    exchange = StoreExchange(team, "absent")
    if dist.get_rank() < 2:
        with pytest.raises(StateError, match="same calls on every rank"):
            exchange.any_rank([True, False])
        with pytest.raises(StateError, match="same calls on every rank"):
            StoreExchange(team, "absent").any_rank([True, False])
    dist.barrier()


@pytest.mark.slow
def test_a_rank_that_never_comes_is_an_error_within_the_groups_timeout(ranks):
    ranks(3, one_rank_stays_away)


def beside_another_back_end():
    team = Team.of(dist.new_group(backend="cpu:gloo,cuda:fake"))
    assert team.host_group is not team.group
    return any_rank(team, [dist.get_rank() == 0])


def test_hosts_leave_the_users_gloo_group_to_background_saves(ranks):
    assert ranks(2, beside_another_back_end) == [[True]] * 2


def without_numpy():
    team, rank = Team.of(None), dist.get_rank()
    with mock.patch.object(torch.Tensor, "numpy", side_effect=RuntimeError("Numpy is not available")):
        assert gather_objects(team, "x" * rank) == ["", "x"]
        assert gather_large_objects(team, "x" * rank, receiver=1) == (["", "x"] if rank else [])


def test_objects_travel_without_numpy(ranks):
    ranks(2, without_numpy)


def without_a_usable_interface(folder):
    from gradkit.step import save_checkpoint

    team, model = device_only(), torch.nn.Linear(1, 1)
    with mock.patch.dict(os.environ, GLOO_SOCKET_IFNAME="no-such-one"):
        assert gather_objects(team, 1) == [1, 1]
        for needs_gloo in (
            lambda: gather_large_objects(team, 1),
            lambda: Transport(team.group, "cpu"),
            lambda: save_checkpoint(folder, model, torch.optim.SGD(model.parameters())),
        ):
            with pytest.raises(RuntimeError, match="set GLOO_SOCKET_IFNAME"):
                needs_gloo()


def test_where_gloo_is_needed_its_failure_names_the_variable(ranks, tmp_path):
    ranks.discard(2)  # whose groups are already connected
    ranks(2, without_a_usable_interface, tmp_path)
    ranks.discard(2)
