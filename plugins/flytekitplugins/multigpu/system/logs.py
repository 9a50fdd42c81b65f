"""The pod's log: whole lines with one prefix each, from the agent and from its processes."""

from __future__ import annotations

import codecs
import collections
import contextlib
import io
import itertools
import logging
import logging.handlers
import os
import queue
import re
import select
import threading
import time
from collections.abc import Collection, Iterator
from pathlib import Path

from .. import supervisor
from ..redaction import current_redactor
from .child import PROMPT_END

STDOUT, STDERR = 1, 2
MAX_LINE_CHARACTERS = 64 * 1024
MAX_FILE_BYTES = 32 * 1024 * 1024
REDRAW_INTERVAL = 10.0
_TAIL_LINES = 20
# Native code prints why it aborts, and then a long backtrace.
KEPT_LINES = 120
_CURSOR_MOVES = re.compile(r"\x1b\[[0-9;?]*[A-HJKhl]")
_PROGRESS = re.compile(r"\d ?%(\||\s|$)|(^|[\s\[(])\d+ ?/ ?\d+($|[\s\]):])|[\d?](\w*/s|s/it)\b|[█━]|[=#]{3}|=>")
_WORDS = re.compile(r"[^\W\d_]{2,}")
_COLUMNS = re.compile(r"\S[,;\t]\S")

log = logging.getLogger("flytekitplugins.multigpu")
_console = threading.Lock()
_in_mid_line: set[int] = set()


def write_lines(fd: int, text: str) -> None:
    _write(fd, text.encode(errors="backslashreplace"), starts_line=True)


def _write(fd: int, data: bytes, *, starts_line: bool) -> None:
    with _console, contextlib.suppress(OSError):
        if not data:
            return
        if starts_line and fd in _in_mid_line:
            data = b"\n" + data
        (_in_mid_line.discard if data.endswith(b"\n") else _in_mid_line.add)(fd)
        while data:
            try:
                data = data[os.write(fd, data) :]
            except BlockingIOError:
                select.select([], [fd], [])


