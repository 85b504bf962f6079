"""The guess of the next unit, without ranks."""

from zero_core._comm.requests import Phase
from zero_core._stage3.prefetch import Prefetcher


class Unit:
    pass


def one_pass(prefetcher, forward, backward=()):
    guesses = [prefetcher.visit(unit, Phase.FORWARD) for unit in forward]
    guesses += [prefetcher.visit(unit, Phase.BACKWARD) for unit in backward]
    prefetcher.end_pass()
    return guesses


def test_each_use_of_a_unit_has_its_own_successor_within_its_phase():
    prefetcher, (a, b, c) = Prefetcher(), [Unit() for _ in range(3)]
    assert one_pass(prefetcher, [a, b, a, c], [c, a]) == [None] * 6
    assert one_pass(prefetcher, [a, b, a, c], [c, a]) == [b, a, c, None, a, None]


def test_a_wrong_guess_is_made_only_once():
    prefetcher, (a, b, c) = Prefetcher(), [Unit() for _ in range(3)]
    one_pass(prefetcher, [a, b, c])
    assert [one_pass(prefetcher, [a, c]) for _ in range(2)] == [[b, None], [c, None]]
    assert [one_pass(prefetcher, [a]) for _ in range(2)] == [[c], [None]]


def test_it_keeps_no_unit_alive():
    prefetcher, first = Prefetcher(), Unit()
    one_pass(prefetcher, [first, Unit()])
    assert one_pass(prefetcher, [first]) == [None]
