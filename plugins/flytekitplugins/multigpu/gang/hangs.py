"""Watches one round's progress."""

from __future__ import annotations

from ..failure import Failure
from ..settings.platform import Settings
from ..wire import Message
from . import diagnoses
from .actions import Action
from .messages import Seat


class HangWatch:
    """Lives from the start of a round's ranks until the round fails or is told to stop."""

    def __init__(self, settings: Settings, round: int, seats: tuple[Seat, ...], now: float, total_at: float) -> None:
        self._settings = settings
        self._total_at = total_at
        self.failure: Failure | None = None
        """Setting this ends the round."""
        self.collectives = 0
        """How far the round got. A failure that repeats no further on is not restarted."""

    def handle(self, now: float, index: int, message: Message) -> list[Action]:
        """Sees every message from every pod."""
        return []

    def tick(self, now: float) -> list[Action]:
        if now >= self._total_at:
            self.failure = diagnoses.task_timeout(self._settings.limits.total)
        return []
