"""Decides which pods are healthy enough for the next round."""

from __future__ import annotations

from ..failure import Failure
from ..settings.platform import Settings
from ..wire import Message
from .actions import Action
from .roster import Member, Roster


class Vetting:
    """Lives as long as the job. It leaves a pod out by setting `Member.unfit`."""

    def __init__(self, settings: Settings, roster: Roster) -> None:
        self.failure: Failure | None = None
        """Setting this ends the job, with no restart."""

    def handle(self, now: float, index: int, message: Message) -> list[Action]:
        """Sees every message from every pod."""
        return []

    def round_failed(self, now: float, failure: Failure, members: list[Member]) -> list[Action]:
        """Called when the round's ranks are gone and a restart will follow."""
        return []

    def advance(self, now: float, chosen: list[Member] | None) -> list[Action]:
        """Called between rounds, on every tick and change. `chosen` are the pods that would start now, if any."""
        return []

    def has_cleared(self, chosen: list[Member]) -> bool:
        return True

    @property
    def busy(self) -> bool:
        """While checks are under way the job does not give up for want of pods, so that one error lists them all."""
        return False
