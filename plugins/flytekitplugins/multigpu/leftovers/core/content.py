"""What names and bytes show: whether two files are of one series, and whether one has been added to."""

from __future__ import annotations

import os
import re
import zlib
from collections import Counter
from typing import NamedTuple

_BLOCK = 4096
_SAMPLE = 256 * 1024
_FEWEST_DISTINCT_LINES = 3
_UUID = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")
_VARYING = re.compile(r"[0-9a-f]{16,}|(?<![a-z])[0-9a-f]{4,}(?![a-z])|\d+")
_DATABASES = (b"SQLite format 3\0", b"\x89HDF\r\n\x1a\n")
DATABASE_SUFFIXES = ("-wal", "-shm", "-journal")


def series_of(name: str) -> str:
    """The same for part-0.csv and part-1.csv, or for names that differ by a time, a process id or a UUID."""
    return re.sub(r"#[-_.:#T]*#", "#", _VARYING.sub("#", _UUID.sub("#", name)))


def looks_unique(name: str) -> bool:
    """Whether it is unlikely that a later round would arrive at the same name."""
    return any(len(part[0].lstrip("0")) >= 6 for part in _VARYING.finditer(name))


def read(path: str, offset: int, size: int) -> bytes:
    """Leaves the time of the last access as it is, since that is evidence."""
    flags = os.O_RDONLY | os.O_NONBLOCK | os.O_NOFOLLOW
    try:
        try:
            fd = os.open(path, flags | getattr(os, "O_NOATIME", 0))
        except PermissionError:
            fd = os.open(path, flags)
        try:
            return os.pread(fd, size, offset)
        finally:
            os.close(fd)
    except OSError:
        return b""


def fingerprint(path: str, size: int) -> int:
    """Of the end of its first `size` bytes."""
    return zlib.crc32(read(path, max(0, size - _BLOCK), min(size, _BLOCK)))


def is_database(path: str) -> bool:
    return read(path, 0, 16).startswith(_DATABASES)


def changes_inside(path: str) -> bool:
    """Whether adding to it changes its old bytes too."""
    return read(path, 0, 16).startswith((*_DATABASES, b"PK\3\4"))


class Likeness(NamedTuple):
    alike: bool
    repeats: bool


def compare(path: str, start: int, end: int) -> Likeness:
    """How what lies after `end` compares with what lies between `start` and `end`."""
    old, new = read(path, start, min(end - start, _SAMPLE)), read(path, end, 4 * _SAMPLE)
    if b"\0" in old or b"\n" not in old:
        return Likeness(alike=True, repeats=len(old) >= 64 and end - start <= _SAMPLE and new.startswith(old))
    old_lines, new_lines = old.split(b"\n")[:-1], new.split(b"\n")
    alike = _shape(new_lines[0]) in map(_shape, old_lines[:2])
    counts = Counter(old_lines[_header_lines(old_lines, new_lines[0]) :])
    has_caught_up = end - start <= _SAMPLE or read(path, 2 * end - start - 1, 1) != b""
    repeats = len(counts) >= _FEWEST_DISTINCT_LINES and has_caught_up and not counts - Counter(new_lines)
    return Likeness(alike or repeats, repeats)


def header_size(path: str, start: int, end: int) -> int:
    """Of a first line that the code left out after `end`, because the file was there."""
    old_lines = read(path, start, min(end - start, _SAMPLE)).split(b"\n")[:-1]
    first_new = read(path, end, _SAMPLE).partition(b"\n")[0]
    return len(old_lines[0]) + 1 if _header_lines(old_lines, first_new) else 0


def _header_lines(old_lines: list[bytes], first_new: bytes) -> int:
    return int(len(old_lines) > 1 and _shape(old_lines[0]) != _shape(first_new) == _shape(old_lines[1]))


def _shape(line: bytes) -> bytes:
    return re.sub(rb"-?\w*\d[\w.]*", b"#", line[:200])[:8]
