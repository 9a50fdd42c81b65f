"""Evidence that a rank works: what its processes do, less what the libraries' own threads do anyway."""

from __future__ import annotations

import collections
import contextlib
from collections.abc import Mapping, Sequence

import psutil

from . import kernel

CPU, STARVED = "CPU", "waiting for a CPU"
CHILD_CPU, CHILD_STARVED = "CPU in child processes", "child processes waiting for a CPU"
IO, WRITING, NETWORK = "I/O", "writing", "network"
GPU, CALLS = "GPU", "calls to a service"
# What spinning in a collective causes too.
LIKE_SPINNING = frozenset({CPU, STARVED, GPU})

# For each second. Set above what a logger or a heartbeat thread needs, and far below any real work.
THRESHOLDS = {
    CPU: 0.05,
    CHILD_CPU: 0.05,
    IO: 32 * 1024,
    NETWORK: 32 * 1024,
    WRITING: 2 * 1024,
    STARVED: 0.7,
    CHILD_STARVED: 0.7,
}

_Counters = dict[tuple[str, int], float]
TcpBytes = Mapping[int, tuple[int, int]] | None


class WorkMeter:
    """In the agent: measures the work of one rank's processes from one look to the next."""

    def __init__(self, span: float) -> None:
        """Work must also show in the average over `span` seconds, so that a monitor's rare burst is not work."""
        self._span = span
        self.machinery_threads: set[int] = set()
        self.machinery_sockets: set[int] = set()
        self.dumped_bytes = 0
        """What the processes wrote because they were asked for their stacks."""
        self.unreadable: list[str] = []
        """The kinds of work that the last measurement could not have seen."""
        self._machinery: dict[int, tuple[float, int]] = {}
        self._last: tuple[float, _Counters] | None = None
        self._recent: collections.deque[tuple[float, dict[str, float]]] = collections.deque()

    def forget(self) -> None:
        self._last = None
        self._recent.clear()

    def measure(self, now: float, pid: int, children: Sequence[int], tcp_bytes: TcpBytes) -> list[str]:
        """The kinds of work since the last call."""
        counters = self._read(pid, children, tcp_bytes)
        last, self._last = self._last, (now, counters)
        if last is None or (elapsed := now - last[0]) <= 0:
            return []
        amounts = dict.fromkeys(THRESHOLDS, 0.0)
        for (kind, key), value in counters.items():
            growth = max(0.0, value - last[1].get((kind, key), 0.0))
            # Many threads that each wait a little are not one that waits all the time.
            amounts[kind] = max(amounts[kind], growth) if kind in (STARVED, CHILD_STARVED) else amounts[kind] + growth
        amounts[WRITING] -= self.dumped_bytes
        amounts[IO] -= self.dumped_bytes
        self.dumped_bytes = 0
        self._recent.append((elapsed, amounts))
        while (span := sum(seconds for seconds, _ in self._recent)) - self._recent[0][0] >= self._span:
            self._recent.popleft()
        return [
            kind
            for kind, rate in THRESHOLDS.items()
            if amounts[kind] >= rate * elapsed and sum(earlier[kind] for _, earlier in self._recent) >= rate * span
        ]

    def _read(self, rank_pid: int, children: Sequence[int], tcp_bytes: TcpBytes) -> _Counters:
        # Sums over the family, because a child's counts pass to its parent when it is reaped.
        counters: _Counters = collections.defaultdict(float)
        self.unreadable = [NETWORK] if tcp_bytes is None else []
        for pid in (rank_pid, *children):
            is_rank = pid == rank_pid
            with contextlib.suppress(psutil.Error):
                own, reaped = kernel.cpu_seconds(pid)
                counters[CPU if is_rank else CHILD_CPU, 0] += own
                counters[CHILD_CPU, 0] += reaped
            if moved := kernel.io_bytes(pid):
                counters[IO, 0] += sum(moved)
            elif IO not in self.unreadable and kernel.is_alive(pid):
                self.unreadable.append(IO)
            counters[WRITING, pid] = (kernel.io_bytes(pid, pid) or (0, 0))[1]
            for thread, (ran, queued) in kernel.thread_seconds(pid).items():
                if is_rank and thread in self.machinery_threads:
                    self._machinery[thread] = (ran, sum(kernel.io_bytes(pid, thread) or ()))
                else:
                    counters[STARVED if is_rank else CHILD_STARVED, thread] = ran + queued
            if tcp_bytes:
                for inode in kernel.sockets_of(pid) - self.machinery_sockets:
                    counters[NETWORK, inode] = sum(tcp_bytes.get(inode, ()))
        counters[CPU, 0] -= sum(ran for ran, _ in self._machinery.values())
        counters[IO, 0] -= sum(moved for _, moved in self._machinery.values())
        return counters
