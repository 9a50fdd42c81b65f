"""What Linux tells about files that native code and child processes use. Elsewhere it tells nothing."""

from __future__ import annotations

import contextlib
import ctypes
import errno
import fcntl
import glob
import os
import signal
import struct
import threading
import time
from collections.abc import Iterable

_libc = ctypes.CDLL(None)
_AT_FDCWD, _AT_SYMLINK_NOFOLLOW, _STATX_BTIME, _BTIME_OFFSET = -100, 0x100, 0x800, 80
_IN_ACCESS, _IN_MODIFY, _IN_CLOSE_NOWRITE, _IN_DONT_FOLLOW, _IN_ONESHOT = 0x1, 0x2, 0x10, 0x2000000, 0x80000000
_IN_CREATE = 0x100
_EVENT = struct.Struct("iIII")
# A node's pods share one allowance of watches.
_MOST_WATCHES = 1000


def birth(path: str) -> float | None:
    status = ctypes.create_string_buffer(256)
    statx = getattr(_libc, "statx", None)
    if statx is None or statx(_AT_FDCWD, os.fsencode(path), _AT_SYMLINK_NOFOLLOW, _STATX_BTIME, status) != 0:
        return None
    if not struct.unpack_from("I", status)[0] & _STATX_BTIME:
        return None
    seconds, nanoseconds = struct.unpack_from("qI", status, _BTIME_OFFSET)
    return float(seconds + nanoseconds * 1e-9) if seconds else None


def open_files() -> set[str]:
    """Those that any process in sight holds."""
    paths = set()
    for link in glob.iglob("/proc/[0-9]*/fd/*"):
        with contextlib.suppress(OSError):
            paths.add(os.readlink(link))
    return paths


def is_open(path: str) -> bool:
    """Whether any process of the machine has it open or mapped. The kernel grants a lease only if none has."""
    if not hasattr(fcntl, "F_SETLEASE"):
        return False
    fd = os.open(path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOFOLLOW)
    try:
        fcntl.fcntl(fd, fcntl.F_SETSIG, signal.SIGURG)  # SIGIO would kill this process, if one opens it just now.
        fcntl.fcntl(fd, fcntl.F_SETLEASE, fcntl.F_WRLCK)
    except OSError as error:
        return error.errno == errno.EAGAIN
    finally:
        os.close(fd)
    return False


class NextCreation:
    """Makes `fd` readable when something is made in a folder, once for each call of `expect`."""

    def __init__(self, folder: str) -> None:
        self._folder = os.fsencode(folder)
        self.fd = _inotify()

    def expect(self) -> None:
        if self.fd >= 0:
            with contextlib.suppress(BlockingIOError):
                os.read(self.fd, 4096)
            _libc.inotify_add_watch(self.fd, self._folder, ctypes.c_uint32(_IN_CREATE | _IN_ONESHOT))


def _inotify() -> int:
    return int(_libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC)) if hasattr(_libc, "inotify_init1") else -1


class FirstReads:
    """Which of some files were read before they were written to. Each costs its reader one event at most."""

    def __init__(self, paths: Iterable[str]) -> None:
        self._paths: dict[int, str] = {}
        self._read: dict[str, float] = {}
        self._lock = threading.Lock()
        self.fd = _inotify()
        # A file that is only mapped, as by safetensors, shows when it is closed.
        mask = ctypes.c_uint32(_IN_ACCESS | _IN_MODIFY | _IN_CLOSE_NOWRITE | _IN_DONT_FOLLOW | _IN_ONESHOT)
        for path in paths if self.fd >= 0 else ():
            if len(self._paths) < _MOST_WATCHES:
                self._paths[_libc.inotify_add_watch(self.fd, os.fsencode(path), mask)] = path

    def collect(self) -> dict[str, float]:
        """When each was seen to be read. Call it as soon as `fd` is readable, since events carry no time."""
        with self._lock, contextlib.suppress(BlockingIOError):
            while self.fd >= 0:
                for watch, mask, _, _ in _EVENT.iter_unpack(os.read(self.fd, 4096 * _EVENT.size)):
                    if mask & (_IN_ACCESS | _IN_CLOSE_NOWRITE) and watch in self._paths:
                        self._read[self._paths[watch]] = time.time()
        with self._lock:
            return dict(self._read)

    def close(self) -> None:
        with self._lock:
            fd, self.fd = self.fd, -1
        if fd >= 0:  # The kernel takes some milliseconds over it.
            threading.Thread(target=os.close, args=(fd,), daemon=True).start()
