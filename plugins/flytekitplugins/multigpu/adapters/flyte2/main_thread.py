"""Lets a sync task run on the main thread, where signals and scripts expect it. The SDK would give it another."""

from __future__ import annotations

import asyncio
import contextlib
import signal
from collections.abc import Iterator
from typing import Any


@contextlib.contextmanager
def without_event_loop(on_interrupt: Any) -> Iterator[None]:
    """Inside, the running loop is out of sight, so that the code may run its own. `asyncio.run` took SIGINT too."""
    loop = asyncio.get_running_loop()
    signal.signal(signal.SIGINT, on_interrupt)
    asyncio._set_running_loop(None)
    asyncio.set_event_loop(asyncio.new_event_loop())
    try:
        yield
    finally:
        asyncio.set_event_loop(loop)
        asyncio._set_running_loop(loop)
