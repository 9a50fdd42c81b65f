"""Side failures as files in the rank's directory, which any of its processes can write and the agent can read."""

from __future__ import annotations

import contextlib
import hashlib
import os
import threading
import time
from dataclasses import replace
from pathlib import Path

from ...protocol import wire
from .rank_messages import COUNTS_FILE
from .side_failures import SideFailure

_FOLDER = "side-failures"
_MOST_FILES = 64


def write(directory: str, failure: SideFailure) -> Path:
    """A failure that keeps coming replaces its own file, and there are never many."""
    place = ascii(failure.location or failure.event).encode()
    file = Path(directory, _FOLDER, str(int(hashlib.sha256(place).hexdigest(), 16) % _MOST_FILES))
    file.parent.mkdir(exist_ok=True)
    partial = file.with_name(f"partial-{os.getpid()}-{threading.get_ident()}")
    partial.write_bytes(wire.encode(replace(failure.shortened(), counts=_counts(Path(directory)))))
    return partial.replace(file)


def read(directory: Path, most: int = 3) -> list[SideFailure]:
    """The newest, in the order in which they happened."""
    found = []
    for file in directory.glob(f"{_FOLDER}/[0-9]*"):
        with contextlib.suppress(OSError, wire.BadMessage):
            age = max(0.0, time.time() - file.stat().st_mtime)
            failure = wire.decode_as(SideFailure, file.read_bytes())
            found.append(replace(failure, age=age, counts="", went_on=failure.counts != _counts(directory)))
    return [each.shortened() for each in sorted(found, key=lambda each: -(each.age or 0))[-most:]]


def _counts(directory: Path) -> str:
    with contextlib.suppress(OSError):
        return hashlib.sha256((directory / COUNTS_FILE).read_bytes()).hexdigest()
    return ""
