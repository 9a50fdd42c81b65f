"""The agent's process tree: starting, reaping, and leaving nothing behind."""

from __future__ import annotations

import asyncio
import collections
import contextlib
import os
import signal
import time
from collections.abc import Mapping, Sequence

import psutil

from . import child

# It alone knows the files of torch's `file_system` sharing strategy, and removes them 2 s after its last client ends.
_CLEANER = "torch_shm_manager"
_CLEANER_TIMEOUT = 5.0


class Process:
    def __init__(self, pid: int, *, lasting: bool) -> None:
        self.pid = pid
        self.lasting = lasting
        """Whether it outlives rounds."""
        self._status: asyncio.Future[int] = asyncio.get_running_loop().create_future()

    @property
    def status(self) -> int | None:
        """The exit code, or minus the signal; None while it runs."""
        return self._status.result() if self._status.done() else None

    async def wait(self) -> int:
        return await asyncio.shield(self._status)

    def signal(self, number: int) -> None:
        # Until it is reaped its id cannot pass to another process.
        if self.status is None:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.kill(self.pid, number)


class ProcessTree:
    """Orphans come to the agent, as their subreaper, so nothing that a rank starts can get away."""

    def __init__(self) -> None:
        self.adopts_orphans = child.prctl(child.PR_SET_CHILD_SUBREAPER, 1)
        self.adopting = asyncio.Lock()
        """Held from `expect_adoption` to `adopt`."""
        self._running: dict[int, Process] = {}
        self._unclaimed: collections.deque[tuple[int, int]] = collections.deque(maxlen=4096)
        asyncio.get_running_loop().add_signal_handler(signal.SIGCHLD, self._reap)

    def spawn(
        self,
        command: Sequence[str],
        environment: Mapping[str, str],
        fds: Sequence[int],
        *,
        lasting: bool = False,
        stdin: int | None = None,
    ) -> Process:
        """`fds` become descriptors 1, 2 and so on. The process leads a session, out of reach of the terminal."""
        pid = os.posix_spawnp(
            command[0],
            list(command),
            environment,
            file_actions=[
                (os.POSIX_SPAWN_OPEN, 0, os.devnull, os.O_RDONLY, 0)
                if stdin is None
                else (os.POSIX_SPAWN_DUP2, stdin, 0),
                *((os.POSIX_SPAWN_DUP2, fd, target) for target, fd in enumerate(fds, start=1)),
            ],
            setsid=True,
            setsigdef=[signal.SIGPIPE],
        )
        return self._track(pid, lasting)

    def expect_adoption(self) -> None:
        self._unclaimed.clear()

    def adopt(self, pid: int, *, lasting: bool = False) -> Process:
        """For a process that the fork server made since `expect_adoption`. It may have ended already."""
        process = self._track(pid, lasting)
        if (status := dict(self._unclaimed).get(pid)) is not None:
            self._running.pop(pid)._status.set_result(status)
        return process

    def orphans(self) -> list[psutil.Process]:
        """What ranks that have exited left running."""
        return [process for process in psutil.Process().children() if process.pid not in self._running]

    async def sweep(self, *, everything: bool = False) -> None:
        """Kills what the agent started, and all descendants, until none is left. Spares lasting processes."""
        delay, patience = 0.002, time.monotonic() + (0.0 if everything else _CLEANER_TIMEOUT)
        while victims := self._victims(everything):
            for victim in victims:
                with contextlib.suppress(psutil.Error):
                    if victim.name() != _CLEANER or time.monotonic() >= patience:
                        victim.kill()
            await asyncio.sleep(delay)
            self._reap()
            delay = min(2 * delay, 0.25)

    def of_the_round(self) -> list[psutil.Process]:
        """All that a sweep would end."""
        return self._victims(everything=False)

    def _track(self, pid: int, lasting: bool) -> Process:
        self._running[pid] = Process(pid, lasting=lasting)
        return self._running[pid]

    def _reap(self) -> None:
        with contextlib.suppress(ChildProcessError):
            while (reaped := os.waitpid(-1, os.WNOHANG))[0]:
                pid, status = reaped[0], os.waitstatus_to_exitcode(reaped[1])
                if pid in self._running:
                    self._running.pop(pid)._status.set_result(status)
                else:
                    self._unclaimed.append((pid, status))

    def _victims(self, everything: bool) -> list[psutil.Process]:
        victims = []
        for root in psutil.Process().children():
            known = self._running.get(root.pid)
            with contextlib.suppress(psutil.Error):
                if everything or not (known and known.lasting):
                    victims += [root, *root.children(recursive=True)]
        return victims
