"""The memory that the container has, and uses."""

from __future__ import annotations

import contextlib
from pathlib import Path

_CGROUP = Path("/sys/fs/cgroup")
_NO_LIMIT = 2**60


def _first_text(*names: str) -> str:
    """The names are a file's under cgroup v2 and under v1."""
    for name in names:
        with contextlib.suppress(OSError):
            return (_CGROUP / name).read_text().strip()
    return ""


def _counters(*names: str) -> dict[str, int]:
    pairs = (line.partition(" ") for line in _first_text(*names).splitlines())
    return {key: int(value) for key, _, value in pairs if value.isdecimal()}


def in_use() -> int:
    """The bytes that the kernel cannot reclaim. Zero outside a container."""
    counters = _counters("memory.stat", "memory/memory.stat")
    # cgroup v1 counts nested groups only in its totals.
    names = ("anon", "shmem") if "anon" in counters else ("total_rss", "total_shmem")
    return sum(counters.get(name, 0) for name in names)


def usage() -> tuple[int, int]:
    """`in_use`, and the container's limit. Zeros where there is no limit."""
    limit = _first_text("memory.max", "memory/memory.limit_in_bytes")
    return (in_use(), int(limit)) if limit.isdecimal() and int(limit) < _NO_LIMIT else (0, 0)


def has_killed_since(oom_kills_before: int) -> bool:
    return oom_kills() > oom_kills_before


def oom_kills() -> int:
    return _counters("memory.events", "memory/memory.oom_control").get("oom_kill", 0)
