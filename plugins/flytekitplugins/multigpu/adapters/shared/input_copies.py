"""Gives a rank its own copy of a download, with no more of the disk than that needs."""

from __future__ import annotations

import contextlib
import fcntl
import functools
import os
import secrets
import shutil
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

_FICLONE = 0x40049409
# Copies may take this share of the free space. The task needs the rest, and the kubelet evicts before none is left.
_SHARE_OF_FREE_SPACE = 0.5


@dataclass(frozen=True)
class _Link:
    uri: str
    path: Path
    state: tuple[int, int]


# The files that this rank shares with others, by device and inode.
_links: dict[tuple[int, int], _Link] = {}


def state_of(root: Path) -> str:
    return ascii([(str(file), _state(file)) for file in _files(root)])


def size_of(root: Path) -> int:
    return sum(file.stat().st_size for file in _files(root))


def has_room(directory: Path, size: int) -> bool:
    return size <= shutil.disk_usage(directory).free * _SHARE_OF_FREE_SPACE or _can_clone(directory)


def copy(source: Path, target: Path) -> None:
    _place(source, target, _copy_file)


def move(source: Path, target: Path) -> None:
    _place(source, target, shutil.move)


def link(source: Path, target: Path, uri: str) -> None:
    """For an input whose copies would fill the disk. Opening a file of it for writing makes the copy then."""
    _watch_opens()
    for path in _place(source, target, _link_file):
        if path.stat().st_nlink > 1:
            _links[_identity(path)] = _Link(uri, path, _state(path))


def check_links() -> None:
    """Root can write through a read-only link, and native code opens files unseen. That must not pass as a success."""
    for identity, each in list(_links.items()):
        if each.path.exists() and _identity(each.path) == identity and _state(each.path) != each.state:
            raise OSError(
                f"{each.path.name} of the input {each.uri.partition('?')[0]} was changed in place, and other ranks "
                "read the change: the disk has no room for a copy for each. Give the pod more disk, or copy the "
                "file before you write to it"
            )


@functools.cache
def _watch_opens() -> None:
    sys.addaudithook(_copy_before_writing)


def _copy_before_writing(event: str, arguments: tuple[Any, ...]) -> None:
    if event != "open" or isinstance(arguments[0], int) or not arguments[2] & (os.O_WRONLY | os.O_RDWR):
        return
    try:
        path = Path(os.fsdecode(arguments[0]))
        is_shared = _identity(path) in _links
    except (OSError, ValueError):
        return
    if is_shared:
        _place(path.resolve(), path.resolve(), _copy_file)


def _place(source: Path, target: Path, transfer: Callable[[Path, Path], object]) -> list[Path]:
    """A target may exist, and be in use: each of a rank's DataLoader workers fetches to the same path."""
    placed = []
    for path in [source, *source.rglob("*")]:
        destination = target / path.relative_to(source)
        if path.is_dir():
            destination.mkdir(parents=True, exist_ok=True)
            continue
        destination.parent.mkdir(parents=True, exist_ok=True)
        draft = destination.with_name(f".draft-{secrets.token_hex(8)}")
        try:
            transfer(path, draft)
            os.replace(draft, destination)
        finally:
            draft.unlink(missing_ok=True)  # Renaming one link of a file onto another leaves both.
        placed.append(destination)
    return placed


def _link_file(source: Path, target: Path) -> None:
    try:
        source.chmod(0o444)
        os.link(source, target)
    except OSError:
        _copy_file(source, target)


def _copy_file(source: Path, target: Path) -> None:
    if not _clone(source, target):
        shutil.copyfile(source, target)


def _clone(source: Path, target: Path) -> bool:
    """XFS, Btrfs and ZFS share a clone's blocks until one of the files is written to."""
    with contextlib.suppress(OSError), source.open("rb") as original, target.open("wb") as clone:
        fcntl.ioctl(clone, _FICLONE, original.fileno())
        return True
    return False


def _can_clone(directory: Path) -> bool:
    with tempfile.TemporaryDirectory(dir=directory) as name:
        Path(name, "original").write_bytes(b"probe")
        return _clone(Path(name, "original"), Path(name, "clone"))


def _files(root: Path) -> list[Path]:
    return [path for path in sorted([root, *root.rglob("*")]) if path.is_file()]


def _identity(file: Path) -> tuple[int, int]:
    status = file.stat()
    return status.st_dev, status.st_ino


def _state(file: Path) -> tuple[int, int]:
    status = file.stat()
    return status.st_size, status.st_mtime_ns