class _MarkWarnings(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return ("WARNING: " if record.levelno == logging.WARNING else "") + record.getMessage()


class _Console(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        write_lines(STDERR, "".join(f"[multigpu] {line}\n" for line in _MarkWarnings().format(record).splitlines()))


class _QuietWhileWell(_Console):
    """Holds routine lines back until the first warning, so that a healthy task's log is all its own."""

    def __init__(self) -> None:
        super().__init__()
        self._held: collections.deque[logging.LogRecord] = collections.deque(maxlen=100)
        self._is_well = True

    def emit(self, record: logging.LogRecord) -> None:
        self._held.append(record)
        self._is_well = self._is_well and record.levelno < logging.WARNING
        while self._held and not self._is_well:
            super().emit(self._held.popleft())


@contextlib.contextmanager
def agent_log() -> Iterator[None]:
    """Writes from a thread, so that a stalled log collector cannot stop the heartbeats."""
    records: queue.SimpleQueue[logging.LogRecord] = queue.SimpleQueue()
    listener = logging.handlers.QueueListener(records, _QuietWhileWell() if supervisor.is_guard() else _Console())
    _log_only_to(logging.handlers.QueueHandler(records))
    listener.start()
    try:
        yield
    finally:
        listener.stop()


def log_to_stderr(*, mark_warnings: bool = False) -> None:
    """For a child process. The agent relays its lines, and adds their prefix."""
    handler = logging.StreamHandler()
    handler.setFormatter(_MarkWarnings() if mark_warnings else None)
    _log_only_to(handler)


def _log_only_to(handler: logging.Handler) -> None:
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    log.propagate = False


def remove_old_files(directory: Path, ranks: Collection[int]) -> None:
    """A pod's ranks change as the world shrinks and grows. Keeps the logs of these, and of as many of its last."""
    with contextlib.suppress(OSError):
        others = {*directory.glob("rank-*.log")} - {directory / f"rank-{rank}.log" for rank in ranks}
        for file in sorted(others, key=lambda file: -file.stat().st_mtime)[len(ranks) :]:
            file.unlink()
            Path(f"{file}.1").unlink(missing_ok=True)


class LineSplitter:
    """Turns a stream into lines. Of a progress bar's redraws it lets one through now and then, and the last."""

    def __init__(self) -> None:
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._pending = io.StringIO(newline="")
        self._has_redraw = False
        self._last_redraw = -REDRAW_INTERVAL

    def feed(self, data: bytes, now: float) -> list[str]:
        """Empty `data` marks the end of the stream."""
        text = self._decoder.decode(data, final=not data)
        self._pending.write(text)
        is_end = not data or text.endswith(PROMPT_END)
        is_redraw_due = now - self._last_redraw >= REDRAW_INTERVAL
        is_full = self._pending.tell() > MAX_LINE_CHARACTERS
        # Looking through all that is pending for each byte that comes would be quadratic.
        if not (is_end or is_full or "\n" in text or "\r" in text or (self._has_redraw and is_redraw_due)):
            return []
        *whole, pending = self._pending.getvalue().split("\n")
        lines = [part for line in whole for part in _without_redraws(line) or [""]]
        drawn, carriage_return, rest = pending.rpartition("\r")
        parts = [part for part in _without_redraws(drawn) if part]
        self._has_redraw = False
        if is_end:
            lines += filter(None, _without_redraws(pending))
            pending = ""
        elif len(pending) > MAX_LINE_CHARACTERS:
            cut = max(0, len(rest) - 1) // MAX_LINE_CHARACTERS * MAX_LINE_CHARACTERS
            lines += filter(None, _without_redraws(drawn + carriage_return + rest[:cut]))
            pending = rest[cut:]
        elif parts and rest and is_redraw_due:
            lines += parts
            pending, self._last_redraw = rest, now
        elif parts:
            lines += parts[:-1]
            pending, self._has_redraw = parts[-1] + carriage_return + rest, True
        self._pending = io.StringIO(newline="")
        self._pending.write(pending)
        return [
            line[at : at + MAX_LINE_CHARACTERS]
            for line in lines
            for at in range(0, len(line) or 1, MAX_LINE_CHARACTERS)
        ]


def _without_redraws(line: str) -> list[str]:
    """The parts between carriage returns, but for those that the next one only brings up to date."""
    if "\r" not in line and "\x1b" not in line:
        return [line]
    parts = [part for part in _CURSOR_MOVES.sub("", line).split("\r") if part.strip()]
    return [part for part, after in itertools.zip_longest(parts, parts[1:]) if not (after and _is_redraw(part, after))]


def _is_redraw(old: str, new: str) -> bool:
    """Two states of a progress bar, or the same words with other numbers. Rows of bare numbers are data."""
    if _PROGRESS.search(old) and _PROGRESS.search(new):
        return True
    words = _WORDS.findall(old)
    return words == _WORDS.findall(new) and bool(words or not any(map(str.isdigit, old))) and not _COLUMNS.search(old)


class ProcessLog:
    """Relays one process's output. Reading blocks while the console does, which slows the process and loses nothing."""

    def __init__(self, prefix: str, file: Path | None = None, *, quiet: bool = False, verbatim: bool = False) -> None:
        """`verbatim` passes the bytes on as they come, for a process that has the console to itself."""
        self._verbatim = verbatim
        self._prefix = prefix
        self._file = file
        self._quiet = quiet
        self._tail: collections.deque[str] = collections.deque(maxlen=KEPT_LINES)
        self._recording = threading.Lock()
        self._threads: list[threading.Thread] = []

    def pipe(self, console_fd: int) -> int:
        """A descriptor for the process to write to. The caller closes it."""
        read_end, write_end = os.pipe()
        self._threads.append(threading.Thread(target=self._relay, args=(read_end, console_fd), daemon=True))
        self._threads[-1].start()
        return write_end

    @property
    def drained(self) -> bool:
        return not any(thread.is_alive() for thread in self._threads)

    def tail(self, lines: int = _TAIL_LINES) -> str:
        hide = current_redactor().hide
        with self._recording:
            return "\n".join(hide(line, 0, 500) for line in list(self._tail)[-lines:])

    def _relay(self, read_end: int, console_fd: int) -> None:
        splitter = LineSplitter()
        with open(read_end, "rb", buffering=0) as stream:
            while True:
                data = stream.read(65536)
                if self._verbatim:
                    _write(console_fd, data, starts_line=False)
                if lines := splitter.feed(data, time.monotonic()):
                    self._record(lines)
                    if not (self._quiet or self._verbatim):
                        text = "".join(f"[{self._prefix}] {line}\n" for line in lines if line)
                        write_lines(console_fd, text.removesuffix(f"{PROMPT_END}\n").replace(PROMPT_END, ""))
                if not data:
                    return

    def _record(self, lines: list[str]) -> None:
        with self._recording, contextlib.suppress(OSError):
            self._tail.extend(line[:8192] for line in lines if line)
            if self._file is None:
                return
            with self._file.open("a", encoding="utf-8") as file:
                file.write("\n".join(lines) + "\n")
                full = file.tell() > MAX_FILE_BYTES
            if full:  # Kubernetes evicts a pod that fills its disk.
                self._file.replace(f"{self._file}.1")
