"""Writes JSON lines from a thread, so that a stalled reader or disk cannot stall the agent."""

from __future__ import annotations

import asyncio
import contextlib
import queue
import threading

from ...system.logs import STDOUT, log, write_lines
from ..core.lines import VARIABLE

_MOST_WAITING = 20_000


class Stream:
    def __init__(self, target: str) -> None:
        """`target` is "stdout", or a file to append to."""
        self._target = target
        self._lines: queue.Queue[str] = queue.Queue(_MOST_WAITING)
        self._writer = threading.Thread(target=self._write, daemon=True)
        self._writer.start()

    def put(self, line: str) -> None:
        with contextlib.suppress(queue.Full):
            self._lines.put_nowait(line)

    async def drained(self) -> None:
        while self._lines.unfinished_tasks and self._writer.is_alive():
            await asyncio.sleep(0.002)

    def _write(self) -> None:
        try:
            with contextlib.ExitStack() as stack:
                file = None if self._target == "stdout" else stack.enter_context(open(self._target, "ab", buffering=0))
                while line := self._lines.get():
                    if file:
                        file.write(line.encode())
                    else:
                        write_lines(STDOUT, line)
                    self._lines.task_done()
        except OSError as error:
            log.warning(f"No more events will be written: {error}. Set {VARIABLE} to stdout, or to a writable file.")
