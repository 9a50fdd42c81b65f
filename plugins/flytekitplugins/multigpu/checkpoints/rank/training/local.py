"""A training's snapshots on this pod's disk."""

from __future__ import annotations

import contextlib
import functools
import json
import os
import shutil
from dataclasses import asdict, dataclass, field
from pathlib import Path

import psutil

from ....protocol import wire
from ....system import memory
from .pace import Times

RECORD = "snapshot.json"
_TRAININGS_KEPT = 4
_LEAST_FREE = 16 * 2**20


@dataclass(frozen=True)
class Record:
    """Written once every rank has written its files. The same on every pod."""

    step: int
    serial: int
    files: tuple[str, ...]
    """Of all pods."""
    world: int
    own_serial: int = 0
    """Of the last snapshot that went with the library's own checkpoint files, which this one may refer to."""
    times: Times = field(default_factory=Times)

    @classmethod
    def read(cls, folder: Path) -> Record | None:
        try:
            return wire.convert(cls, json.loads((folder / RECORD).read_bytes()))
        except (OSError, ValueError):
            return None

    def write(self, folder: Path) -> None:
        (folder / RECORD).write_text(json.dumps(asdict(self)))


def files_in(folder: Path) -> list[str]:
    """Without links, which a resume has made."""
    paths = (os.path.join(parent, name) for parent, _, names in os.walk(folder) for name in names)
    return sorted(os.path.relpath(path, folder) for path in paths if not os.path.islink(path))


class LocalSnapshots:
    """One rank of the pod changes what is kept."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory

    def listing(self) -> dict[str, tuple[Record | None, list[str]]]:
        return {each.name: (Record.read(each), files_in(each)) for each in self.directory.glob("*")}

    def size(self) -> int:
        return sum((self.directory / path).stat().st_size for path in files_in(self.directory))

    def keep_only(self, name: str | None) -> None:
        for each in self.directory.glob("*"):
            if each.name != name:
                shutil.rmtree(each, ignore_errors=True)

    def drop_old_trainings(self) -> None:
        """The store has how they ended."""
        others = [each for each in self.directory.parent.glob("*") if each != self.directory]
        for each in sorted(others, key=os.path.getmtime)[: 1 - _TRAININGS_KEPT]:
            shutil.rmtree(each, ignore_errors=True)

    def has_room(self, size: float) -> bool:
        with contextlib.suppress(OSError):
            self.directory.mkdir(parents=True, exist_ok=True)
            free = shutil.disk_usage(self.directory).free
            if _is_in_memory(self.directory):
                used, limit = memory.usage()
                free = min(free, limit - used if limit else psutil.virtual_memory().available)
            return free >= size + _LEAST_FREE
        return False


@functools.cache
def _is_in_memory(directory: Path) -> bool:
    mounts = [each for each in psutil.disk_partitions(all=True) if directory.resolve().is_relative_to(each.mountpoint)]
    return bool(mounts) and max(reversed(mounts), key=lambda each: len(each.mountpoint)).fstype in ("tmpfs", "ramfs")
