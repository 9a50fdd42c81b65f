"""The main thread's stack, for a rank whose GIL is held and whose threads are too many for the dump on a signal.

A signal aimed at the main thread would cut its system call short. Instead, a thread begins to write that stack to a
pipe that is full. It blocks in the heading, without the GIL, and goes on to the frames when the agent empties the pipe.
"""

from __future__ import annotations

import contextlib
import ctypes
import os
import threading
from pathlib import Path

from ...system import many_threads
from ..core.stack_pipe import FILLER, LAST_READ, PIPE


def install(directory: str) -> None:
    """To be called in the main thread."""
    unstarted = [_Writer(Path(directory))]
    many_threads.on_change(lambda many: unstarted.pop().start() if many and unstarted else None)


class _Writer(threading.Thread):
    def __init__(self, directory: Path) -> None:
        super().__init__(name="multigpu-stack", daemon=True)
        self._directory = directory
        self._main = ctypes.PYFUNCTYPE(ctypes.c_void_p)(("PyThreadState_Get", ctypes.pythonapi))()

    def run(self) -> None:
        with contextlib.suppress(OSError, AttributeError):
            dump = ctypes.CFUNCTYPE(None, ctypes.c_int, ctypes.c_void_p)(("_Py_DumpTraceback", ctypes.pythonapi))
            os.mkfifo(self._directory / PIPE, 0o600)
            pipe = os.open(self._directory / PIPE, os.O_RDWR)
            while True:
                os.set_blocking(pipe, False)
                with contextlib.suppress(BlockingIOError):
                    while True:
                        os.write(pipe, FILLER * 4096)
                os.set_blocking(pipe, True)
                (self._directory / LAST_READ).unlink(missing_ok=True)
                dump(pipe, self._main)
