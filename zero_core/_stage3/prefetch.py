"""Guesses which unit comes next, from the order of the last pass. A wrong guess only wastes a gather."""

import weakref
from collections import Counter
from typing import Any

from .._comm.requests import Phase

Visit = tuple[Phase, int]  # a unit's nth use in a forward, or in a backward


class Prefetcher:
    def __init__(self) -> None:
        self._successors: weakref.WeakKeyDictionary[Any, dict[Visit, weakref.ref]] = weakref.WeakKeyDictionary()
        self._visits: Counter[tuple[Any, Phase]] = Counter()
        self._previous: tuple[dict[Visit, weakref.ref], Visit] | None = None

    def visit(self, unit: Any, phase: Phase) -> Any:
        """Notes a use of `unit`, and returns the unit that followed the same use last time, if any."""
        self._visits[unit, phase] += 1
        visit = (phase, self._visits[unit, phase])
        if self._previous is not None:
            successors_of_previous, previous_visit = self._previous
            if previous_visit[0] == phase:
                successors_of_previous[previous_visit] = weakref.ref(unit)
        successors = self._successors.setdefault(unit, {})
        self._previous = (successors, visit)
        successor = successors.pop(visit, None)
        return None if successor is None else successor()

    def visits(self, unit: Any, phase: Phase) -> int:
        return self._visits[unit, phase]

    def end_pass(self) -> None:
        self._visits.clear()
        self._previous = None
