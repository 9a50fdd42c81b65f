"""A thread, a queue's feeder or a worker that failed while its rank lived on.

Each is a file in the rank's directory, which any process of the rank can write and the agent can read without the GIL.
"""

from __future__ import annotations

import contextlib
import hashlib
import os
import signal
import threading
import time
from dataclasses import dataclass, replace
from pathlib import Path

from ...protocol import wire
from ...protocol.failure import MAX_SUMMARY_CHARACTERS, shorten
from ...system.wording import how_it_ended

_FOLDER = "side-failures"
_MOST_FILES = 64
_MAX_TRACE_CHARACTERS = 4000


@dataclass(frozen=True)
class SideFailure(wire.Message):
    subject: str
    """Such as "the thread 'loader'"."""
    event: str
    """Such as "raised KeyError: 7"."""
    location: str = ""
    trace: str = ""
    remedy: str = ""
    age: float | None = None
    """Seconds since it happened, if that is known."""

    def shortened(self) -> SideFailure:
        """And redacted, of the secrets that this process knows."""
        return replace(
            self,
            subject=shorten(self.subject, 200),
            event=shorten(self.event, MAX_SUMMARY_CHARACTERS // 2),
            location=shorten(self.location, MAX_SUMMARY_CHARACTERS),
            trace=shorten(self.trace, _MAX_TRACE_CHARACTERS),
        )

    def as_note(self) -> str:
        when = "Earlier" if self.age is None else f"{self.age:.0f} s earlier"
        return f"{when}, {self.subject} {self.event}" + (f", at {self.location}" if self.location else "")


def killed(subject: str, status: int) -> SideFailure:
    """`status` is negative for a signal."""
    remedy = "this is most often the kernel's answer to a lack of memory. Check its use."
    return SideFailure(
        subject, how_it_ended(status), remedy=remedy if status == -signal.SIGKILL else "see the rank's log for why."
    )


def write(directory: str, failure: SideFailure) -> Path:
    """A failure that keeps coming replaces its own file, and there are never many."""
    place = ascii(failure.location or failure.event).encode()
    file = Path(directory, _FOLDER, str(int(hashlib.sha256(place).hexdigest(), 16) % _MOST_FILES))
    file.parent.mkdir(exist_ok=True)
    partial = file.with_name(f"partial-{os.getpid()}-{threading.get_ident()}")
    partial.write_bytes(wire.encode(failure.shortened()))
    return partial.replace(file)


def read(directory: Path, most: int = 3) -> list[SideFailure]:
    """The newest, in the order in which they happened."""
    found = []
    for file in directory.glob(f"{_FOLDER}/[0-9]*"):
        with contextlib.suppress(OSError, wire.BadMessage):
            age = max(0.0, time.time() - file.stat().st_mtime)
            found.append(replace(wire.decode_as(SideFailure, file.read_bytes()), age=age))
    return [each.shortened() for each in sorted(found, key=lambda each: -(each.age or 0))[-most:]]
