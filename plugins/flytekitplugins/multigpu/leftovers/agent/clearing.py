"""Removes the shared memory, semaphores and locks that a round has made, once its processes are gone."""

from __future__ import annotations

import asyncio
import contextlib
import hashlib
import itertools
import os
import shutil
import stat
import time
from collections.abc import Container

from ...agent.context import Pod
from ...agent.ranks import Rank
from ...protocol.failure import name_some
from ...system.logs import log
from ..core import kernel, system_v
from ..core.ledger import MAX_LOCK_BYTES, SHARED_MEMORY, Ledger, Made
from .sightings import Sightings

# Looking gets this share of a core, and may run ahead of it by this many seconds.
_SHARE, _ADVANCE = 0.003, 0.5
_TIDYING_INTERVAL = 60.0
_MOST_IN_A_LOCK_FOLDER = 4


class Clearing:
    """The ledger lies beside the blocks, so a container that starts again finds both, and can clear up."""

    def __init__(self, pod: Pod) -> None:
        self._pod = pod
        # The items of a map task may share an output prefix, and on one machine also /dev/shm.
        names = pod.invocation.output_prefix, pod.invocation.checkpoints, pod.identity.name, pod.identity.index
        owner = hashlib.sha256(ascii(names).encode()).hexdigest()
        parent = SHARED_MEMORY if os.access(SHARED_MEMORY, os.W_OK) else str(pod.directory)
        self.ledger = Ledger(os.path.join(parent, f".flyte-multigpu-made-{owner[:16]}"))
        self._creation = kernel.NextCreation(SHARED_MEMORY)
        self._sightings: Sightings | None = None
        self._watching: asyncio.Task[None] | None = None
        self._next_tidying = 0.0
        self._gone: set[Made] = set()

    def round_started(self, ranks: list[Rank]) -> None:
        def processes() -> set[int]:
            living = {process.pid for process in self._pod.tree.of_the_round()}
            return living | {rank.worker.process.pid for rank in ranks if rank.worker}

        self._sightings = Sightings(self.ledger, processes)
        self._next_tidying = time.monotonic() + _TIDYING_INTERVAL
        self._creation.expect()
        self._watching = self._pod.background(self._watch(self._sightings))

    def look_at_system_v(self) -> None:
        if self._sightings:
            self._sightings.look_at_system_v()

    def beat(self) -> None:
        self.look_at_system_v()
        if self._sightings and time.monotonic() >= self._next_tidying:
            self._next_tidying = time.monotonic() + _TIDYING_INTERVAL
            self._pod.background(asyncio.to_thread(self._forget_what_is_gone))

    async def clear(self, plain_files: Container[str] = (), *, locks: bool = True) -> None:
        """`plain_files` were made with `open`. They are leftovers, even if they were mapped."""
        self.look_at_system_v()
        watching, self._watching, self._sightings = self._watching, None, None
        if watching:
            watching.cancel()
            await asyncio.wait([watching])
        if os.path.lexists(self.ledger.directory) and (
            removed := await asyncio.to_thread(clear, self.ledger, plain_files, locks=locks)
        ):
            log.info(f"Removed the shared memory, semaphores and locks that the ranks left: {name_some(removed)}")

    async def _watch(self, sightings: Sightings) -> None:
        def look() -> float:
            began = time.thread_time()
            sightings.look_at_files()
            return time.thread_time() - began

        free_at = time.monotonic() - _ADVANCE / _SHARE
        while True:
            await self._next_creation()
            began = time.thread_time()
            looking = asyncio.ensure_future(asyncio.to_thread(look))
            try:
                cost = await asyncio.shield(looking) + time.thread_time() - began
            except asyncio.CancelledError:
                await looking  # It may yet add to the ledger.
                raise
            free_at = max(free_at, time.monotonic() - _ADVANCE / _SHARE) + cost / _SHARE
            await asyncio.sleep(free_at - time.monotonic())

    async def _next_creation(self) -> None:
        loop, fd, happened = asyncio.get_running_loop(), self._creation.fd, asyncio.Event()
        if fd < 0:  # A node's pods share one allowance of inotify instances.
            return await asyncio.sleep(self._pod.settings.beat_interval)
        loop.add_reader(fd, happened.set)
        try:
            await happened.wait()
        finally:
            loop.remove_reader(fd)
        return self._creation.expect()

    def _forget_what_is_gone(self) -> None:
        """Only what was gone the last time too: a name that is in use may be taken again at any moment."""
        with contextlib.suppress(OSError):
            gone = {made for made in self.ledger.entries() if not made.exists()}
            for made in gone & self._gone:
                self.ledger.drop(made.name)
            self._gone = gone


def clear(ledger: Ledger, plain_files: Container[str] = (), *, locks: bool = True) -> list[str]:
    """Returns the names of what was removed."""
    removed = []
    for made in sorted(ledger.entries()):
        is_wanted = (locks or made.kind != "lock") and (made.is_certain or made.name not in plain_files)
        try:
            if is_wanted and made.exists() and _remove(made):
                removed.append(made.name)
        except FileNotFoundError:
            pass
        except OSError as error:
            log.warning(f"Cannot remove {made.name}, which the ranks left: {error}")
    shutil.rmtree(ledger.directory, ignore_errors=True)
    return removed


def _remove(made: Made) -> bool:
    if made.kind == "shm" or made.kind == "sem":
        return system_v.remove(made.kind, made.id)
    if made.kind == "lock":
        return remove_lock(made.name)
    if not made.is_certain and kernel.is_open(made.name):
        return False
    os.unlink(made.name)
    return True


def remove_lock(path: str) -> bool:
    """False if it holds more than a lock does. Raises OSError."""
    if not stat.S_ISDIR(os.lstat(path).st_mode):
        files, remove = [path], os.unlink
    else:
        with os.scandir(path) as entries:
            files = [entry.path for entry in itertools.islice(entries, _MOST_IN_A_LOCK_FOLDER + 1)]
        remove = shutil.rmtree
    statuses = list(map(os.lstat, files))
    if len(files) > _MOST_IN_A_LOCK_FOLDER or any(
        stat.S_ISDIR(status.st_mode) or status.st_size > MAX_LOCK_BYTES for status in statuses
    ):
        return False
    remove(path)
    return True
