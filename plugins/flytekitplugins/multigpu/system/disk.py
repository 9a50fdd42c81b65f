"""A full disk: noticing it, and keeping a little room so that ranks can still be started on it."""

from __future__ import annotations

import contextlib
import os
from pathlib import Path

_RESERVE = 4 * 2**20
_ROOM_FOR_A_ROUND = 256 * 2**10


def is_full(directory: Path | str) -> bool:
    try:
        space = os.statvfs(directory)
    except OSError:
        return False
    has_no_blocks = space.f_blocks > 0 and space.f_bavail * space.f_frsize < _ROOM_FOR_A_ROUND
    return has_no_blocks or (space.f_files > 0 and space.f_favail == 0)


def make_room(directory: Path) -> None:
    """Called before each round. Sets room aside at first, and gives up a share of it whenever the disk is full."""
    reserve = directory / "reserve"
    with contextlib.suppress(OSError):
        if not reserve.exists():
            reserve.write_bytes(bytes(_RESERVE))
        if is_full(directory):
            os.truncate(reserve, max(0, reserve.stat().st_size - _ROOM_FOR_A_ROUND))
