"""Evidence that a rank's calls to remote services are being answered, however small they are."""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Sequence
from pathlib import Path

import psutil

from . import kernel
from .work import TcpBytes


class CallMeter:
    def __init__(self, notes: Path) -> None:
        self._notes = notes
        self._noted_at = 0
        self._has_received = False
        self._received: dict[int, tuple[int, int]] = {}
        """By socket: the process, and its bytes."""

    def measure(
        self, pid: int, children: Sequence[int], callers: Collection[int], tcp_bytes: TcpBytes, ignored: set[int]
    ) -> bool:
        """Whether an answer has come since the last call. `callers` are the processes that the rank waits for,
        and `ignored` the sockets of its groups."""
        awaited = [child for child in children if _descends(child, set(callers) - {pid})] if callers else []
        noted_at = max(map(self._last_note, (pid, *awaited)))
        is_noted, self._noted_at = noted_at > self._noted_at, max(noted_at, self._noted_at)
        before, self._received = self._received, {}
        for caller in (pid, *awaited):
            for inode in kernel.sockets_of(caller) - ignored:
                if tcp_bytes and inode in tcp_bytes:
                    self._received[inode] = caller, tcp_bytes[inode][1]
        receivers = {who for inode, (who, count) in self._received.items() if count > before.get(inode, (0, count))[1]}
        # The rank says a moment later that it has woken.
        receivers, self._has_received = receivers | ({pid} if self._has_received else set()), False
        if pid in receivers and pid not in callers:
            receivers, self._has_received = receivers - {pid}, True
        # A program such as curl ends as soon as it has its answer.
        has_ended = any(caller != pid and caller not in children for caller, _ in before.values())
        return is_noted or bool(receivers) or has_ended

    def _last_note(self, pid: int) -> int:
        with contextlib.suppress(OSError):
            return (self._notes / str(pid)).stat().st_mtime_ns
        return 0


def _descends(pid: int, ancestors: Collection[int]) -> bool:
    with contextlib.suppress(psutil.Error):
        while ancestors and pid and pid not in ancestors:
            pid = psutil.Process(pid).ppid()
    return pid in ancestors
