"""The thread that tells the agent how the rank is doing. Its silence means that native code holds the GIL."""

from __future__ import annotations

import atexit
import contextlib
import math
import os
import select
import threading
import time
from pathlib import Path

from ...system import thread_frames
from ...system.child import Channel
from ..core.rank_messages import BEAT_VARIABLE, COUNTS_WANTED, DOORBELL, CollectivesBegun, RankStatus, ReporterStarted
from ..core.reports import Wait, settle_time
from . import answers, collectives, pace, stacks
from .progress import Progress, ProgressSource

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
        self._moves, self._moved_at = 0, time.monotonic()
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
        counts: list[int] = []
        waits: list[Wait] = []
        entered: dict[str, int] = {}

        def count(source: ProgressSource) -> None:
            counts.append(source.moves())

        def ask(source: ProgressSource) -> None:
            own_waits, own_entered = source.standing()
            waits.extend(own_waits)
            entered.update(own_entered)

        for source in list(progress.sources):
            progress.optional("count collectives", count)(source)
        if (moves := progress.events + sum(counts)) != self._moves:
            self._moves, self._moved_at = moves, now
        elif now - self._moved_at >= self._settle / 2:
            for source in list(progress.sources):
                progress.optional("see what ranks wait for", ask)(source)
            waits = list(progress.blocked.copy().values()) + waits
            # What only the stack shows is the same wait again, if anything else shows one.
            waits = [wait for wait in waits if wait.kind != "call"] or waits
        dump = stacks.of_all_threads() if with_stacks else None
        runs_on = self._runs_on(now, has_waits=bool(waits))
        waiting = pace.is_waiting() if progress.joined else None
        kept = tuple(waits[:_MOST_WAITS])
        callers = self._callers.look() if now - self._moved_at >= self._settle / 2 else ()
        return RankStatus(
            moves, self._returned, kept, runs_on, entered, dump, waiting, thread_frames.uses_cuda(), callers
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
