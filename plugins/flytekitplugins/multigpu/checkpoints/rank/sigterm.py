"""Putting off SIGTERM until a checkpoint can be taken."""

from __future__ import annotations

import contextlib
import os
import signal
import threading
from collections.abc import Callable, Iterable, Iterator
from types import FrameType
from typing import Any

from ..sigterm import Notice


class StopRequest:
    """SIGTERM while a library trains: the user's handler runs at once, and the rank ends after the next checkpoint."""

    def __init__(self, users_part: Callable[[Any], Iterable[Any]], is_training: Callable[[], bool]) -> None:
        """`users_part` takes the library's own handlers out of one that is installed."""
        self.received = False
        self._users_part, self._is_training = users_part, is_training
        self._before: Any = None
        self._handlers: list[Any] = []
        self._earlier: list[Any] = []
        self._raised: BaseException | None = None
        self._is_handling = False

    def listen(self) -> None:
        """Call it again after the user's code may have installed a handler."""
        if threading.current_thread() is threading.main_thread() and signal.getsignal(signal.SIGTERM) != self._handle:
            self._before = signal.signal(signal.SIGTERM, self._handle)
            self._earlier, self._handlers = self._handlers, list(self._users_part(self._before))

    def close(self) -> None:
        if self._before is not None and signal.getsignal(signal.SIGTERM) == self._handle:
            signal.signal(signal.SIGTERM, self._before)
        self._before = None

    def pass_on(self) -> None:
        """Closes it. A signal that would have ended the rank, and has been put off, does so now."""
        was_fatal = self._before == signal.SIG_DFL
        self.close()
        if self.received and was_fatal:
            signal.raise_signal(signal.SIGTERM)

    def exception(self, default: BaseException) -> BaseException:
        """With which to end the rank: what the user's handler raised, if it did."""
        return self._raised or default

    def _handle(self, number: int, frame: FrameType | None) -> None:
        if self._before is not None and not self._is_training():  # An exception has ended the training.
            self.close()
            signal.raise_signal(number)
            return
        self.received = True
        # A handler that was installed over this one may call it in turn.
        was_handling, self._is_handling = self._is_handling, True
        handlers = self._handlers
        if was_handling:
            handlers, self._earlier = self._earlier, []
        try:
            for handler in filter(callable, handlers):
                handler(number, frame)
        except BaseException as error:
            if self._before is None:
                raise
            self._raised = error
        finally:
            self._is_handling = was_handling


def _close_in_child() -> None:
    """A child that put off SIGTERM would never act on it, and `Pool.terminate` would wait for ever."""
    request = getattr(signal.getsignal(signal.SIGTERM), "__self__", None)
    if isinstance(request, StopRequest) and request._before is not None:
        request.close()
        _close_in_child()  # Loops may be nested.


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_close_in_child)


@contextlib.contextmanager
def handler_held_back() -> Iterator[None]:
    """A handler that saves a checkpoint must not run in the middle of another save."""
    notice = Notice()
    if callable(signal.getsignal(signal.SIGTERM)):
        notice.open()
    try:
        yield
    finally:
        notice.close(pass_on=True)
