"""The attempt's events, of which only so many are kept."""

from __future__ import annotations

import collections
import heapq
from collections.abc import Callable, Iterable

from ...protocol.failure import shorten
from .model import MAX_TEXT_CHARACTERS, Event

MOST_OF_A_KIND = 200


class EventLog:
    """Keeps the newest of each kind, so that a thousand pods or checkpoints cannot crowd out one fault."""

    def __init__(self, on_event: Callable[[Event], None]) -> None:
        self._on_event = on_event
        self._kinds: dict[str, collections.deque[tuple[int, Event]]] = {}
        self._count = 0

    def add(self, event: Event) -> None:
        event.text = shorten(event.text, MAX_TEXT_CHARACTERS)
        self._keep(event)
        self._on_event(event)

    def restore(self, events: Iterable[Event], dropped: int) -> None:
        """Takes these for all that has happened so far."""
        self._kinds, self._count = {}, dropped
        for event in events:
            self._keep(event)

    def _keep(self, event: Event) -> None:
        self._kinds.setdefault(event.kind, collections.deque(maxlen=MOST_OF_A_KIND)).append((self._count, event))
        self._count += 1

    @property
    def events(self) -> tuple[Event, ...]:
        return tuple(event for _, event in heapq.merge(*self._kinds.values()))

    @property
    def dropped(self) -> int:
        return self._count - sum(map(len, self._kinds.values()))
