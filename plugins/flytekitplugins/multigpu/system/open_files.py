"""Files that the user's code has written to and never closed."""

from __future__ import annotations

import contextlib
import gc
import io
import os
import stat


def flush_all() -> None:
    for each in gc.get_objects():
        if type(each) in (io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom):
            with contextlib.suppress(OSError, ValueError, RuntimeError):
                if stat.S_ISREG(os.fstat(each.fileno()).st_mode):
                    each.flush()
