"""The cache directory: finding, publishing and evicting entries.

<key>.bundle    an entry; the key is the archive's SHA-256, with "-pickle" added for pkl.gz
<name>.alias    the key of the archive that has a given MD5
<name>.lock     exists while somebody downloads, builds or removes <name>
<name>.partial  what the holder of <name>.lock is writing
"""

from __future__ import annotations

import contextlib
import fcntl
import logging
import os
import re
import stat
import tempfile
from collections.abc import Callable
from dataclasses import dataclass

from ..system import locks
from .entry import FORMAT_VERSION, DamagedEntry, Entry, EntryWriter
from .errors import BundleError
from .settings import CACHE_DIR
from .tree import ArchiveMember

logger = logging.getLogger(__package__)

_KEY = re.compile(r"[0-9a-f]{64}(-pickle)?")


@dataclass(frozen=True)
class CacheUsage:
    key: str
    size: int
    last_used: float


class Cache:
    """One user's cache directory. Any number of processes may use it at once."""

    def __init__(self, directory: str) -> None:
        self.directory = directory

    @classmethod
    def at(cls, base: str | None) -> Cache:
        """Opens this user's cache under `base`, or else under the temporary directory. Raises `BundleError`."""
        try:
            base = os.path.abspath(os.path.expanduser(base or tempfile.gettempdir()))
            directory = os.path.join(base, f"flyte-multigpu-bundles-v{FORMAT_VERSION}-uid{os.geteuid()}")
            _make_private(directory)
        except OSError as error:
            raise BundleError(
                f"The bundle cache cannot be used ({error}). Set {CACHE_DIR} to a writable directory."
            ) from None
        return cls(directory)

    def lock(self, name: str, *, wait: bool = True) -> contextlib.AbstractContextManager[None]:
        return locks.exclusive(self._path(name, "lock"), wait=wait)

    def read(self, key: str, *, verify: bool = True) -> Entry | None:
        """Returns None if there is no such entry. Raises `DamagedEntry`."""
        path = self._path(key, "bundle")
        try:
            descriptor = _open_trusted(path)
        except FileNotFoundError:
            return None
        with contextlib.ExitStack() as on_failure:
            on_failure.callback(os.close, descriptor)
            fcntl.flock(descriptor, fcntl.LOCK_SH)
            if not locks.still_named(descriptor, path):
                return None
            entry = Entry.read(descriptor, key, verify=verify)
            on_failure.pop_all()
        return entry

    def use(self, key: str) -> Entry | None:
        """Returns the entry if it is there and sound, and marks it as recently used."""
        try:
            entry = self.read(key)
        except DamagedEntry as damage:
            logger.warning("The cached bundle %s will be rebuilt: %s.", key[:12], damage)
            return None
        if entry:
            with contextlib.suppress(OSError):
                os.utime(entry.descriptor)
        return entry

    def publish(self, key: str, source: str, unpack: Callable[[EntryWriter], list[ArchiveMember]]) -> Entry:
        """Builds an entry and returns it in use. The caller holds `lock(key)`."""
        partial = self._path(key, "partial")
        with contextlib.ExitStack() as on_failure:
            descriptor = _create(partial)
            on_failure.callback(os.close, descriptor)
            on_failure.callback(_remove, partial)
            fcntl.flock(descriptor, fcntl.LOCK_SH)
            with open(descriptor, "wb", buffering=2**20, closefd=False) as file:
                writer = EntryWriter(file)
                members = unpack(writer)
                writer.finish(key, source, members)
            os.replace(partial, self._path(key, "bundle"))
            on_failure.pop_all()
        return Entry(descriptor, key, source, members)

    def resolve(self, alias: str) -> str | None:
        try:
            with open(_open_trusted(self._path(alias, "alias")), encoding="utf-8", errors="replace") as file:
                own_name, _, key = file.read(256).partition(" ")
        except (OSError, DamagedEntry):
            return None
        return key if own_name == alias and _KEY.fullmatch(key) else None

    def remember(self, alias: str, key: str) -> None:
        """The caller holds `lock(alias)`. A failure costs only a download."""
        with contextlib.suppress(OSError):
            partial = self._path(alias, "partial")
            with open(_create(partial), "w", encoding="utf-8") as file:
                file.write(f"{alias} {key}")
            os.replace(partial, self._path(alias, "alias"))

    def usage(self) -> list[CacheUsage]:
        """Every entry, the least recently used first."""
        found = []
        for key in filter(_KEY.fullmatch, self._names("bundle")):
            with contextlib.suppress(FileNotFoundError):
                status = os.lstat(self._path(key, "bundle"))
                found.append(CacheUsage(key, status.st_size, status.st_mtime))
        return sorted(found, key=lambda usage: usage.last_used)

    def evict(self, key: str) -> bool:
        """Removes an entry unless it is in use."""
        path = self._path(key, "bundle")
        try:
            with self.lock(key, wait=False), contextlib.ExitStack() as held:
                if _is_trusted(os.lstat(path)):  # Nobody uses any other.
                    descriptor = os.open(path, os.O_RDWR | os.O_NOFOLLOW)
                    held.callback(os.close, descriptor)
                    fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                os.unlink(path)
        except (BlockingIOError, FileNotFoundError):
            return False
        return True

    def prune(self, max_size: int) -> list[CacheUsage]:
        """Clears what killed processes left, then evicts down to `max_size`. Returns what it evicted."""
        for name in self._names("partial") | self._names("lock"):
            with contextlib.suppress(BlockingIOError), self.lock(name, wait=False):
                _remove(self._path(name, "partial"))
        entries = self.usage()
        excess = sum(usage.size for usage in entries) - max_size
        evicted = []
        for usage in entries:
            if (excess > 0 or max_size == 0) and self.evict(usage.key):
                excess -= usage.size
                evicted.append(usage)
        if evicted:
            kept = self._names("bundle")
            for alias in self._names("alias"):
                if self.resolve(alias) not in kept:
                    _remove(self._path(alias, "alias"))
        return evicted

    def _path(self, name: str, suffix: str) -> str:
        return os.path.join(self.directory, f"{name}.{suffix}")

    def _names(self, suffix: str) -> set[str]:
        return {name.rpartition(".")[0] for name in os.listdir(self.directory) if name.endswith(f".{suffix}")}


def _make_private(directory: str) -> None:
    os.makedirs(directory, mode=0o700, exist_ok=True)
    status = os.lstat(directory)
    if not stat.S_ISDIR(status.st_mode) or status.st_uid != os.geteuid():
        raise PermissionError(f"{directory} is a link, or belongs to another user")
    if status.st_mode & 0o777 != 0o700:
        os.chmod(directory, 0o700)  # Kubernetes opens a volume to its fsGroup. Each file is judged by itself.
    if not os.access(directory, os.W_OK, effective_ids=True):
        raise PermissionError(f"{directory} is read-only")


def _is_trusted(status: os.stat_result) -> bool:
    return stat.S_ISREG(status.st_mode) and status.st_uid == os.geteuid() and status.st_mode & 0o622 == 0o600


def _open_trusted(path: str) -> int:
    if _is_trusted(os.lstat(path)):
        descriptor = os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
        if _is_trusted(os.fstat(descriptor)):
            return descriptor
        os.close(descriptor)
    raise DamagedEntry("another user could have written it")


def _create(path: str) -> int:
    _remove(path)
    return os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600)


def _remove(path: str) -> None:
    with contextlib.suppress(FileNotFoundError):
        os.unlink(path)
