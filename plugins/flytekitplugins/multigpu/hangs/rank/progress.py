"""What the hooks in torch and Horovod write down, and the reporter reads."""

from __future__ import annotations

import contextlib
import mmap
import os
import stat
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from ...protocol.rank_messages import RankAssignment
from ...system.child import Channel
from ..core.rank_messages import COUNTS_FILE, OUT_OF_THE_WAY, GroupJoined, WatchNotice
from ..core.reports import Wait
from .task_threads import TaskThreads
from .traffic import Traffic


@dataclass(frozen=True)
class ThreadWait:
    thread: threading.Thread | None
    """None if native code began the operation."""
    wait: Wait
    traffic: Traffic | None = None


class ProgressSource(Protocol):
    """One library's view of the rank. Called from the reporter's thread."""

    def count(self, task: TaskThreads) -> None:
        """Cheap. Adds to `Progress.moved` what only the library's own counters show."""

    def standing(self, matters: Callable[[threading.Thread | None], bool]) -> tuple[list[ThreadWait], dict[str, int]]:
        """What the threads that matter wait for, and how many collectives the rank has begun in each group."""


class Progress:
    """In a rank: the counts and waits that the libraries' hooks write and the reporter reads."""

    def __init__(self, assignment: RankAssignment, channel: Channel) -> None:
        self.assignment = assignment
        self._channel = channel
        self._pid = os.getpid()
        self._said: set[str] = set()
        self.sources: list[ProgressSource] = []
        self.joined = False
        self.blocked: dict[int, ThreadWait] = {}
        """By thread."""
        self.moved: set[threading.Thread | None] = set()
        """The threads that have begun or ended an operation since the last look."""
        self.training_thread: threading.Thread | None = None
        """The likeliest to train, in case the main thread only looks on."""
        self.calls_that_may_block: list[Callable[[], None]] = []
        """For the reporter to make, once it has told the agent what it knows without them."""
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

    def waiting(self, wait: Wait) -> contextlib.AbstractContextManager[None]:
        return self.blocked_in(ThreadWait(threading.current_thread(), wait))

    @contextlib.contextmanager
    def blocked_in(self, wait: ThreadWait) -> Iterator[None]:
        ident = threading.get_ident()
        outer = self.blocked.setdefault(ident, wait)
        self.moved.add(wait.thread)
        try:
            yield
        finally:
            self.moved.add(wait.thread)
            if outer is wait:
                del self.blocked[ident]

    @contextlib.contextmanager
    def forming(self, wait: Wait) -> Iterator[Traffic]:
        """Around the making of a group, whose new threads and sockets belong to the library."""
        threads, sockets, traffic = _native_threads(), _sockets(), Traffic()
        if wait.kind == "join":
            self.training_thread = threading.current_thread()
        with self.blocked_in(ThreadWait(None if wait.kind == "join" else threading.current_thread(), wait)):
            yield traffic
        self.joined = True
        traffic.sockets = {inode: fd for inode, fd in _sockets().items() if inode not in sockets}
        self._channel.send(GroupJoined(tuple(_native_threads() - threads), tuple(traffic.sockets)))


def _listing(directory: str) -> set[int]:
    try:
        return set(map(int, os.listdir(directory)))
    except OSError:
        return set()


def _native_threads() -> set[int]:
    return _listing("/proc/self/task") - {thread.native_id or 0 for thread in threading.enumerate()}


def _sockets() -> dict[int, int]:
    """Descriptors, by inode."""
    sockets = {}
    for fd in _listing("/proc/self/fd"):
        with contextlib.suppress(OSError):
            if stat.S_ISSOCK((status := os.fstat(fd)).st_mode):
                sockets[status.st_ino] = fd
    return sockets
