"""The stacks that a rank writes as it crashes, and the user's line in them."""

from __future__ import annotations

import contextlib
import faulthandler
import os
import re
from pathlib import Path

from . import frames, many_threads

_FILE = "crash.txt"
_HEADING = "Fatal Python error: "
_CRASHED_THREAD = re.compile(r"^(?:Current thread|Stack \(most).*?(?=\n\n|\Z)", re.MULTILINE | re.DOTALL)


def enable(directory: str) -> None:
    fd = os.open(Path(directory, _FILE), os.O_WRONLY | os.O_CREAT, 0o600)
    faulthandler.enable(fd)
    # A dump of all would leave out the oldest threads, even the one that crashes.
    many_threads.on_change(lambda many: faulthandler.enable(fd, all_threads=not many))
    # A worker's crash is not the rank's, and would be written to the same file.
    os.register_at_fork(after_in_child=lambda: faulthandler.enable(2, all_threads=False))


def read(directory: Path, output: str) -> str:
    """Code that enables faulthandler itself sends the dump to `output` instead."""
    dump = ""
    with contextlib.suppress(OSError):
        dump = (directory / _FILE).read_text(errors="replace")
    dump = dump or "".join(output.rpartition(_HEADING)[1:] if _HEADING in output else ())
    return frames.unescape(dump.partition("Extension modules:")[0].strip())


def location_in(dump: str) -> str:
    """That of the thread that crashed. A native thread, such as Gloo's, works for the main one."""
    crashed = _CRASHED_THREAD.search(dump)
    main = "" if frames.is_cut_short(dump) else re.split(r"^(?:Current t|T)hread ", dump, flags=re.MULTILINE)[-1]
    lines = (frames.users_frame(frames.frames_in_dump(stack)) for stack in (crashed[0] if crashed else "", main))
    return str(next(filter(None, lines), ""))
