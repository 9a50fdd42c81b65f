"""Which processes belong to which rank."""

from __future__ import annotations

import contextlib
import math
import os
import time
from collections import defaultdict
from collections.abc import Mapping

import psutil

from ...protocol.rank_messages import IN_RANK_VARIABLE

# After a longer pause, a process id may have passed to another process unseen.
_MEMORY = 30.0


class RankProcesses:
    """Looks at each new process once. psutil's `children` would read every process on the host each time."""

    def __init__(self) -> None:
        self._owners: dict[int, int | None] = {}
        self._scanned_at = -math.inf

    def scan(self, ranks_by_pid: Mapping[int, int]) -> dict[int, list[int]]:
        """Each rank's descendants, those that lost their parent included."""
        known = self._owners if time.monotonic() - self._scanned_at < _MEMORY else {}
        self._scanned_at = time.monotonic()
        pids = psutil.pids()
        self._owners = {**{pid: known[pid] for pid in pids if pid in known}, **ranks_by_pid}
        descendants = defaultdict(list)
        for pid in pids:
            if (rank := self._owner(pid, ranks_by_pid)) is not None and pid not in ranks_by_pid:
                descendants[rank].append(pid)
        return descendants

    def _owner(self, pid: int, ranks_by_pid: Mapping[int, int]) -> int | None:
        if pid not in self._owners:
            self._owners[pid] = None
            with contextlib.suppress(psutil.Error, OSError, ValueError):
                process = psutil.Process(pid)
                if (session := os.getsid(pid)) in ranks_by_pid:
                    self._owners[pid] = ranks_by_pid[session]
                elif (parent := process.ppid()) == os.getpid():  # A daemon, which the agent has inherited.
                    self._owners[pid] = int(process.environ().get(IN_RANK_VARIABLE, ""))
                elif parent:
                    self._owners[pid] = self._owner(parent, ranks_by_pid)
        return self._owners[pid]
