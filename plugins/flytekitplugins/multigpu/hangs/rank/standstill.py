"""From what each thread does in its groups, to whether the rank has moved and what it waits for."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from threading import Thread

from ..core.reports import Wait
from .progress import Progress, ProgressSource, ThreadWait
from .task_threads import TaskThreads, is_main_or_native


@dataclass
class Standing:
    waits: list[Wait] = field(default_factory=list)
    entered: dict[str, int] = field(default_factory=dict)
    side_still: float = math.inf
    """If the waits are a side thread's, the seconds since that moved."""


class Standstill:
    """In the reporter's thread."""

    def __init__(self, progress: Progress, settle: float, now: float) -> None:
        self._progress = progress
        self._settle = settle
        self.moves = 0
        self._events = 0
        self._moved_at = self._training_moved_at = now
        self._counted: set[Thread | None] = set()
        """The threads whose waits have counted since the last move."""

    def is_at_rest(self, now: float) -> bool:
        return now - self._moved_at >= self._settle / 2

    def look(self, now: float) -> Standing:
        progress, task = self._progress, TaskThreads()
        for source in list(progress.sources):
            progress.optional("count collectives", source.count)(task)
        moved = {progress.moved.pop() for _ in range(len(progress.moved))}
        if progress.training_thread in moved:
            self._training_moved_at = now
        events, self._events = self._events, progress.events
        if (own := {thread for thread in moved if thread in task}) or events != self._events:
            self.moves, self._moved_at, self._counted = self.moves + 1, now, own
            return Standing()
        return self._standing(now, task) if self.is_at_rest(now) else Standing()

    def _standing(self, now: float, task: TaskThreads) -> Standing:
        progress, standing = self._progress, Standing()
        side_still = now - self._training_moved_at

        def is_own(thread: Thread | None) -> bool:
            # What a thread has left pending at its end is for another to wait for.
            return thread is None or thread in task or not thread.is_alive()

        def matters(thread: Thread | None) -> bool:
            return is_own(thread) or (thread is progress.training_thread and side_still >= self._settle / 2)

        def ask(source: ProgressSource) -> None:
            waits, entered = source.standing(matters)
            found.extend(waits)
            standing.entered.update(entered)

        found = [each for each in progress.blocked.copy().values() if matters(each.thread)]
        for source in list(progress.sources):
            progress.optional("see what ranks wait for", ask)(source)
        own = [each for each in found if is_own(each.thread)]
        if found and not own:
            standing.side_still = round(side_still, 3)
        if self._has_begun_to_wait(own) | self._bytes_move(own or found):
            self.moves += 1
        # What only the stack shows is the same wait again, if anything else shows one.
        waits = [each.wait for each in own or found]
        standing.waits = [wait for wait in waits if wait.kind != "call"] or waits
        return standing

    def _has_begun_to_wait(self, waits: list[ThreadWait]) -> bool:
        """A listener's wait is as old as the main thread's wait for the listener, however long it has listened."""
        new = {each.thread for each in waits if each.thread and not is_main_or_native(each.thread)} - self._counted
        self._counted |= new
        return bool(new)

    def _bytes_move(self, waits: list[ThreadWait]) -> bool:
        return sum(traffic.flows() for traffic in {each.traffic for each in waits if each.traffic}) > 0
