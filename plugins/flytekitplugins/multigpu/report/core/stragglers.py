"""Finds the ranks that others keep waiting for: they are the ones that are seldom seen waiting themselves."""

from __future__ import annotations

import math
import statistics
from dataclasses import dataclass

LEAST_SLOWDOWN = 1.2
# Standard deviations, twice in a row. That leaves chance no say, even among thousands of ranks over weeks.
_CERTAINTY = 4.0
_FEWEST_LOOKS = 40
_MOST_LOOKS = 1500
# A longer stretch between two collectives is one pause, such as an evaluation, and not a habit.
_LONGEST_STRETCH = 30


@dataclass
class WaitCount:
    """A pod's count for one rank."""

    looks: int = 0
    waits: int = 0
    _moves: int = 0
    _stretch_looks: int = 0
    _stretch_waits: int = 0

    def add(self, moves: int, waiting: bool) -> None:
        if moves != self._moves:
            if self._moves and self._stretch_looks <= _LONGEST_STRETCH:
                self.looks += self._stretch_looks
                self.waits += self._stretch_waits
            self._moves, self._stretch_looks, self._stretch_waits = moves, 0, 0
        self._stretch_looks += 1
        self._stretch_waits += waiting

    def take(self) -> tuple[int, int]:
        counts, self.looks, self.waits = (self.looks, self.waits), 0, 0
        return counts


@dataclass(frozen=True)
class Lag:
    rank: int
    slowdown: float
    peers_wait: float


class StragglerWatch:
    """The lead's count for one round."""

    def __init__(self, world_size: int) -> None:
        self._looks = [0] * world_size
        self._waits = [0] * world_size
        self._suspects: set[int] = set()
        self._named: set[int] = set()

    def add(self, rank: int, looks: int, waits: int) -> None:
        self._looks[rank] += looks
        self._waits[rank] += waits

    def judge(self) -> list[Lag]:
        """Names each rank once, after two separate series of looks have both singled it out."""
        size = len(self._looks)
        shares = {rank: self._waits[rank] / looks for rank, looks in enumerate(self._looks) if looks >= _FEWEST_LOOKS}
        if len(shares) < max(2, size / 2):
            return []
        # The higher of two middle values, so that one of two ranks is compared with the other.
        usual = statistics.median_high(shares.values())
        usual_looks = statistics.median_high(self._looks[rank] for rank in shares)
        lags = [
            Lag(rank, (1 - share) / max(1 - usual, 0.01), usual - share)
            for rank, share in shares.items()
            if rank not in self._named and _stands_out(share, usual, min(self._looks[rank], usual_looks))
        ]
        confirmed = [lag for lag in lags if lag.rank in self._suspects]
        if lags or usual_looks >= _MOST_LOOKS:
            self._looks, self._waits = [0] * size, [0] * size
            self._suspects = {lag.rank for lag in lags}
            self._named.update(lag.rank for lag in confirmed)
        return confirmed


def _stands_out(share: float, usual: float, looks: int) -> bool:
    if share >= usual or 1 - share < LEAST_SLOWDOWN * (1 - usual):
        return False
    pooled = (share + usual) / 2
    return usual - share >= _CERTAINTY * math.sqrt(2 * pooled * (1 - pooled) / looks)
