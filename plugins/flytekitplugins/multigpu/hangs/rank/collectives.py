"""How many collectives this rank has begun. A rank that has begun more than another is further on in the program."""

from __future__ import annotations

import contextlib
from collections.abc import Callable

counters: list[Callable[[], dict[str, int]]] = []
"""Each library's hooks add one. It gives the count in each group whose members all count alike."""


class Meetings:
    """Some operations leave a group's ranks with different counts. All ranks meet in them, so they count from there."""

    def __init__(self) -> None:
        self._passed: dict[str, tuple[int, int | None]] = {}

    def enter(self, group: str) -> None:
        self._passed[group] = self._passed.get(group, (0, 0))[0] + 1, None

    def leave(self, group: str, count: int) -> None:
        self._passed[group] = self._passed[group][0], count

    def has_met(self, group: str) -> bool:
        return group in self._passed

    def corrected(self, counts: dict[str, int]) -> dict[str, int]:
        passed = {group: self._passed.get(group, (0, 0)) for group in counts}
        return {g: (number << 40) + (0 if base is None else counts[g] - base) for g, (number, base) in passed.items()}


def begun() -> dict[str, int]:
    counts: dict[str, int] = {}
    for counter in counters:
        with contextlib.suppress(Exception):  # A group may be destroyed meanwhile.
            counts.update(counter())
    return counts
