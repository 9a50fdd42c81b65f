"""Background work that ends with one of a pod's roles."""

from __future__ import annotations

import asyncio
from collections.abc import Coroutine
from typing import Any

from .context import Pod


class Tasks:
    def __init__(self, pod: Pod) -> None:
        self._pod = pod
        self._running: set[asyncio.Task[Any]] = set()

    def start(self, work: Coroutine[Any, Any, Any]) -> asyncio.Task[Any]:
        task = self._pod.background(work)
        self._running.add(task)
        task.add_done_callback(self._running.discard)
        return task

    def cancel(self) -> None:
        for task in self._running:
            task.cancel()
