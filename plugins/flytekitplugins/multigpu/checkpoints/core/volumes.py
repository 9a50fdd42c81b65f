"""Whether a path means the same files in two pods."""

from __future__ import annotations

import os
import re
import socket
from pathlib import Path

_OF_ONE_NODE = ("btrfs", "ext2", "ext3", "ext4", "f2fs", "overlay", "ramfs", "tmpfs", "xfs", "zfs")


def identify(path: Path) -> str:
    """Equal in pods that share `path`, which need not exist. On a network volume it may be equal in others too."""
    real = Path(os.path.realpath(path))
    try:
        node = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        table = os.fsdecode(Path("/proc/self/mountinfo").read_bytes())
    except OSError:
        return f"{socket.gethostname()} {real}"
    return in_table(real, table, node)


def in_table(path: Path, mountinfo: str, node: str) -> str:
    identity, depth = f"{node} {path}", 0
    for line in mountinfo.splitlines():
        mount, _, source = line.partition(" - ")
        device, root, point = (re.sub(r"\\([0-7]{3})", lambda m: chr(int(m[1], 8)), f) for f in mount.split(" ")[2:5])
        if path.is_relative_to(point) and len(Path(point).parts) >= depth:
            kind = source.partition(" ")[0]
            volume = f"{node} {device}" if kind in _OF_ONE_NODE else kind
            identity, depth = f"{volume} {Path(root, path.relative_to(point))}", len(Path(point).parts)
    return identity
