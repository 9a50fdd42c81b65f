"""Which files and folders the pod's rounds have made or changed."""

from __future__ import annotations

import collections
import itertools
import math
import os
import stat
import sys
import tempfile
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..core import content, kernel
from ..core.notes import Act, Note
from ..core.places import Kind, Places, with_parents

# These keep a start and a restart quick beside a large tree. A search takes about 5 microseconds for an entry.
_MOST_AT_FIRST = 3000
_MOST_SURVEYED = 6000
_MOST_IN_A_FOLDER = 1500


@dataclass(frozen=True)
class Leftover:
    path: str
    status: os.stat_result
    kind: Kind
    first_size: int | None
    """What it held before the first round. None if it was not there."""
    is_noted: bool
    """Whether a rank is known to have written it."""

    @property
    def is_folder(self) -> bool:
        return stat.S_ISDIR(self.status.st_mode)

    @property
    def written(self) -> float:
        """Unpacking an archive sets the other time to the past."""
        return self.status.st_ctime


class History:
    def __init__(self, places: Places, private: Path, *, local: bool) -> None:
        """Made before any rank runs. `private` is a folder in which to read the file system's clock."""
        self.places = places
        self.local = local
        with tempfile.TemporaryFile(dir=private) as clock:
            self._began = os.fstat(clock.fileno()).st_mtime
        self._first: dict[str, os.stat_result] = {}
        self._first_names: dict[str, frozenset[str]] = {}
        """Of the folders that were listed whole before the first round."""
        self._created: dict[str, float] = {}
        self._first_sizes: dict[str, int] = {}
        self._first_added: dict[str, float] = {}
        self.random_names: set[str] = set()
        self._overwritten: set[str] = set()
        self._read_back: dict[str, float] = {}
        self._record_start()

    def _record_start(self) -> None:
        order = {Kind.OWN: 0, Kind.SHARED: 1, Kind.COMMON: 2}
        roots = sorted((order[kind], root) for root, kind in self.places.kinds.items() if kind in order)
        queue = collections.deque(root for _, root in roots)
        while queue and len(self._first) < _MOST_AT_FIRST:
            folder = queue.popleft()
            names = _names(folder, _MOST_IN_A_FOLDER + 1)
            if names is None or "pyvenv.cfg" in names or "conda-meta" in names:
                continue
            if len(names) <= _MOST_IN_A_FOLDER:
                self._first_names[folder] = frozenset(names)
            if folder == "/" or self.places.kinds.get(folder) == Kind.COMMON:
                continue
            for path, status in self._entries(folder, names):
                self._first[path] = status
                if stat.S_ISDIR(status.st_mode):
                    queue.append(path)

    def take(self, notes: Iterable[Note]) -> None:
        for act, path, at, size in notes:
            if act in (Act.CREATES, Act.MEETS) and not self._was_there(path):
                self._created.setdefault(path, at)
            elif act in (Act.EXTENDS, Act.REPLACES, Act.CREATES) and path not in self._created:
                self._first_sizes.setdefault(path, size)
                self._first_added.setdefault(path, at)
                if act != Act.EXTENDS:
                    self._overwritten.add(path)
            elif act == Act.NAMES_AT_RANDOM:
                self.random_names.add(path)
            elif act == Act.READS_BACK:
                self._read_back[path] = at
            elif act == Act.SCRATCH:
                self.places.kinds[os.path.realpath(path)] = Kind.SCRATCH

    @property
    def created(self) -> Collection[str]:
        """What ranks have made through Python's `open` and `os`."""
        return self._created.keys()

    def forget_what_is_gone(self) -> None:
        """Called between rounds. Each may use names of its own, and a job may have thousands."""
        times: tuple[dict[str, Any], ...] = (self._created, self._read_back, self._first_sizes, self._first_added)
        gone = {path for path in set().union(*times, self.random_names) if not status_of(path)}
        gone = {path for path in gone if path not in self._first and not self._was_there(path)}
        for record in times:
            for path in gone & record.keys():
                del record[path]
        self.random_names -= gone
        self._overwritten -= gone

    def find_leftovers(self, *, whole: bool = False) -> dict[str, Leftover]:
        """What is there now. Unless `whole` is set, it is only a sample of a large tree."""
        found: dict[str, Leftover] = {}
        queue: collections.deque[Leftover] = collections.deque()

        def add(path: str, status: os.stat_result, first_size: int | None, *, is_noted: bool) -> None:
            root, kind = self.places.place_of(path)
            if (
                path in found
                or kind == Kind.OUTSIDE
                or not _is_plain(status)
                or (path == root and kind != Kind.SCRATCH)
            ):
                return
            found[path] = leftover = Leftover(path, status, kind, first_size, is_noted)
            if leftover.is_folder and (is_noted or kind != Kind.COMMON):
                queue.append(leftover)

        def descend() -> None:
            while queue and (whole or len(found) < _MOST_SURVEYED):
                folder = queue.popleft()
                names = _names(folder.path, sys.maxsize if whole else _MOST_IN_A_FOLDER) or []
                for path, status in self._entries(folder.path, names):
                    if not self._is_older(path, status):
                        add(path, status, None, is_noted=folder.is_noted)

        scratches = [root for root, kind in self.places.kinds.items() if kind == Kind.SCRATCH]
        for path in sorted({*self._created, *scratches}):
            root, kind = self.places.place_of(path)
            is_placed = kind != Kind.COMMON or os.path.dirname(path) in found or os.path.dirname(path) == root
            if is_placed and (status := status_of(path)) and not self._is_older(path, status):
                add(path, status, None, is_noted=True)
        descend()
        for folder, first_names in self._first_names.items():
            names = _names(folder, sys.maxsize if whole else 2 * _MOST_IN_A_FOLDER) or []
            for path, status in self._entries(folder, set(names) - first_names):
                if not self._is_older(path, status):
                    add(path, status, None, is_noted=path in self._first_sizes)
        descend()
        for path in {*self._first_sizes, *self._first}:
            root, kind = self.places.place_of(path) if path not in self._first else ("", Kind.OWN)
            status = status_of(path) if kind != Kind.COMMON or os.path.dirname(path) == root else None
            if status and stat.S_ISREG(status.st_mode) and status.st_mtime >= self._began:
                first = self._first.get(path)
                size = first.st_size if first else self._first_sizes[path]
                is_same = first is not None and (status.st_mtime_ns, status.st_size) == (first.st_mtime_ns, size)
                if not is_same and (status.st_size != size or status.st_mtime > self._began):
                    add(path, status, size, is_noted=path in self._first_sizes)
        if not self.local and any(not (each.is_noted or each.is_folder) for each in found.values()):
            # No rank is at work, so what is open belongs to something that the image's entrypoint started.
            for path in kernel.open_files() & found.keys():
                if not found[path].is_noted:
                    del found[path]
        return found

    def may_move(self, leftover: Leftover, *, is_mixed: bool = False) -> bool:
        """`is_mixed` says that a round has added to it or failed over it."""
        if leftover.kind == Kind.SCRATCH:
            return False
        if leftover.first_size is not None:
            was_added_to = leftover.is_noted or is_mixed
            is_whole = leftover.path not in self._overwritten and leftover.status.st_size >= leftover.first_size
            is_changed_inside = leftover.first_size > 0 and content.changes_inside(leftover.path)
            return not self.local and was_added_to and is_whole and not is_changed_inside
        return self.is_the_jobs(leftover) and (leftover.is_noted or leftover.kind == Kind.OWN or is_mixed)

    def is_the_jobs(self, leftover: Leftover) -> bool:
        """False where another program is as likely to have written it."""
        return leftover.is_noted or not (self.local or leftover.kind == Kind.COMMON)

    def begun(self, leftover: Leftover) -> float:
        """When a round first wrote to it, or earlier."""
        if leftover.first_size is None:
            born = kernel.birth(leftover.path) or self._created.get(leftover.path)
        else:
            born = self._first_added.get(leftover.path)
        return min(born or self._began, leftover.written)

    def caches_among(self, leftovers: dict[str, Leftover]) -> set[str]:
        """The files that were read after they were written, and those that lay ready in their folder by then."""
        files = [each for each in leftovers.values() if not each.is_folder]
        first_used: dict[str, float] = {}
        for file in files:
            read = max(self._read_back.get(file.path, 0.0), file.status.st_atime)
            if read > file.written:
                first_used[file.path] = math.inf
                if (folder := os.path.dirname(file.path)) in leftovers and file.kind != Kind.SCRATCH:
                    first_used[folder] = min(read, first_used.get(folder, math.inf))
        return {
            file.path
            for file in files
            if self.places.is_named_as_cache(file.path)
            or any(first_used.get(path, 0.0) >= file.written for path in with_parents(file.path))
        }

    def _was_there(self, path: str) -> bool:
        folder, name = os.path.split(path)
        return name in self._first_names.get(folder, ())

    def _is_older(self, path: str, status: os.stat_result) -> bool:
        """A file from before the first round stays the user's, wherever a rank has moved or linked it."""
        return status.st_mtime < self._began and (kernel.birth(path) or self._began) < self._began

    def _entries(self, folder: str, names: Iterable[str]) -> Iterable[tuple[str, os.stat_result]]:
        for name in names:
            if self.places.leads_on(folder, name) and (status := status_of(path := os.path.join(folder, name))):
                yield path, status


def status_of(path: str) -> os.stat_result | None:
    try:
        return os.lstat(path)
    except (OSError, ValueError):
        return None


def _is_plain(status: os.stat_result) -> bool:
    return not (stat.S_ISCHR(status.st_mode) or stat.S_ISBLK(status.st_mode))


def _names(folder: str, most: int) -> list[str] | None:
    try:
        with os.scandir(folder) as entries:
            return [entry.name for entry in itertools.islice(entries, most)]
    except OSError:
        return None
