"""Moves leftovers out of the next round's way. Nothing is deleted."""

from __future__ import annotations

import errno
import os
import shutil
import tempfile
from collections.abc import Collection, Iterable

from . import content
from .history import History, Leftover, status_of
from .inspection import Inspection, Seen
from .messages import SetAside

_PREFIX = "flyte-multigpu-leftovers-"
_MOST_COPIED_BYTES = 64 * 1024 * 1024


class Mover:
    """Keeps each file under its whole path, in one new folder."""

    def __init__(self, history: History) -> None:
        self._history = history
        self.moved: list[str] = []
        self.folder = ""

    def carry_out(self, order: SetAside, inspection: Inspection, seen: Seen) -> None:
        """Raises OSError."""
        present = self._history.survey(whole=True)
        named = set(seen.refused) | (set() if order.since is None else set(seen.mixes))
        named |= {path + suffix for path in named for suffix in content.DATABASE_SUFFIXES}
        chosen = {path for path in present if not named.isdisjoint(_with_parents(path))}
        later = set() if order.since is None else self._written_since(order.since, present, chosen, inspection, seen)
        old = inspection.leftovers
        for path in sorted(chosen | later, reverse=True):  # What a folder holds comes before it.
            leftover = present[path]
            if not self._history.may_move(leftover, is_mixed=path in chosen):
                continue
            if not order.keep_new:
                self.take(leftover)
            elif path in seen.mixes and not leftover.is_folder and path not in seen.unchanged:
                self._take_old_part(leftover, old[path].status.st_size)
            elif path in seen.unchanged or (path in old and leftover.is_folder and path in chosen):
                self.take(leftover)

    def take_with_content(self, paths: Iterable[str], leftovers: dict[str, Leftover]) -> None:
        tops = set(paths)
        for path in sorted(leftovers, reverse=True) if tops else ():
            if not tops.isdisjoint(_with_parents(path)) and self._history.may_move(leftovers[path]):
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
                self.moved.append(path)
        except FileNotFoundError:  # The pods of a local run share their folders.
            if status_of(path):
                raise

    def _written_since(
        self, since: float, present: dict[str, Leftover], chosen: Collection[str], inspection: Inspection, seen: Seen
    ) -> set[str]:
        """Without these the disk is as a crash at that time would have left it. Caches stay, each of them whole."""
        spoilt = {folder for path in chosen for folder in _with_parents(path)}
        caches = (inspection.caches & seen.unchanged) | {
            p for p in present if self._history.places.is_named_as_cache(p)
        }
        kept = set()
        for path in caches - spoilt:
            kept.add(
                [each for each in _with_parents(path) if (each in present and each not in spoilt) or each == path][-1]
            )
        later = set()
        for path, leftover in present.items():
            written = self._history.begun(leftover) if leftover.is_folder else leftover.written
            is_new = path not in inspection.leftovers and not self._history.places.is_named_as_cache(path)
            is_changed = path in inspection.leftovers and not leftover.is_folder and path not in seen.unchanged
            is_kept = path in seen.uses or not kept.isdisjoint(_with_parents(path))
            if written >= since and (not is_kept or is_changed or (is_new and leftover.written >= inspection.began)):
                later.add(path)
        return later

    def _take_old_part(self, leftover: Leftover, end: int) -> None:
        path, start = leftover.path, leftover.first_size or 0
        if content.is_database(path) or content.read(path, 0, 2) == b"PK":
            raise OSError(errno.EINVAL, "it holds the work of two rounds, which cannot be told apart", path)
        start += content.header_size(path, start, end)
        copy = shutil.copyfile(path, self._target(path))
        with open(copy, "rb") as source, open(path, "r+b") as target:
            source.seek(end)
            target.seek(start)
            shutil.copyfileobj(source, target)
            target.truncate()
        self.moved.append(path)

    def _move_folder(self, path: str) -> None:
        shutil.rmtree(os.path.join(path, "__pycache__"), ignore_errors=True)
        os.makedirs(self._target(path), exist_ok=True)
        os.rmdir(path)
        self.moved.append(path)

    def _move(self, leftover: Leftover) -> None:
        path, target = leftover.path, self._target(leftover.path)
        try:
            os.rename(path, target)
        except OSError as error:
            if error.errno != errno.EXDEV:
                raise
            if leftover.status.st_size > _MOST_COPIED_BYTES or not (os.path.isfile(path) or os.path.islink(path)):
                root = self._history.places.place_of(path)[0]
                target = os.path.join(root, f".{os.path.basename(self.folder)}", os.path.relpath(path, root))
                os.makedirs(os.path.dirname(target), exist_ok=True)
            shutil.move(path, target)
        self.moved.append(path)

    def _target(self, path: str) -> str:
        self.folder = self.folder or tempfile.mkdtemp(prefix=_PREFIX)
        target = self.folder + path
        os.makedirs(os.path.dirname(target), exist_ok=True)
        return target


def _with_parents(path: str) -> Iterable[str]:
    while len(path) > 1:
        yield path
        path = os.path.dirname(path)
