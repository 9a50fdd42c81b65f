"""The kernel's counters that psutil lacks. One that cannot be read is None, never zero."""

from __future__ import annotations

import contextlib
import os
import socket
import struct
import sys
import time

import psutil

_NETLINK_SOCK_DIAG, _SOCK_DIAG_BY_FAMILY, _REQUEST_DUMP = 4, 20, 0x301
_DONE, _INET_DIAG_INFO = 3, 2
_OPEN_STATES = 0xFFF & ~(1 << 6 | 1 << 10)  # Neither TIME_WAIT nor LISTEN.
_HEADER_SIZE, _INODE_OFFSET, _ATTRIBUTES_OFFSET, _BYTES_ACKED_OFFSET = 16, 84, 88, 120


def _read(path: str) -> list[bytes]:
    try:
        fd = os.open(path, os.O_RDONLY)
        try:
            return os.read(fd, 1024).split()
        finally:
            os.close(fd)
    except OSError:
        return []


def _listing(path: str) -> list[str]:
    try:
        return os.listdir(path)
    except OSError:
        return []


def cpu_seconds(pid: int) -> tuple[float, float]:
    """The process's own, and that of the children that it has reaped. Raises psutil.Error."""
    times = psutil.Process(pid).cpu_times()
    own = times.user + times.system
    if sys.platform == "linux":
        with contextlib.suppress(OSError):
            own = time.clock_gettime(~pid << 3 | 2)  # Its CPU clock, which is finer than ticks.
    return own, times.children_user + times.children_system


def thread_seconds(pid: int) -> dict[int, tuple[float, float]]:
    """How long each thread has run, and how long it has waited for a CPU."""
    seconds = {}
    for thread in _listing(f"/proc/{pid}/task"):
        if fields := _read(f"/proc/{pid}/task/{thread}/schedstat"):
            seconds[int(thread)] = (int(fields[0]) / 1e9, int(fields[1]) / 1e9)
    return seconds


def io_bytes(pid: int, thread: int | None = None) -> tuple[int, int] | None:
    """Read and written, by calls and through memory maps."""
    fields = _read(f"/proc/{pid}/task/{thread}/io" if thread else f"/proc/{pid}/io")
    counts = dict(zip(fields[::2], map(int, fields[1::2]), strict=False))
    if b"rchar:" not in counts:
        return None
    return counts[b"rchar:"] + counts.get(b"read_bytes:", 0), counts.get(b"wchar:", 0)


def is_alive(pid: int) -> bool:
    with contextlib.suppress(psutil.Error):
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    return False


def open_files(pid: int) -> list[str]:
    targets = []
    for fd in _listing(f"/proc/{pid}/fd"):
        with contextlib.suppress(OSError):
            targets.append(os.readlink(f"/proc/{pid}/fd/{fd}"))
    return targets


def sockets_of(pid: int) -> set[int]:
    return {int(target[8:-1]) for target in open_files(pid) if target.startswith("socket:[")}


def tcp_bytes() -> dict[int, tuple[int, int]] | None:
    """Sent and received, by socket inode, as `ss` shows them. `send` and `recv` count toward no process's I/O."""
    if sys.platform != "linux":
        return None
    moved: dict[int, tuple[int, int]] = {}
    try:
        for family in (socket.AF_INET, *[socket.AF_INET6] * os.path.exists("/proc/net/tcp6")):
            _ask_for_tcp_bytes(family, moved)
    except (OSError, struct.error):
        return None
    return moved


def _ask_for_tcp_bytes(family: int, moved: dict[int, tuple[int, int]]) -> None:
    with socket.socket(socket.AF_NETLINK, socket.SOCK_DGRAM, _NETLINK_SOCK_DIAG) as kernel:
        kernel.settimeout(0.2)
        request = struct.pack("=BBBxI48x", family, socket.IPPROTO_TCP, 1 << (_INET_DIAG_INFO - 1), _OPEN_STATES)
        kernel.send(struct.pack("=IHH8x", _HEADER_SIZE + len(request), _SOCK_DIAG_BY_FAMILY, _REQUEST_DUMP) + request)
        while data := kernel.recv(65536):
            start = 0
            while start < len(data):
                length, kind = struct.unpack_from("=IH", data, start)
                if kind != _SOCK_DIAG_BY_FAMILY:
                    (error,) = struct.unpack_from("=i", data, start + _HEADER_SIZE)
                    if kind != _DONE or error:
                        raise OSError(-error, os.strerror(-error))
                    return
                at = start + _ATTRIBUTES_OFFSET
                while at < start + length:
                    size, attribute = struct.unpack_from("=HH", data, at)
                    if attribute == _INET_DIAG_INFO and size >= 4 + _BYTES_ACKED_OFFSET + 16:
                        (inode,) = struct.unpack_from("=I", data, start + _INODE_OFFSET)
                        moved[inode] = struct.unpack_from("=QQ", data, at + 4 + _BYTES_ACKED_OFFSET)
                    at += max(4, (size + 3) & ~3)
                start += (length + 3) & ~3
