"""Whose request wins, and what is replayed, for simulated ranks that do not communicate."""

from collections import deque

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from zero_core._comm.replay import Replay
from zero_core._comm.requests import Phase, Request, first

STEP = Request(Phase.MEET, 0, 0, "step", ())


def request(phase, target=1):
    return Request(phase, 0, target, "method", ())


class Ranks:
    def __init__(self, world=2):
        self.gone = [set() for _ in range(world)]
        self.replays = [Replay(lambda key, gone=gone: None if key in gone else key) for gone in self.gone]

    def step(self, *buckets_by_rank):
        """Each rank asks to reduce its buckets, and then to step. Returns those reduced, and the number of rounds."""
        wishes = [deque([*(request(Phase.BACKWARD, key) for key in keys), STEP]) for keys in buckets_by_rank]
        done, rounds = [], 0
        while wishes[0]:
            mine = [wish[0] for wish in wishes]
            (replayed,) = {replay.next_step(own) for replay, own in zip(self.replays, mine)}  # or ranks would hang
            winner = replayed[0] if replayed else first(mine)
            if not replayed:
                rounds += 1
                offers = [replay.offer(own) for replay, own in zip(self.replays, mine)]
                for replay in self.replays:
                    replay.after_round(winner, len(set(mine)) == 1, offers)
            done.append(winner.target)
            for wish in wishes:
                if wish[0] == winner:
                    wish.popleft()
        return done[:-1], rounds

    def warmed_up(self):
        assert [self.step([1, 2, 3], [1, 2, 3])[1] for _ in range(3)] == [4, 4, 2]
        return self


def test_a_run_that_came_twice_takes_one_round():
    assert Ranks().warmed_up().step([1, 2, 3], [1, 2, 3]) == ([1, 2, 3], 2)


def test_a_rank_that_needs_something_else_finishes_the_replay_first():
    assert Ranks().warmed_up().step([1, 2, 3], [1, 9, 3])[0] == [1, 2, 3, 9, 3]


def test_what_no_rank_wants_is_dropped_and_what_one_wants_stays():
    ranks = Ranks().warmed_up()
    assert ranks.step([1, 2, 3], [1, 3]) == ([1, 2, 3], 2)
    assert [ranks.step([1, 3], [1, 3]) for _ in range(3)] == [([1, 2, 3], 2), ([1, 3], 3), ([1, 3], 2)]


def test_nothing_is_replayed_if_one_rank_has_lost_a_target():
    ranks = Ranks().warmed_up()
    ranks.gone[1].add(3)
    assert ranks.step([1, 2], [1, 2]) == ([1, 2], 3)


BUCKETS = st.sampled_from([[1, 2, 3]] * 4 + [[1, 3], [1, 2, 3, 2], [3, 1], []])


@settings(derandomize=True, deadline=None, database=None)
@given(st.lists(st.tuples(BUCKETS, BUCKETS, BUCKETS), min_size=6, max_size=20))
def test_ranks_carry_out_the_same_and_each_gets_its_own_in_order(steps):
    ranks = Ranks(3)
    for buckets_by_rank in steps:
        done, _ = ranks.step(*buckets_by_rank)
        for buckets in buckets_by_rank:
            remaining = iter(done)
            assert all(key in remaining for key in buckets)


@pytest.mark.parametrize(
    ("winner", "loser"),
    [
        (Phase.FORWARD, Phase.BACKWARD),
        (Phase.BACKWARD, Phase.NORM),
        (Phase.READ, Phase.MEET),
        (Phase.SAVE, Phase.BACKWARD),
        (Phase.NORM, Phase.SAVE),
        (Phase.MEET, Phase.JOIN),
    ],
)
def test_the_rank_that_lags_is_served_first(winner, loser):
    requests = [request(winner), request(loser)]
    assert first(requests) == first(requests[::-1]) == requests[0]


def test_of_two_saves_the_lower_ranks_goes_first():
    assert first([request(Phase.SAVE, 2), request(Phase.SAVE, 1)]).target == 2
