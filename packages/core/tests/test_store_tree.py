"""More ranks than meet in one group, against a real TCPStore: results, requests and the sizes of values."""

import random
import time
from contextlib import contextmanager
from unittest import mock

import pytest

from gradkit.core import StateError
from gradkit.core.internal import StoreTree, any_of, any_rank, gather_objects, merge_objects
from gradkit.core.ranks import store_exchange
from testing.stores import Crowd, largest, serve


@contextmanager
def crowd_of(size, fan_in=3, seconds=60):
    server = serve()
    with mock.patch.object(store_exchange, "FAN_IN", fan_in), Crowd(size, server.port, seconds) as crowd:
        yield crowd, server


def flags_of(seed, count, share):
    generator = random.Random(seed)
    return [generator.random() < share for _ in range(count)]


@pytest.mark.parametrize("size", [2, 10])
def test_flags_merge_whether_they_are_new_known_or_all_set_and_leave_no_keys(size):
    def flags(step, rank):
        """Few enough kinds that most recur, and more than are remembered."""
        return flags_of(step * size + rank, 4, 1.0 if 10 < step < 30 and rank == step % size else 0.6 / size)

    with mock.patch.object(store_exchange, "MOST_WITHOUT_MEETING", 4), crowd_of(size) as (crowd, server):
        crowd.run(lambda team: any_rank(team, [False]))
        before = server.num_keys()
        found = crowd.run(lambda team: [any_rank(team, flags(step, team.index)) for step in range(60)])
        for _ in range(2):
            crowd.run(lambda team: any_rank(team, [False]))
        assert server.num_keys() <= before
    merged = [list(map(any, zip(*(flags(s, r) for r in range(size)), strict=True))) for s in range(60)]
    assert found == [merged] * size


def test_ranks_that_never_have_to_wait_leave_few_keys():
    with mock.patch.object(store_exchange, "MOST_WITHOUT_MEETING", 4), crowd_of(2) as (crowd, server):
        crowd.run(lambda team: [any_rank(team, [True]) for _ in range(100)])
        assert server.num_keys() < 20


def test_objects_arrive_in_rank_order():
    with crowd_of(11) as (crowd, _):
        assert (
            crowd.run(lambda team: gather_objects(team, team.index // 2))
            == [sorted([*range(6), *range(5)])] * 11
        )
        assert crowd.run(lambda team: merge_objects(team, f"{team.index:x}", "".join)) == ["0123456789a"] * 11


def test_ranks_that_only_follow_all_learn_that_one_has_begun():
    def follow(team):
        tree, deadline = StoreTree(team, crowd.clients[team.index]), time.monotonic() + 60
        assert not tree.has_begun("another")
        while team.index != 4 and not tree.has_begun("key"):
            assert time.monotonic() < deadline
            time.sleep(0.01)
        tree.give("key", bytes([team.index == 9, False]), any_of)
        return tree.result("key")

    with crowd_of(10) as (crowd, _):
        assert crowd.run(follow) == [bytes([True, False])] * 10


def test_flags_that_recur_are_only_counted():
    with crowd_of(9) as (crowd, _):
        for _ in range(3):
            for flags in ([True, False], [False, True, False]):
                crowd.run(lambda team, flags=flags: any_rank(team, flags))
        kinds = [request.kind for request in crowd.requests]
    groups = 4
    assert {kind: kinds.count(kind) for kind in kinds} == {
        "add": 9 + groups - 1,
        "set": 1,
        "wait": 8,
        "get": 8,
        "delete_key": groups + 1,
    }


def test_no_value_grows_with_the_ranks_that_have_flags_of_their_own():
    def largest_with(size):
        with crowd_of(size) as (crowd, _):
            crowd.run(lambda team: any_rank(team, flags_of(team.index, 4000, 0.5)))
            return largest(crowd.requests)

    assert largest_with(27) <= 1.1 * largest_with(3)


def test_values_beyond_the_stores_limit_go_in_pieces():
    values = [random.Random(rank).randbytes(5 << 20) for rank in range(2)]
    with crowd_of(2, seconds=20) as (crowd, _):
        assert crowd.run(lambda team: gather_objects(team, values[team.index]) == values) == [True] * 2
        assert largest(crowd.requests) < 8 << 20


def test_a_rank_that_missed_a_result_takes_part_in_no_further_exchange():
    def interrupted(team):
        with mock.patch.object(crowd.clients[1], "inner") as inner:
            inner.add.side_effect = RuntimeError("timed out")
            with pytest.raises(StateError, match="same calls"):
                any_rank(team, [False, True])
        with pytest.raises(StateError, match="earlier exchange"):
            any_rank(team, [True])

    with crowd_of(2) as (crowd, _):
        crowd.run(lambda team: any_rank(team, [False]))
        crowd.run(lambda team: team.index and interrupted(team))
