"""Where an agent answers `flyte-multigpu stacks`."""

from __future__ import annotations

import contextlib
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

_NAME = "stacks.sock"


@contextlib.contextmanager
def of(agent_directory: Path) -> Iterator[str]:
    """A socket's path holds about 100 bytes, which a long TMPDIR exceeds."""
    fd = os.open(agent_directory, os.O_RDONLY)
    try:
        short = f"/proc/self/fd/{fd}"
        yield os.path.join(short if os.path.isdir(short) else agent_directory, _NAME)
    finally:
        os.close(fd)


def agent_directories() -> list[Path]:
    """Those of other users cannot be read, unless by root."""
    candidates = Path(tempfile.gettempdir()).glob("flyte-multigpu-*")
    return sorted(directory for directory in candidates if os.path.exists(directory / _NAME))
