"""Whether a world that is not full should stop at a checkpoint, to take in pods that have come."""

from __future__ import annotations

from collections.abc import Collection

from ..protocol.roster import Member, Roster
from ..settings.platform import Settings

_LONGEST_WAIT = 3600.0


class Growth:
    """A pod's first return counts at once. Each further one must have lasted twice as long as the one before."""

    def __init__(self, settings: Settings, roster: Roster) -> None:
        self._settings = settings
        self._roster = roster
        self._ready_at: dict[int, float] = {}
        self._waits: dict[int, float] = {}

    def pod_became_ready(self, now: float, index: int) -> None:
        self._ready_at[index] = now

    def pod_left(self, now: float, index: int) -> None:
        if (ready_at := self._ready_at.pop(index, None)) is None:
            return
        if index not in self._waits or now - ready_at > 2 * _LONGEST_WAIT:
            self._waits[index] = 0.0
        else:
            self._waits[index] = min(max(2 * self._waits[index], 4 * self._settings.timeouts.node_lost), _LONGEST_WAIT)

    def newcomers(self, now: float, at_work: Collection[int]) -> list[Member]:
        room = self._settings.job.max_pods - len(at_work)
        if room <= 0 or not self._settings.max_restarts:
            return []
        waiting = [member for member in self._roster.usable() if member.index not in at_work]
        return [each for each in waiting if now - self._ready_at[each.index] >= self._waits.get(each.index, 0.0)][:room]
