"""Deletes what would otherwise pile up with each restart: old rounds' temporary files, and what was set aside."""

from __future__ import annotations

import collections
import contextlib
import os
import shutil
from collections.abc import Iterable

from ..core.places import with_parents

KEPT = 3


class Expiry:
    def __init__(self, temporary: str) -> None:
        self._temporary = os.path.realpath(temporary)
        self._idle: dict[str, int] = {}
        """For how many rounds nobody has used each."""
        self._set_aside: collections.deque[list[str]] = collections.deque()

    def named_at_random(self, path: str) -> None:
        """Elsewhere such a file may be a part of the task's output."""
        if os.path.dirname(path) == self._temporary:
            self._idle[path] = -1

    def round_ended(self, used: Iterable[str]) -> None:
        in_use = {folder for path in used for folder in with_parents(path)} if self._idle else ()
        self._idle = {p: 0 if p in in_use else idle + 1 for p, idle in self._idle.items() if os.path.lexists(p)}
        for path in [path for path, idle in self._idle.items() if idle >= KEPT]:
            _delete(path)

    def set_aside_in(self, folders: list[str]) -> None:
        if folders:
            self._set_aside.append(folders)
        if len(self._set_aside) > KEPT:
            for folder in self._set_aside.popleft():
                _delete(folder)

    def is_broken_link(self, path: str) -> bool:
        """Such as one to an earlier round's copy of an input."""
        if not os.path.islink(path) or os.path.exists(path):
            return False
        return self._temporary in with_parents(os.path.realpath(path))


def _delete(path: str) -> None:
    shutil.rmtree(path, ignore_errors=True)
    with contextlib.suppress(OSError):
        os.unlink(path)
