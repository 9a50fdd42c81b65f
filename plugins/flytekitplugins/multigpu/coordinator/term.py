"""One lead's hold on the job: when it may open a round, and when it should leave the job to another."""

from __future__ import annotations

import math

from ..protocol.roster import Roster
from ..settings.platform import Settings
from .record import Succession

# A queue takes all pods away within moments of each other, and then there is nobody to hand over to.
_WAIT_FOR_OTHER_LEAVERS = 0.5
# Of the time that a pod has after `shutdown`, the rest is for the write.
_WAIT_FOR_STOPPED = 1.0


class Term:
    def __init__(
        self, settings: Settings, roster: Roster, succession: Succession, *, is_fenced: bool, can_hand_over: bool
    ) -> None:
        """`is_fenced` is whether a later lead is possible at all, and `can_hand_over` whether any pod can be it."""
        self._settings = settings
        self._roster = roster
        self._can_hand_over = can_hand_over
        self.last_round = succession.handover.round
        self.next_round = self._first_round = succession.handover.free_round
        self._reserved = 0 if is_fenced else math.inf
        self._holds_until = math.inf
        self._notes: dict[int, int] = {}
        self._cut_off: set[int] = set()
        self.sigterm_at = math.inf
        self.is_over = False

    def renewed(self, holds_until: float, free_round: int) -> None:
        self._holds_until, self._reserved = holds_until, free_round

    def may_open(self, now: float) -> bool:
        """No other lead can have come, and none will use the round's number."""
        return now < self._holds_until and self.next_round < self._reserved and not self.is_leaving

    def open_round(self) -> int:
        self.last_round, self.next_round = self.next_round, self.next_round + 1
        self._notes.clear()
        self._cut_off.clear()
        return self.last_round

    @property
    def has_opened_a_round(self) -> bool:
        return self.next_round > self._first_round

    @property
    def is_leaving(self) -> bool:
        return self.sigterm_at < math.inf

    @property
    def has_a_successor(self) -> bool:
        return self._can_hand_over and any(not member.leaving for member in self._roster.hosts())

    def hand_over_at(self, *, ranks_are_gone: bool) -> float:
        """Pods need the lead to complete their last checkpoint, so it stays for that as long as it can."""
        wait = _WAIT_FOR_OTHER_LEAVERS if ranks_are_gone else self._settings.timeouts.shutdown + _WAIT_FOR_STOPPED
        return self.sigterm_at + wait

    def noted(self, index: int, serial: int) -> None:
        if self._notes.setdefault(index, serial) != serial:
            self._cut_off.add(index)

    def is_cut_off(self) -> bool:
        """The pods that live and cannot reach this lead are enough for the job, and those that can are not.

        A lead that has run no round stays, or pods that all cannot reach each other would take turns for ever.
        """
        needed, members = self._settings.job.min_pods, self._roster.members
        is_outnumbered = len(members) < needed <= len(self._cut_off - members.keys())
        return is_outnumbered and self._can_hand_over and self.has_opened_a_round
