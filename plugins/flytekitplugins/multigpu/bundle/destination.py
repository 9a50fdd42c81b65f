"""Makes a directory hold a bundle, as `tar -x` would, from any number of processes.

No marker says that a destination is complete. Each process takes the lock, compares every member and replaces what
differs by a rename. So one that follows a killed process finishes its work, and one that follows a finished process
changes nothing.
"""

from __future__ import annotations

import contextlib
import errno
import fcntl
import itertools
import logging
import os
import stat
import zlib

from .bytecode import Bytecode
from .entry import Entry
from .errors import BundleError, is_disk_full
from .hiding import hiding_paths
from .tree import ArchiveMember

logger = logging.getLogger(__package__)

_CHOOSE_ANOTHER = "register with `--destination-dir` set to a writable directory, such as one under /tmp"
# A network file system may lock a directory for one host only, so hosts must not share this name.
_PARTIAL_NAME = f".flyte-multigpu-{zlib.crc32(os.fsencode(os.uname().nodename)):08x}.partial"


def prepare(dest_dir: str | None) -> str:
    """Creates the destination if need be, and returns its real path. Raises `BundleError`."""
    expanded = os.path.expanduser(dest_dir or ".")
    if expanded.startswith(("~", "{{")):
        cause = "names a home directory that is unknown here" if expanded[0] == "~" else "is an unfilled placeholder"
        raise BundleError(f"The destination {dest_dir} {cause}. Please {_CHOOSE_ANOTHER}.")
    try:
        destination = os.path.realpath(expanded)
        os.makedirs(destination, exist_ok=True)
    except OSError as error:
        raise _explain(error, expanded) from None
    if os.pathsep in destination:
        logger.warning("The destination %s cannot go on PYTHONPATH, because it holds %r.", destination, os.pathsep)
    return destination


def fill(destination: str, entry: Entry) -> None:
    """Raises `BundleError`, or `DamagedEntry` if the entry is cut short meanwhile."""
    try:
        root = os.open(destination, os.O_RDONLY | os.O_DIRECTORY)
    except OSError as error:
        raise _explain(error, destination) from None
    try:
        # Some file systems cannot lock a directory. Whole files still arrive by rename there.
        try:
            fcntl.flock(root, fcntl.LOCK_EX)
            partial_name = _PARTIAL_NAME
        except OSError:
            partial_name = f"{_PARTIAL_NAME}{os.getpid()}"
        _Filler(destination, root, entry, partial_name).run()
    finally:
        os.close(root)


def _explain(error: OSError, path: str) -> BundleError:
    if is_disk_full(error):
        remedy = "The disk is full: free some space, or give the pod more ephemeral storage."
    elif error.errno in (errno.ENOTEMPTY, errno.EEXIST, errno.ENOTDIR, errno.EBUSY):
        remedy = f"Something else is in the way: remove it from the image, or {_CHOOSE_ANOTHER}."
    else:
        remedy = f"Let user id {os.geteuid()} write there, or {_CHOOSE_ANOTHER}."
    return BundleError(f"The code bundle cannot be written to {path} ({error.strerror}). {remedy}")


def _mode_mask() -> int:
    if os.geteuid() == 0:
        return 0o1777  # tar ignores the umask for root.
    umask = os.umask(0o077)
    os.umask(umask)
    return 0o777 & ~umask


