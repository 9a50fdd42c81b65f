"""Finds the shared memory and semaphores that native code and child processes make, of which a rank notes nothing.

The kernel does not say who made a file. One counts as the round's if its processes hold it when it is first seen.
"""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Callable, Collection, Iterator
from pathlib import Path

from ..core import system_v
from ..core.ledger import SHARED_MEMORY, Ledger, Made

# torch's own manager removes these, and a DataLoader makes hundreds a second.
_TORCH_TENSOR = re.compile(r"torch_\d+_\d+_\d+")


class Sightings:
    """Made before the round's first process. `processes` gives the ids of those that it has by then."""

    def __init__(self, ledger: Ledger, processes: Callable[[], Collection[int]]) -> None:
        self._ledger = ledger
        self._processes = processes
        self._files = _files()
        self._ids = {table: set(system_v.read(table)) for table in system_v.TABLES}

    def look_at_files(self) -> None:
        """Waits for processes that are stuck in the kernel."""
        known, self._files = self._files, _files()
        new = {inode: path for path, inode in self._files - known if not self._ledger.has(path)}
        if not new:
            return
        device = os.stat(SHARED_MEMORY).st_dev
        for inode in new.keys() & {inode for pid in self._processes() for inode in _held_by(pid, device)}:
            with contextlib.suppress(OSError):
                self._ledger.add(Made.file("block", new[inode])._replace(is_certain=False))

    def look_at_system_v(self) -> None:
        processes = None
        for table in system_v.TABLES:
            entries, decided = system_v.read(table), self._ids[table]
            decided.intersection_update(entries)
            for id in entries.keys() - decided:
                pid = entries[id].creator if table == "shm" else system_v.last_user(id)
                if pid or table == "shm":
                    decided.add(id)
                made = Made.in_table(table, id, entries[id])._replace(is_certain=table == "shm")
                if pid and not self._ledger.has(made.name) and pid in (processes := processes or self._processes()):
                    self._ledger.add(made)


def _files() -> set[tuple[str, int]]:
    try:
        with os.scandir(SHARED_MEMORY) as entries:
            return {
                (entry.path, entry.inode())
                for entry in entries
                if entry.is_file(follow_symlinks=False) and not _TORCH_TENSOR.fullmatch(entry.name)
            }
    except OSError:
        return set()


def _held_by(pid: int, device: int) -> Iterator[int]:
    """Descriptors come first, since a block is mapped before its descriptor is closed."""
    with contextlib.suppress(OSError):
        for fd in os.listdir(f"/proc/{pid}/fd"):
            with contextlib.suppress(OSError):
                if os.readlink(f"/proc/{pid}/fd/{fd}").startswith(SHARED_MEMORY):
                    words = Path(f"/proc/{pid}/fdinfo/{fd}").read_text().split()
                    # `shm_open` always sets this flag, and code that writes a plain file seldom does.
                    if int(words[words.index("flags:") + 1], 8) & os.O_NOFOLLOW:
                        yield os.stat(f"/proc/{pid}/fd/{fd}").st_ino
        mapping = rf"^\S+ .w.s \S+ {os.major(device):02x}:{os.minor(device):02x} (\d+) ".encode()
        yield from map(int, re.findall(mapping, Path(f"/proc/{pid}/maps").read_bytes(), re.MULTILINE))
