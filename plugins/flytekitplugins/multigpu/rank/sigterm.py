"""Noticing SIGTERM however the user's code takes it: a handler or an event loop may end the task early and return."""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import signal
from collections.abc import Callable
from typing import Any

# Programs also take these as commands and go on, so they count only if their handler exits.
_MAY_END = [each for each in signal.Signals if each.name in ("SIGINT", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2")]
_received: set[signal.Signals] = set()


def install() -> None:
    """Wraps the functions beneath `signal`'s, which also serve code that has imported those by name."""
    set_handler, get_handler = _signal.signal, _signal.getsignal

    def set_noting_handler(number: int, handler: Any) -> Any:
        is_watched = number in (signal.SIGTERM, *_MAY_END) and callable(handler)
        return _unwrapped(set_handler(number, _NotingHandler(number, handler) if is_watched else handler))

    _signal.signal = set_noting_handler
    _signal.getsignal = lambda number: _unwrapped(get_handler(number))
    for module, name in ((_signal, "sigwait"), (signal, "sigwaitinfo"), (signal, "sigtimedwait")):
        if hasattr(module, name):
            setattr(module, name, _noting_result(getattr(module, name)))


def ending_signal() -> signal.Signals | None:
    """The signal that has told this rank to end, after which no return or exit shows that its work is done."""
    return signal.SIGTERM if signal.SIGTERM in signal.sigpending() else max(_received, default=None)


def _noting_result(wait: Callable[..., Any]) -> Callable[..., Any]:
    def wait_and_note(*arguments: Any) -> Any:
        result = wait(*arguments)
        if getattr(result, "si_signo", result) == signal.SIGTERM:
            _received.add(signal.SIGTERM)
        return result

    return wait_and_note


class _NotingHandler:
    def __init__(self, number: int, handler: Callable[..., Any]) -> None:
        self._signal = signal.Signals(number)
        self.handler = handler

    def __call__(self, *arguments: Any) -> Any:
        if self._signal == signal.SIGTERM:
            _received.add(self._signal)
        try:
            return self.handler(*arguments)
        except SystemExit:
            _received.add(self._signal)
            raise


def _unwrapped(handler: Any) -> Any:
    return handler.handler if isinstance(handler, _NotingHandler) else handler
