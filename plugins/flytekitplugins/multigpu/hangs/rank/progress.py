"""What the hooks in torch and Horovod write down, and the reporter reads."""

from __future__ import annotations

import contextlib
import mmap
import os
import stat
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, Protocol

from ...protocol.rank_messages import RankAssignment
from ...system.child import Channel
from ..core.rank_messages import COUNTS_FILE, OUT_OF_THE_WAY, GroupJoined, WatchNotice
from ..core.reports import Wait


class ProgressSource(Protocol):
    """One library's view of the rank. Called from the reporter's thread."""

    def moves(self) -> int:
        """Cheap, and different after any progress."""

    def standing(self) -> tuple[list[Wait], dict[str, int]]:
        """What the rank waits for, and how many collectives it has begun in each group."""


class Progress:
    """In a rank: the counts and waits that the libraries' hooks write and the reporter reads."""

    def __init__(self, assignment: RankAssignment, channel: Channel) -> None:
        self.assignment = assignment
        self._channel = channel
        self._pid = os.getpid()
        self._said: set[str] = set()
        self.sources: list[ProgressSource] = []
        self.joined = False
        self.blocked: dict[int, Wait] = {}
        """By thread."""
        self.events = 0
        """Progress that no library counts."""
        with Path(assignment.directory, COUNTS_FILE).open("w+b") as file:
            file.write(bytes(16))  # A hole would need a block later, and on a full disk that is SIGBUS.
            file.flush()
            self.shared_counts = memoryview(mmap.mmap(file.fileno(), 16)).cast("q")
            """The waits that Python saw, and the collectives that only a library's own counters show."""

    @property
    def in_rank(self) -> bool:
        """False in a fork, which inherits the hooks but is not watched."""
        return os.getpid() == self._pid

    @property
    def unwatched_timeout(self) -> float:
        """A library's own limit, where the agent cannot see its progress."""
        timeouts = self.assignment.timeouts
        return OUT_OF_THE_WAY if self.assignment.report_only else min(timeouts.collective, OUT_OF_THE_WAY)

    def say(self, text: str, *, warning: bool = False) -> None:
        if text not in self._said:
            self._said.add(text)
            self._channel.send(WatchNotice(text, warning))

    def optional(self, feature: str, function: Callable[..., None]) -> Callable[..., None]:
        """A release of torch or Horovod without some private name costs a feature, never the job."""

        def attempt(*arguments: Any) -> None:
            try:
                function(*arguments)
            except Exception as error:
                self.say(f"Cannot {feature}, so some hangs will be noticed late: {error!r}", warning=True)

        return attempt

    @contextlib.contextmanager
    def waiting(self, wait: Wait) -> Iterator[None]:
        thread = threading.get_ident()
        outer = self.blocked.setdefault(thread, wait)
        self.events += 1
        try:
            yield
        finally:
            self.events += 1
            if outer is wait:
                del self.blocked[thread]

    @contextlib.contextmanager
    def forming(self, wait: Wait) -> Iterator[None]:
        """Around the making of a group, whose new threads and sockets belong to the library."""
        threads, sockets = _native_threads(), _sockets()
        with self.waiting(wait):
            yield
        self.joined = True
        self._channel.send(GroupJoined(tuple(_native_threads() - threads), tuple(_sockets() - sockets)))


def _listing(directory: str) -> set[int]:
    try:
        return set(map(int, os.listdir(directory)))
    except OSError:
        return set()


def _native_threads() -> set[int]:
    return _listing("/proc/self/task") - {thread.native_id or 0 for thread in threading.enumerate()}


def _sockets() -> set[int]:
    inodes = set()
    for fd in _listing("/proc/self/fd"):
        with contextlib.suppress(OSError):
            if stat.S_ISSOCK((status := os.fstat(fd)).st_mode):
                inodes.add(status.st_ino)
    return inodes
