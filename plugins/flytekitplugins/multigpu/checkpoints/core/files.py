"""A checkpoint's files on the pod's disk: finding them, copying them, and moving them to and from the store."""

from __future__ import annotations

import contextlib
import hashlib
import os
import re
import secrets
import shutil
import stat
import sys
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TypeVar

from ...storage import blobs
from ...storage.errors import Missing
from .format import Damaged, File, Folder

T = TypeVar("T")
R = TypeVar("R")
Progress = Callable[[int], object]

_THREADS = 4
_FICLONE = 0x40049409
_PLAIN_NAME = re.compile(r"[A-Za-z0-9_]([A-Za-z0-9_.-]{0,98}[A-Za-z0-9_])?")


class StillWritten(ValueError):
    """A file changed while it was read."""


def in_parallel(work: Callable[[T], R], items: Iterable[T]) -> list[R]:
    with ThreadPoolExecutor(_THREADS) as pool:
        return list(pool.map(work, items))


def find(source: Path) -> tuple[dict[str, Path], list[Folder]]:
    """The files, by their path in the checkpoint, and the empty folders.

    Follows links, since their targets will not be on the next pod.
    """
    if source.is_file():
        return {source.name: source}, []
    found = dict(_walk(source, "", frozenset())) if source.is_dir() else {}
    folders = [Folder(path[:-1], mode_of(entry)) for path, entry in found.items() if path.endswith("/")]
    return {path: entry for path, entry in found.items() if not path.endswith("/")}, folders


def _walk(folder: Path, prefix: str, above: frozenset[Path]) -> Iterator[tuple[str, Path]]:
    if (real := folder.resolve()) in above:
        return
    entries = sorted(folder.iterdir())
    if prefix and not entries:
        yield prefix, folder
    for entry in entries:
        if entry.is_file():
            yield prefix + entry.name, entry
        elif entry.is_dir():
            yield from _walk(entry, f"{prefix}{entry.name}/", above | {real})


def mode_of(path: Path) -> int:
    return stat.S_IMODE(path.stat().st_mode) & 0o777


def object_name(number: int, path: str) -> str:
    """Every store takes it, whatever the file's name. The listing holds the real one."""
    name = path.rpartition("/")[2]
    return f"{number}/{name if _PLAIN_NAME.fullmatch(name) else 'file'}"


def snapshot(source: Path, target: Path, *, is_fixed: bool = False) -> None:
    """A copy, unless the caller will never rewrite the file in place. Raises StillWritten if it does so now."""
    if is_fixed:
        with contextlib.suppress(OSError):  # Some volumes have no links.
            return os.link(source, target)
    with unchanged(source):
        if not _clone(source, target):
            shutil.copyfile(source, target)


@contextlib.contextmanager
def unchanged(source: Path) -> Iterator[None]:
    before = source.stat()
    yield
    after = source.stat()
    if (before.st_size, before.st_mtime_ns) != (after.st_size, after.st_mtime_ns):
        raise StillWritten(f"{source} changed while it was being saved. Finish writing before you save")


def _clone(source: Path, target: Path) -> bool:
    if sys.platform != "linux":
        return False
    import fcntl

    with source.open("rb") as original, target.open("wb") as copy, contextlib.suppress(OSError):
        fcntl.ioctl(copy, _FICLONE, original.fileno())
        return True
    return False


def sha256_of(path: Path, on_progress: Progress | None = None) -> str:
    """`on_progress` gets 0 for each block, and may raise to end the work."""
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while block := file.read(1024 * 1024):
            digest.update(block)
            if on_progress:
                on_progress(0)
    return digest.hexdigest()


def fetch(file: File, directory: Path, local_copies: Iterable[Path] = (), on_progress: Progress | None = None) -> int:
    """Returns the bytes downloaded. Raises Damaged. The file appears whole, so ranks may share `directory`."""
    target = directory / file.path
    target.parent.mkdir(parents=True, exist_ok=True)
    if _holds(target, file, on_progress):
        return 0
    draft = target.with_name(f".draft-{secrets.token_hex(8)}")
    try:
        if is_remote := not any(_link(copy, draft, file, on_progress) for copy in local_copies):
            _download(file, draft, on_progress)
        if file.mode is not None:
            with contextlib.suppress(OSError):  # Some volumes have no modes.
                draft.chmod(file.mode)
        draft.replace(target)
        return file.size * is_remote
    finally:
        draft.unlink(missing_ok=True)


def make_folders(folders: Iterable[Folder], directory: Path) -> None:
    directory.mkdir(parents=True, exist_ok=True)
    for folder in folders:
        with contextlib.suppress(FileExistsError, NotADirectoryError):  # This rank saved a file of that name.
            (directory / folder.path).mkdir(parents=True, exist_ok=True)
            (directory / folder.path).chmod(folder.mode)


def _link(copy: Path, draft: Path, file: File, on_progress: Progress | None) -> bool:
    with contextlib.suppress(OSError):
        if _holds(copy, file, on_progress):
            os.link(copy, draft)
            return True
    return False


def _download(file: File, draft: Path, on_progress: Progress | None) -> None:
    for _ in range(2):
        try:
            blobs.download(file.uri, draft, on_progress)
        except Missing as error:
            raise Damaged(f"{file.uri} is missing") from error
        if _holds(draft, file, on_progress):
            return
    raise Damaged(f"{file.uri} does not match its checksum")


def _holds(path: Path, file: File, on_progress: Progress | None) -> bool:
    return path.is_file() and path.stat().st_size == file.size and sha256_of(path, on_progress) == file.sha256