class _Filler:
    """In the process that installs a bundle: one pass that writes its members into the destination."""

    def __init__(self, destination: str, root: int, entry: Entry, partial_name: str) -> None:
        self._destination = destination
        self._root = root
        self._entry = entry
        self._partial_name = partial_name
        self._mask = _mode_mask()
        self._members = {member.path: member for member in entry.members}
        self._bytecode = Bytecode(destination, self._members)
        self._created: set[str] = set()
        self._link_groups: dict[int, str] = {}

    def run(self) -> None:
        # Parents come first and are made real directories, so no later path can pass through a link.
        for member in self._entry.members:
            try:
                self._place(member)
            except OSError as error:
                raise _explain(error, os.path.join(self._destination, member.path)) from None
        older = ["", *(m.path for m in self._entry.members if m.kind == "directory" and m.path not in self._created)]
        for path in hiding_paths(self._destination, self._members, older):
            self._set_aside(path)
        for member in reversed(self._entry.members):
            if member.kind == "directory" and member.mode is not None:
                self._finish_directory(member, member.mode & self._mask)

    def _set_aside(self, path: str) -> None:
        try:
            names = (f"{path}.before-bundle-{number}" for number in itertools.count(1))
            aside = next(name for name in names if not self._status(name))
            os.rename(path, aside, src_dir_fd=self._root, dst_dir_fd=self._root)
        except FileNotFoundError:  # Another host was quicker.
            return
        except OSError as error:
            raise BundleError(
                f"{os.path.join(self._destination, path)} would be imported in place of the code bundle's module, and "
                f"cannot be renamed ({error.strerror}). Remove it from the image, or {_CHOOSE_ANOTHER}."
            ) from None
        logger.warning("%s in %s would hide the bundle's module, and is now %s.", path, self._destination, aside)

    def _place(self, member: ArchiveMember) -> None:
        present = self._status(member.path)
        if member.kind == "directory":
            self._place_directory(member, present)
            return
        if present and self._matches(member, present):
            # Somebody else may have put this source here, over one with the same size and date.
            if not self._bytecode.discard(member.path, unless_newer_than_ns=present.st_ctime_ns):
                self._outdate_bytecode(member, present)
        else:
            self._replace(member, present)
        if member.link_group:
            self._link_groups.setdefault(member.link_group, member.path)

    def _status(self, path: str) -> os.stat_result | None:
        try:
            return os.lstat(path, dir_fd=self._root)
        except FileNotFoundError:
            return None

    def _place_directory(self, member: ArchiveMember, present: os.stat_result | None) -> None:
        if present and stat.S_ISDIR(present.st_mode):
            if member.mode is not None and present.st_uid == os.geteuid() and present.st_mode & 0o700 != 0o700:
                with contextlib.suppress(OSError):  # Read-only from an earlier bundle; closed again at the end.
                    os.chmod(member.path, stat.S_IMODE(present.st_mode) | 0o700, dir_fd=self._root)
            return
        if present:
            logger.warning("%s in %s gives way to the bundle's directory.", member.path, self._destination)
            os.unlink(member.path, dir_fd=self._root)
        with contextlib.suppress(FileExistsError):
            os.mkdir(member.path, dir_fd=self._root)
        self._created.add(member.path)

    def _finish_directory(self, member: ArchiveMember, mode: int) -> None:
        with contextlib.suppress(OSError):  # A directory of another user's keeps its own.
            present = os.lstat(member.path, dir_fd=self._root)
            if present.st_mode & 0o1777 != mode:
                os.chmod(member.path, mode | present.st_mode & stat.S_ISGID, dir_fd=self._root)
            if member.path in self._created:
                os.utime(member.path, (member.mtime, member.mtime), dir_fd=self._root)

    def _matches(self, member: ArchiveMember, present: os.stat_result) -> bool:
        if member.kind == "symlink":
            return stat.S_ISLNK(present.st_mode) and os.readlink(member.path, dir_fd=self._root) == member.target
        if (present.st_mode, present.st_size) != (stat.S_IFREG | self._mode(member), member.size):
            return False
        try:
            descriptor = os.open(member.path, os.O_RDONLY | os.O_NOFOLLOW, dir_fd=self._root)
        except PermissionError:
            return False
        try:
            return all(os.read(descriptor, len(chunk)) == chunk for chunk in self._entry.content(member))
        finally:
            os.close(descriptor)

    def _mode(self, member: ArchiveMember) -> int:
        return (member.mode or 0) & self._mask

    def _replace(self, member: ArchiveMember, present: os.stat_result | None) -> None:
        parent = member.path.rpartition("/")[0]
        partial = f"{parent}/{self._partial_name}" if parent else self._partial_name
        is_bytecode_gone = self._bytecode.discard(member.path)
        try:
            try:
                self._create(member, partial, keep_date=is_bytecode_gone)
            except FileExistsError:  # Left by a killed process.
                os.unlink(partial, dir_fd=self._root)
                self._create(member, partial, keep_date=is_bytecode_gone)
            if present and stat.S_ISDIR(present.st_mode):
                os.rmdir(member.path, dir_fd=self._root)
            os.replace(partial, member.path, src_dir_fd=self._root, dst_dir_fd=self._root)
        except BaseException:
            with contextlib.suppress(OSError):
                os.unlink(partial, dir_fd=self._root)
            raise

    def _create(self, member: ArchiveMember, path: str, *, keep_date: bool) -> None:
        if member.kind == "symlink":
            os.symlink(member.target, path, dir_fd=self._root)
            return
        if keep_date and (twin := self._link_groups.get(member.link_group)):
            with contextlib.suppress(OSError):  # A copy will do where hard links are not to be had.
                os.link(twin, path, src_dir_fd=self._root, dst_dir_fd=self._root)
                return
        descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600, dir_fd=self._root)
        try:
            for chunk in self._entry.content(member):
                while chunk:
                    chunk = chunk[os.write(descriptor, chunk) :]
            os.fchmod(descriptor, self._mode(member))
            if keep_date:  # Otherwise today's date makes Python pass over the bytecode that had to stay.
                os.utime(descriptor, (member.mtime, member.mtime))
        finally:
            os.close(descriptor)

    def _outdate_bytecode(self, member: ArchiveMember, present: os.stat_result) -> None:
        if present.st_mtime == member.mtime:
            with contextlib.suppress(OSError):
                os.utime(member.path, dir_fd=self._root, follow_symlinks=False)
