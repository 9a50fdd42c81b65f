"""The record of the shared memory, semaphores and locks that a round's processes have made."""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
import re
import stat
from typing import Literal, NamedTuple

from . import kernel, system_v

DIRECTORY_VARIABLE = "_FLYTE_MULTIGPU_LEDGER"
SHARED_MEMORY = "/dev/shm"
# A lock holds at most its owner's name. `uv.lock` and its like are data.
MAX_LOCK_BYTES = 512
_LOCK_NAME = re.compile(r"(.*[._-])?(lock|lck|lockfile|mutex)|.+\.pid|\.lock[._-].*", re.IGNORECASE)


class Made(NamedTuple):
    kind: Literal["block", "lock", "shm", "sem"]
    """A block is POSIX shared memory or a named semaphore. The last two are System V's."""
    name: str
    """A path, or a table and an id."""
    identity: str
    """Tells it from one that somebody else makes under the same name later."""
    is_certain: bool = True
    """False if the round was only seen to hold it as it appeared."""

    @classmethod
    def file(cls, kind: Literal["block", "lock"], path: str) -> Made:
        """Raises OSError."""
        return cls(kind, path, f"{os.lstat(path).st_ino} {kernel.birth(path)}")

    @classmethod
    def in_table(cls, table: system_v.Table, id: int, entry: system_v.Entry) -> Made:
        return cls(table, f"{table} {id}", entry.key)

    @property
    def id(self) -> int:
        return int(self.name.rpartition(" ")[2])

    def exists(self) -> bool:
        if self.kind == "shm" or self.kind == "sem":
            entry = system_v.read(self.kind).get(self.id)
            return entry is not None and entry.key == self.identity
        try:
            return Made.file(self.kind, self.name).identity == self.identity
        except OSError:
            return False


def is_named_as_lock(path: str) -> bool:
    return bool(_LOCK_NAME.fullmatch(os.path.basename(path)))


class Ledger:
    """A folder with a symbolic link for each entry: any process can add one in a single step, also on a full disk."""

    def __init__(self, directory: str) -> None:
        self.directory = directory

    def add(self, made: Made) -> None:
        with contextlib.suppress(OSError):
            with contextlib.suppress(FileExistsError):
                _mkdir(self.directory, 0o700)
            if self._is_ours():
                self.drop(made.name)
                _symlink(json.dumps(made), self._entry(made.name))

    def drop(self, name: str) -> None:
        with contextlib.suppress(OSError):
            _unlink(self._entry(name))

    def has(self, name: str) -> bool:
        return os.path.lexists(self._entry(name))

    def entries(self) -> list[Made]:
        entries = []
        for name in os.listdir(self.directory) if self._is_ours() else ():
            with contextlib.suppress(OSError, ValueError, TypeError):
                entries.append(Made(*json.loads(os.readlink(os.path.join(self.directory, name)))))
        return entries

    def _is_ours(self) -> bool:
        """Other users may share /dev/shm, and must not tell the agent what to delete."""
        try:
            status = os.lstat(self.directory)
        except OSError:
            return False
        return stat.S_ISDIR(status.st_mode) and status.st_uid == os.geteuid() and not status.st_mode & 0o077

    def _entry(self, name: str) -> str:
        return os.path.join(self.directory, hashlib.sha256(os.fsencode(name)).hexdigest()[:32])


# A rank replaces these with functions that note each call.
_mkdir, _symlink, _unlink = os.mkdir, os.symlink, os.unlink
