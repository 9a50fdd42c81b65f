"""One cached bundle, as one file: the members' bytes, a JSON manifest, and a trailer with a checksum of both.

A single file is published by one rename, and holds no link or mode that could act inside the cache.
"""

from __future__ import annotations

import json
import os
import struct
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import IO

from .tree import ArchiveMember

FORMAT_VERSION = 1

_MAGIC = b"FMGB"
_TRAILER = struct.Struct("<4sIQI")  # Magic, format version, the manifest's offset, CRC-32 of all before the trailer.
_CHUNK = 2**20


class DamagedEntry(Exception):
    pass


class EntryWriter:
    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self._checksum = 0
        self.size = 0

    def write(self, data: bytes) -> None:
        self._file.write(data)
        self._checksum = zlib.crc32(data, self._checksum)
        self.size += len(data)

    def finish(self, key: str, source: str, members: list[ArchiveMember]) -> None:
        # No fsync: after a crash the checksum fails, and the entry is rebuilt.
        manifest_offset = self.size
        self.write(json.dumps({"key": key, "source": source, "members": members}).encode())
        self._file.write(_TRAILER.pack(_MAGIC, FORMAT_VERSION, manifest_offset, self._checksum))
        self._file.flush()


@dataclass(frozen=True)
class Entry:
    """An open entry. Its descriptor holds the shared lock that keeps it from eviction."""

    descriptor: int
    key: str
    source: str
    members: list[ArchiveMember]

    @classmethod
    def read(cls, descriptor: int, key: str, *, verify: bool = True) -> Entry:
        """Raises `DamagedEntry`."""
        try:
            end = os.fstat(descriptor).st_size - _TRAILER.size
            magic, version, manifest_offset, expected = _TRAILER.unpack(
                os.pread(descriptor, _TRAILER.size, max(end, 0))
            )
            if (magic, version) != (_MAGIC, FORMAT_VERSION) or manifest_offset > end:
                raise DamagedEntry("its trailer is wrong")
            if verify and _checksum(descriptor, end) != expected:
                raise DamagedEntry("its checksum is wrong")
            manifest = json.loads(os.pread(descriptor, end - manifest_offset, manifest_offset))
            if manifest["key"] != key:
                raise DamagedEntry("it holds another bundle")
            return cls(descriptor, key, manifest["source"], [ArchiveMember(*fields) for fields in manifest["members"]])
        except (OSError, struct.error, ValueError, KeyError, TypeError) as error:
            raise DamagedEntry("it cannot be read") from error

    def content(self, member: ArchiveMember) -> Iterator[bytes]:
        return _chunks(self.descriptor, member.offset, member.offset + member.size)

    def close(self) -> None:
        os.close(self.descriptor)


def _chunks(descriptor: int, start: int, end: int) -> Iterator[bytes]:
    while start < end:
        chunk = os.pread(descriptor, min(_CHUNK, end - start), start)
        if not chunk:
            raise DamagedEntry("it ends early")
        start += len(chunk)
        yield chunk


def _checksum(descriptor: int, end: int) -> int:
    checksum = 0
    for chunk in _chunks(descriptor, 0, end):
        checksum = zlib.crc32(chunk, checksum)
    return checksum
