"""One piece of checkpoint work against the blob store, carried through an outage."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import TypeVar

from ...storage import outage

T = TypeVar("T")
Waiting = Callable[[], AbstractContextManager[object]]


class Cancelled(Exception):
    """The work is no longer wanted."""


class Transfer:
    def __init__(
        self,
        purpose: str,
        uri: str,
        waiting: Waiting = contextlib.nullcontext,
        on_activity: Callable[[], object] = lambda: None,
    ) -> None:
        """`waiting` is entered while the store is known to be down."""
        self._outage = outage.Outage(purpose, outage.OUTAGE_TIMEOUT)
        self._uri = uri
        self._waiting = waiting
        self._on_activity = on_activity
        self._moved: dict[str, int] = {}
        self._furthest: dict[str, int] = {}
        self.cancelled = threading.Event()

    def run(self, operation: Callable[[], T]) -> T:
        """Raises StoreError once no further try would help, and Cancelled."""

        def attempt() -> T:
            self._moved.clear()
            self._check()
            return operation()

        return outage.ride_out(attempt, self._outage, self._uri, self._waiting)

    def progress_of(self, uri: str) -> Callable[[int], None]:
        """Only bytes beyond the last try's count, or a file that always breaks halfway would be tried for ever."""

        def moved(count: int) -> None:
            self._check()
            self._moved[uri] = total = self._moved.get(uri, 0) + count
            if is_new := total > self._furthest.get(uri, 0):
                self._furthest[uri] = total
                self._outage.progressed()
            if is_new or not count:
                self._on_activity()

        return moved

    def _check(self) -> None:
        if self.cancelled.is_set():
            raise Cancelled
