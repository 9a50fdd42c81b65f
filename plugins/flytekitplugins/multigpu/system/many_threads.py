"""Tells when a process has more threads than faulthandler shows. It stops at 100, and the main thread comes last."""

from __future__ import annotations

import functools
import os
import threading
from collections.abc import Callable

# The rest is room for native threads that have run Python, such as autograd's.
_MANY = 80


def on_change(react: Callable[[bool], None]) -> None:
    """Calls `react` before the start of a thread that makes them many, or that finds them few again. Not in forks."""
    start, pid, were_many = threading.Thread.start, os.getpid(), False

    @functools.wraps(start)
    def count_and_start(thread: threading.Thread) -> None:
        nonlocal were_many
        if (threading.active_count() >= _MANY) != were_many and os.getpid() == pid:
            were_many = not were_many
            react(were_many)
        start(thread)

    threading.Thread.start = count_and_start  # type: ignore[method-assign,assignment]
