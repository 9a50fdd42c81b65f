"""Callbacks that the first release pickled name this class here."""

from __future__ import annotations

import signal
import threading
from typing import Any


class Notice:
    """While it is open, SIGTERM is only noted. Outside the main thread it does nothing."""

    def __init__(self) -> None:
        self.received = False
        self._before: Any = None

    def open(self) -> None:
        if self._before is None and threading.current_thread() is threading.main_thread():
            self.received = False
            self._before = signal.signal(signal.SIGTERM, self._note)

    def close(self, *, pass_on: bool) -> None:
        if self._before is not None:
            signal.signal(signal.SIGTERM, self._before)
            self._before = None
            if pass_on and self.received:
                signal.raise_signal(signal.SIGTERM)

    def _note(self, *_: object) -> None:
        self.received = True
