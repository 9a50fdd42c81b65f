"""A checkpoint's files on the pod's disk: finding them, copying them, and moving them to and from the store."""

from __future__ import annotations

import contextlib
import hashlib
import os
import secrets
import shutil
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TypeVar

from ..storage import blobs
from .format import Damaged, File

T = TypeVar("T")
R = TypeVar("R")

_THREADS = 4
_FICLONE = 0x40049409


def in_parallel(work: Callable[[T], R], items: Iterable[T]) -> list[R]:
    with ThreadPoolExecutor(_THREADS) as pool:
        return list(pool.map(work, items))


def find(source: Path) -> Iterator[tuple[str, Path]]:
    """Each file with its path in the checkpoint. Follows links, since their targets will not be on the next pod."""
    if source.is_file():
        yield source.name, source
    elif source.is_dir():
        yield from _walk(source, "", frozenset())


def _walk(folder: Path, prefix: str, above: frozenset[Path]) -> Iterator[tuple[str, Path]]:
    if (real := folder.resolve()) in above:
        return
    for entry in sorted(folder.iterdir()):
        if entry.is_file():
            yield prefix + entry.name, entry
        elif entry.is_dir():
            yield from _walk(entry, f"{prefix}{entry.name}/", above | {real})


def snapshot(source: Path, target: Path) -> None:
    """A copy and never a link, as the caller may rewrite the file in place. Raises ValueError if it does so now."""
    target.parent.mkdir(parents=True, exist_ok=True)
    with _unchanged(source):
        if not _clone(source, target):
            shutil.copyfile(source, target)


@contextlib.contextmanager
def _unchanged(source: Path) -> Iterator[None]:
    before = source.stat()
    yield
    after = source.stat()
    if (before.st_size, before.st_mtime_ns) != (after.st_size, after.st_mtime_ns):
        raise ValueError(f"{source} changed while it was being saved. Finish writing before you save")


def _clone(source: Path, target: Path) -> bool:
    if sys.platform != "linux":
        return False
    import fcntl

    with source.open("rb") as original, target.open("wb") as copy, contextlib.suppress(OSError):
        fcntl.ioctl(copy, _FICLONE, original.fileno())
        return True
    return False


def sha256_of(path: Path) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while block := file.read(1024 * 1024):
            digest.update(block)
    return digest.hexdigest()


def upload(source: Path, path: str, folder_uri: str, *, fresh: bool = True) -> File:
    with _unchanged(source):
        file = File(path, blobs.join(folder_uri, path), source.stat().st_size, sha256_of(source), fresh)
        blobs.upload(source, file.uri)
    return file


def fetch(file: File, directory: Path, local_copies: Sequence[Path] = ()) -> int:
    """Returns the bytes downloaded. Raises Damaged. The file appears whole, so ranks may share `directory`."""
    target = directory / file.path
    target.parent.mkdir(parents=True, exist_ok=True)
    if _holds(target, file):
        return 0
    draft = target.with_name(f".draft-{secrets.token_hex(8)}")
    try:
        for copy in (each / file.path for each in local_copies):
            if _holds(copy, file):
                with contextlib.suppress(OSError):
                    os.link(copy, draft)
                    draft.replace(target)
                    return 0
        for _ in range(2):
            with contextlib.suppress(FileNotFoundError):
                blobs.download(file.uri, draft)
            if _holds(draft, file):
                draft.replace(target)
                return file.size
        raise Damaged(f"{file.uri} is missing, or does not match its checksum")
    finally:
        draft.unlink(missing_ok=True)


def _holds(path: Path, file: File) -> bool:
    return path.is_file() and path.stat().st_size == file.size and sha256_of(path) == file.sha256
