"""Noticing SIGTERM however the user's code takes it: a handler or an event loop may end the task early and return."""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import signal
from collections.abc import Callable
from typing import Any


class SigtermRecord:
    """Wraps the functions beneath `signal`'s, which also serve code that has imported those by name."""

    def __init__(self) -> None:
        self._received = False
        set_handler, get_handler = _signal.signal, _signal.getsignal

        def set_noting_handler(number: int, handler: Any) -> Any:
            is_watched = number == signal.SIGTERM and callable(handler)
            return _unwrapped(set_handler(number, _NotingHandler(self, handler) if is_watched else handler))

        _signal.signal = set_noting_handler
        _signal.getsignal = lambda number: _unwrapped(get_handler(number))
        for module, name in ((_signal, "sigwait"), (signal, "sigwaitinfo"), (signal, "sigtimedwait")):
            if hasattr(module, name):
                setattr(module, name, self._noting_result(getattr(module, name)))

    @property
    def received(self) -> bool:
        return self._received or signal.SIGTERM in signal.sigpending()

    def note(self) -> None:
        self._received = True

    def _noting_result(self, wait: Callable[..., Any]) -> Callable[..., Any]:
        def wait_and_note(*arguments: Any) -> Any:
            result = wait(*arguments)
            if getattr(result, "si_signo", result) == signal.SIGTERM:
                self.note()
            return result

        return wait_and_note


class _NotingHandler:
    def __init__(self, record: SigtermRecord, handler: Callable[..., Any]) -> None:
        self._record = record
        self.handler = handler

    def __call__(self, *arguments: Any) -> Any:
        self._record.note()
        return self.handler(*arguments)


def _unwrapped(handler: Any) -> Any:
    return handler.handler if isinstance(handler, _NotingHandler) else handler
