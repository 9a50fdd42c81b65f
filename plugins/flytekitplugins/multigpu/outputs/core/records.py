"""What ranks and pods tell each other about returned files. Listings can be large, so they go through the store."""

from __future__ import annotations

import json
import os
import zlib
from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import NamedTuple

from ...checkpoints.core import volumes
from ...protocol.wire import Message

UPLOADS = "uploads.json"


class Stamp(NamedTuple):
    """Equal for a file that has not changed, and for one that two pods see on a volume that they share."""

    size: int
    modified: int
    inode: int
    volume: int = 0
    """Two new volumes number their inodes alike, and ranks in step write in the same tick of the clock."""


@dataclass(frozen=True)
class Upload:
    """A file or directory that rank 0 has stored."""

    path: str
    uri: str
    is_directory: bool
    position: str
    """Where it stands in the return value."""
    base: str
    """The key in `RankFolders.bases` of the folder that holds it, if one does."""
    relative: str
    stamps: dict[str, Stamp]
    """From just before the upload, by the path from `path`."""


@dataclass(frozen=True)
class Source:
    """A directory on some pod whose files belong in an `Upload`."""

    upload: int
    rank: int
    path: str
    stamps: dict[str, Stamp]
    digests: dict[str, str] = field(default_factory=dict)
    """Only of files that another source may have too."""


@dataclass(frozen=True)
class RankFolders(Message):
    """A rank to its agent."""

    rank: int
    bases: dict[str, str]
    """Folders that have one meaning on all pods, and may have different paths."""
    returned: dict[str, str]
    """The directories in its return value, by position."""


@dataclass(frozen=True)
class CollectorOrder(Message):
    """The collector's first message."""

    prefix: str
    position: int
    pods: int
    ranks: tuple[RankFolders, ...]
    pod_began: float


@dataclass(frozen=True)
class CollectorAwaits(Message):
    """Tells the collector of processes that may still write."""

    pids: tuple[int, ...]
    quiet_timeout: float
    timeout: float


@dataclass(frozen=True)
class CollectorWorks(Message):
    pass


@dataclass(frozen=True)
class CollectorAnswer(Message):
    error: str = ""
    recoverable: bool = True


def encode(records: Iterable[Upload] | Iterable[Source]) -> bytes:
    return json.dumps([asdict(record) for record in records]).encode()


def decode_uploads(data: bytes) -> list[Upload]:
    return [Upload(**{**body, "stamps": _stamps(body["stamps"])}) for body in json.loads(data)]


def decode_sources(data: bytes) -> list[Source]:
    return [Source(**{**body, "stamps": _stamps(body["stamps"])}) for body in json.loads(data)]


def _stamps(stored: dict[str, list[int]]) -> dict[str, Stamp]:
    return {name: Stamp(*values) for name, values in stored.items()}


def take_stamps(path: str, *, changed_since: float = 0.0) -> dict[str, Stamp]:
    """Of the files under a directory, or of one file, whose name is then empty. Raises OSError."""
    found = ((name, s) for name, s in _files(path, "", frozenset()) if s.st_ctime >= changed_since)
    volume = zlib.crc32(os.fsencode(volumes.identify(Path(path)))) if os.path.isdir(path) else 0
    return {name: Stamp(s.st_size, s.st_mtime_ns, s.st_ino, volume) for name, s in found}


def _files(path: str, name: str, above: frozenset[str]) -> Iterator[tuple[str, os.stat_result]]:
    try:
        if os.path.isfile(path):
            yield name, os.stat(path)
        elif os.path.isdir(path) and (real := os.path.realpath(path)) not in above:
            for entry in sorted(os.listdir(path)):
                yield from _files(os.path.join(path, entry), f"{name}/{entry}" if name else entry, above | {real})
    except FileNotFoundError:  # A writer has just renamed it.
        return
