"""Notes when a remote service answers the main thread, or a thread that it waits for.

A logger's calls are answered too, and are no larger or rarer. Only who waits for them tells the two apart.
"""

from __future__ import annotations

import _socket
import contextlib
import functools
import math
import os
import re
import socket
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import wrapt

from ..core.rank_messages import ANSWERS
from . import dependence

_INTERVAL = 0.2
# Longer than the agent leaves between two measurements.
_MEMORY = 15.0
_NETWORK = (socket.AF_INET, socket.AF_INET6)
_FAMILY = vars(_socket.socket)["family"]  # Without the conversion to an enum.
# The kernel's functions in which a thread waits for a socket. Not `select`, in which Python 3.10 sleeps.
_SOCKET_WAIT = re.compile(r"poll|sk_wait_data|wait_woken")
# Where it is known what a thread waits for.
_PYTHONS_WAITS = (__name__, "selectors", "ssl", "socket", "subprocess")


def install(directory: str) -> None:
    """For this process and its forks."""
    note = _Notes(Path(directory, ANSWERS)).answered
    for name in ("recv", "recv_into"):
        setattr(socket.socket, name, _noting(getattr(socket.socket, name), note))
    wrapt.register_post_import_hook(
        lambda ssl: setattr(ssl.SSLSocket, "read", _noting(ssl.SSLSocket.read, note)), "ssl"
    )


def _noting(receive: Callable[..., Any], note: Callable[[], None]) -> Callable[..., Any]:
    @functools.wraps(receive)
    def receive_and_note(connection: Any, /, *args: Any, **kwargs: Any) -> Any:
        received = receive(connection, *args, **kwargs)
        if received and _FAMILY.__get__(connection) in _NETWORK:
            note()
        return received

    return receive_and_note


class _Notes(threading.local):
    """A thread's own."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._next = 0.0
        self._parked: list[Any] | None = None

    def answered(self) -> None:
        if (now := time.monotonic()) < self._next:
            return
        self._next = now + _INTERVAL
        began = time.thread_time()
        with contextlib.suppress(Exception):  # The user's call has succeeded, whatever happens here.
            if self._is_awaited():
                self._directory.mkdir(exist_ok=True)
                (self._directory / str(os.getpid())).touch()
        self._next += 100 * (time.thread_time() - began)  # With many threads, looking is slow.

    def _is_awaited(self) -> bool:
        awaited, thread = dependence.awaited(), threading.get_ident()
        # If the loop's main coroutine has not stirred since the last answer, that one was for another.
        before, self._parked = self._parked, awaited.parked.get(thread)
        return thread in awaited.threads and (self._parked is None or self._parked != before)


class Callers:
    """Native clients and other programs use no socket of Python's, so the agent reads their traffic from the kernel."""

    def __init__(self) -> None:
        self._wakes: dict[int, str] = {}
        self._woke_at = -math.inf

    def look(self) -> tuple[int, ...]:
        """The child processes that the rank waits for, and the rank itself if it goes on in a native client."""
        awaited = dependence.awaited()
        before, self._wakes = self._wakes, {}
        for thread in threading.enumerate():
            if (frame := awaited.threads.get(thread.ident or 0)) is None:
                continue
            module, task = frame.f_globals.get("__name__", ""), Path(f"/proc/self/task/{thread.native_id}")
            with contextlib.suppress(OSError):
                if module.startswith("grpc.") or (
                    module not in _PYTHONS_WAITS and _SOCKET_WAIT.search((task / "wchan").read_text())
                ):
                    self._wakes[thread.ident or 0] = (task / "status").read_text().partition("voluntary_ctxt")[2]
        if any(before.get(thread, wakes) != wakes for thread, wakes in self._wakes.items()):
            self._woke_at = time.monotonic()
        goes_on = bool(self._wakes) and time.monotonic() - self._woke_at < _MEMORY
        return (*sorted(awaited.processes), *[os.getpid()] * goes_on)
