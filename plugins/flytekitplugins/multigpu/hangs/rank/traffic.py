"""Whether a group's sockets carry tensors. A collective that takes long over a slow link is no hang."""

from __future__ import annotations

import contextlib
import os
import socket
import struct
import sys
from collections.abc import Mapping

# In Linux's tcp_info: bytes acknowledged and received, then segments with data that were received and sent.
_TCP_INFO = struct.Struct("=120xQQ16xII")
# Tensors fill their segments. Keep-alives, and the messages with which Horovod negotiates all the time, do not.
_FULL_SEGMENT = 1000


class Traffic:
    """The sockets of one group."""

    def __init__(self) -> None:
        self.sockets: Mapping[int, int] = {}
        """Their descriptors, by inode."""
        self.operations = 0
        """Rises whenever any thread begins an operation in the group."""
        self._before: tuple[int, dict[int, tuple[int, ...]]] = (-1, {})
        self._flowed = False

    def flows(self) -> bool:
        """To be asked at each look during a wait.

        The bytes count one look later, and only if no other thread has used the group, since they may be its.
        """
        operations, before = self._before
        counts = {inode: found for inode, fd in self.sockets.items() if (found := _counts(fd, inode))}
        self._before = self.operations, counts
        is_alone, flowed = operations == self.operations, self._flowed
        self._flowed = is_alone and any(_has_tensors(before[i], counts[i]) for i in counts.keys() & before.keys())
        return is_alone and flowed


def _has_tensors(before: tuple[int, ...], after: tuple[int, ...]) -> bool:
    sent, received, segments_in, segments_out = (new - old for old, new in zip(before, after, strict=True))
    return any(
        size >= _FULL_SEGMENT * max(1, segments % 2**32)
        for size, segments in ((sent, segments_out), (received, segments_in))
    )


def _counts(fd: int, inode: int) -> tuple[int, ...]:
    """Empty unless `fd` still is that socket, and on TCP."""
    if sys.platform == "linux":
        with contextlib.suppress(OSError, struct.error):
            if os.fstat(fd).st_ino == inode:
                # With SOCK_NONBLOCK, Python leaves the socket's mode alone whatever its default timeout is.
                with socket.socket(socket.AF_INET, socket.SOCK_STREAM | socket.SOCK_NONBLOCK, 0, os.dup(fd)) as copy:
                    return _TCP_INFO.unpack(copy.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _TCP_INFO.size))
    return ()
