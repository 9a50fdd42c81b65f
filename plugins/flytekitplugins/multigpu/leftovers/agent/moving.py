"""Moves leftovers out of the next round's way."""

from __future__ import annotations

import errno
import os
import shutil
import tempfile
from collections.abc import Collection, Iterable

from ..core import content
from ..core.messages import SetAside
from ..core.places import with_parents
from .history import History, Leftover, status_of
from .inspection import Inspection, Seen

_PREFIX = "flyte-multigpu-leftovers-"
_MOST_COPIED_BYTES = 64 * 1024 * 1024


class Mover:
    """Keeps each file under its whole path, in one new folder."""

    def __init__(self, history: History) -> None:
        self._history = history
        self.moved: set[str] = set()
        self.folder = ""
        self.folders: list[str] = []
        """With those on other file systems."""

    def carry_out(self, order: SetAside, inspection: Inspection, seen: Seen) -> None:
        """Raises OSError."""
        present = self._history.find_leftovers(whole=True)
        named = set(seen.refused) | (set() if order.since is None else set(seen.mixes))
        named |= {path + suffix for path in named for suffix in content.DATABASE_SUFFIXES}
        chosen = {path for path in present if not named.isdisjoint(with_parents(path))}
        later = set() if order.since is None else self._written_since(order.since, present, chosen, inspection, seen)
        old = inspection.leftovers
        keep_new = order.keep_new and not any(map(content.changes_inside, seen.mixes))
        for path in sorted(chosen | later, reverse=True):  # What a folder holds comes before it.
            leftover = present[path]
            if not self._history.may_move(leftover, is_mixed=path in chosen):
                continue
            if not keep_new:
                self.take(leftover)
            elif path in seen.mixes and not leftover.is_folder and path not in seen.unchanged:
                self._take_old_part(leftover, old[path].status.st_size)
            elif path in seen.unchanged or (path in old and leftover.is_folder and path in chosen):
                self.take(leftover)

    def take_with_content(self, paths: Iterable[str], leftovers: dict[str, Leftover]) -> None:
        tops = set(paths)
        for path in sorted(leftovers, reverse=True) if tops else ():
            if not tops.isdisjoint(with_parents(path)) and self._history.may_move(leftovers[path]):
                self.take(leftovers[path])

    def take(self, leftover: Leftover) -> None:
        path = leftover.path
        try:
            if leftover.is_folder:
                if not self._history.places.kinds.get(path) and set(os.listdir(path)) <= {"__pycache__"}:
                    self._move_folder(path)
            elif leftover.first_size is None:
                self._move(leftover)
            elif leftover.status.st_size > leftover.first_size:
                shutil.copyfile(path, self._target(path))
                os.truncate(path, leftover.first_size)
                self.moved.add(path)
        except FileNotFoundError:  # The pods of a local run share their folders.
            if status_of(path):
                raise

    def _written_since(
        self, since: float, present: dict[str, Leftover], chosen: Collection[str], inspection: Inspection, seen: Seen
    ) -> set[str]:
        """Without these the disk is as a crash at that time would have left it. Caches stay, each of them whole."""
        spoilt = {folder for path in chosen for folder in with_parents(path)}
        named = {path for path in present if self._history.places.is_named_as_cache(path)}
        kept = set()
        for path in ((inspection.caches & seen.unchanged) | named) - spoilt:
            kept.add(
                min(
                    (each for each in with_parents(path) if each in present and each not in spoilt),
                    key=len,
                    default=path,
                )
            )
        read_back = self._history.caches_among(present)
        later = set()
        for path, leftover in present.items():
            stays = path in seen.uses or not kept.isdisjoint(with_parents(path))
            if not leftover.is_folder and path not in seen.unchanged and leftover.written >= inspection.began:
                # This round's checkpoint must not stay for lying beside a cache.
                stays = stays and path in read_back and path not in inspection.leftovers
            written = self._history.begun(leftover) if leftover.is_folder else leftover.written
            if written >= since and not stays:
                later.add(path)
        return later

    def _take_old_part(self, leftover: Leftover, end: int) -> None:
        path, start = leftover.path, leftover.first_size or 0
        start += content.header_size(path, start, end)
        copy = shutil.copyfile(path, self._target(path))
        with open(copy, "rb") as source, open(path, "r+b") as target:
            source.seek(end)
            target.seek(start)
            shutil.copyfileobj(source, target)
            target.truncate()
        self.moved.add(path)

    def _move_folder(self, path: str) -> None:
        shutil.rmtree(os.path.join(path, "__pycache__"), ignore_errors=True)
        os.makedirs(self._target(path), exist_ok=True)
        os.rmdir(path)
        self.moved.add(path)

    def _move(self, leftover: Leftover) -> None:
        path, target = leftover.path, self._target(leftover.path)
        try:
            os.rename(path, target)
        except OSError as error:
            if error.errno != errno.EXDEV:
                raise
            if leftover.status.st_size > _MOST_COPIED_BYTES or not (os.path.isfile(path) or os.path.islink(path)):
                root = self._history.places.place_of(path)[0]
                self.folders.append(os.path.join(root, f".{os.path.basename(self.folder)}"))
                target = os.path.join(self.folders[-1], os.path.relpath(path, root))
                os.makedirs(os.path.dirname(target), exist_ok=True)
            shutil.move(path, target)
        self.moved.add(path)

    def _target(self, path: str) -> str:
        if not self.folder:
            self.folder = tempfile.mkdtemp(prefix=_PREFIX)
            self.folders.append(self.folder)
        target = self.folder + path
        os.makedirs(os.path.dirname(target), exist_ok=True)
        return target
