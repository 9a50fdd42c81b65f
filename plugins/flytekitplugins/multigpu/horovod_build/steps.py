"""Runs one external step, with its output in the log."""

from __future__ import annotations

import contextlib
import os
import re
import signal
import subprocess
import threading
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from .errors import HorovodBuildError

_TAIL_LINES = 30
_TAIL_LINE_WIDTH = 300
_URL_SECRETS = re.compile(r"(?<=://)[^/\s]+(?=@)|(?<=\?)[^\s?]+=\S+")


@dataclass(frozen=True)
class BuildLog:
    """The file that keeps the output of every step."""

    path: Path

    def run(
        self,
        command: Sequence[str | Path],
        *,
        failure: str,
        cwd: Path,
        environ: Mapping[str, str] | None = None,
        timeout: float | None = None,
        on_line: Callable[[str], None] = lambda line: None,
    ) -> None:
        """Raises `HorovodBuildError`, with `failure` and the output's tail, unless the command succeeds in time."""
        tail: deque[str] = deque(maxlen=_TAIL_LINES)
        timed_out = threading.Event()
        with (
            self.path.open("a", buffering=1, encoding="utf-8") as log,
            subprocess.Popen(
                command,
                cwd=cwd,
                env=environ,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                encoding="utf-8",
                errors="replace",
                start_new_session=True,
            ) as process,
        ):

            def expire() -> None:
                timed_out.set()
                _kill_group(process.pid)

            timer = threading.Timer(timeout or 0, expire)
            if timeout is not None:
                timer.start()
            try:
                assert process.stdout is not None
                for raw_line in process.stdout:
                    line = _URL_SECRETS.sub("***", raw_line.rstrip())
                    print(line, file=log)
                    tail.append(line[:_TAIL_LINE_WIDTH])
                    on_line(line)
                process.wait()
            except BaseException:
                _kill_group(process.pid)  # Compilers must not outlive a Ctrl-C.
                raise
            finally:
                timer.cancel()
        if process.returncode != 0:
            ending = f"was stopped after {timeout:g} s" if timed_out.is_set() else f"exited with {process.returncode}"
            lines = "\n".join(f"  {line}" for line in tail)
            raise HorovodBuildError(f"{failure}\nThe step {ending}. Its last lines, from {self.path}:\n{lines}")


def _kill_group(pid: int) -> None:
    with contextlib.suppress(ProcessLookupError):
        os.killpg(pid, signal.SIGKILL)
