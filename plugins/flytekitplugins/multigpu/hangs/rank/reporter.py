"""The thread that tells the agent how the rank is doing. Its silence means that native code holds the GIL."""

from __future__ import annotations

import atexit
import contextlib
import math
import os
import select
import threading
import time
from dataclasses import replace
from pathlib import Path

from ...rank import raising
from ...system import thread_frames
from ...system.child import Channel
from ..core.rank_messages import BEAT_VARIABLE, COUNTS_WANTED, DOORBELL, CollectivesBegun, RankStatus, ReporterStarted
from ..core.reports import settle_time
from . import answers, collectives, pace, stacks
from .progress import Progress
from .standstill import Standstill

_MOST_WAITS = 16


class Reporter(threading.Thread):
    """In a rank: sends a RankStatus at intervals, and whenever the agent asks."""

    def __init__(self, progress: Progress, channel: Channel, directory: Path) -> None:
        super().__init__(name="multigpu-reporter", daemon=True)
        self._progress = progress
        self._channel = channel
        self._interval = float(os.environ.get(BEAT_VARIABLE, 1))
        self._settle = settle_time(progress.assignment.timeouts)
        os.mkfifo(directory / DOORBELL, 0o600)
        self._doorbell = os.open(directory / DOORBELL, os.O_RDWR | os.O_NONBLOCK)
        self._standstill = Standstill(progress, self._settle, time.monotonic())
        self._returned = False
        self._place: object = None
        self._ran_on_at = -math.inf
        self._callers = answers.Callers()
        self._looking = threading.Lock()
        # A thread that is inside torch while the interpreter shuts down aborts the process.
        atexit.register(lambda: progress.in_rank and self._looking.acquire(timeout=5))

    def task_returned(self) -> None:
        self._returned = True
        self._progress.events += 1

    def run(self) -> None:
        bell = select.poll()
        bell.register(self._doorbell, select.POLLIN)
        with contextlib.suppress(OSError):
            self._channel.send(ReporterStarted(threading.get_native_id()))
            rang = False
            while True:
                with self._looking:
                    raising.look()
                    status = self._look(with_stacks=rang)
                    if calls := self._progress.calls_that_may_block:
                        self._channel.send(replace(status, may_block=True))
                        while calls:
                            self._progress.optional("see what ranks wait for", calls.pop())()
                        status = self._look(with_stacks=rang)
                self._channel.send(status)
                rang = self._pause(bell)

    def _pause(self, bell: select.poll) -> bool:
        """Until the next look. True if stacks are wanted."""
        end = time.monotonic() + pace.jittered(self._interval)
        while (left := end - time.monotonic()) > 0 and bell.poll(1000 * left):
            wanted = os.read(self._doorbell, 4096)
            if COUNTS_WANTED in wanted:
                with self._looking:
                    self._channel.send(CollectivesBegun(collectives.begun()))
            if wanted.strip(COUNTS_WANTED):
                return True
        return False

    def _look(self, *, with_stacks: bool) -> RankStatus:
        progress, now = self._progress, time.monotonic()
        standing = self._standstill.look(now)
        return RankStatus(
            self._standstill.moves,
            self._returned,
            tuple(standing.waits[:_MOST_WAITS]),
            self._runs_on(now, has_waits=bool(standing.waits)),
            standing.entered,
            stacks=stacks.of_all_threads() if with_stacks else None,
            waiting=pace.is_waiting() if progress.joined else None,
            uses_cuda=thread_frames.uses_cuda(),
            callers=self._callers.look() if self._standstill.is_at_rest(now) else (),
            side_still=standing.side_still,
        )

    def _runs_on(self, now: float, *, has_waits: bool) -> bool:
        """A pending collective need not block. A main thread that is seen in different places does not spin in one."""
        place = thread_frames.place_of_main_work() if has_waits else None
        if place is None:
            self._ran_on_at = -math.inf
        elif self._place not in (None, place):
            self._ran_on_at = now
        self._place = place
        return now - self._ran_on_at < 4 * self._settle
