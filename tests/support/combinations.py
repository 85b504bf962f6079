"""Thins the tests that run on ranks, whose combinations of arguments would take too long."""

from collections import Counter, defaultdict


def covering(items):
    """A set of the items in which each such test still gets every value of each of its arguments, or its sample."""
    kept, by_test = set(), defaultdict(list)
    for item in items:
        if item.get_closest_marker("exhaustive"):
            continue
        if item.get_closest_marker("ranks") or item.get_closest_marker("sampled"):
            by_test[item.function].append(item)
        else:
            kept.add(item)
    for cases in by_test.values():
        sampled = cases[0].get_closest_marker("sampled")
        kept.update(cases[sampled.args[0]] if sampled else _covering_cases(cases))
    return kept


def _covering_cases(cases):
    # The cases of a test share the objects of its `parametrize`, so id() tells the values apart.
    values = {case: [(name, id(value)) for name, value in case.callspec.params.items()] for case in cases}
    missing = {value for each in values.values() for value in each}
    times_chosen = Counter()

    def merit(case):
        """Among cases that add equally much, the one whose values have been used least, so that those alternate."""
        return len(missing.intersection(values[case])), -sum(times_chosen[value] for value in values[case])

    while missing:
        best = max(cases, key=merit)
        missing.difference_update(values[best])
        times_chosen.update(values[best])
        yield best
