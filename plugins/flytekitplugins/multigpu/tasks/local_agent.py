"""The process of one agent in a local run: its output, its input, and its end."""

from __future__ import annotations

import codecs
import contextlib
import os
import socket
import subprocess
import sys
import threading
from typing import IO

from ..settings.job import RUN_CLI
from ..system import caller
from .callers_copy import ForkedAgent

# A copy of the caller must hold open no agent's lifeline, and no other agent's output.
_starting = threading.Lock()
_lifelines: set[socket.socket] = set()


def _reset_in_fork() -> None:
    """The copy is made while the lock is held, and its task may start a local run in turn."""
    global _starting
    _starting = threading.Lock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_reset_in_fork)


class LocalAgent:
    """The agent stops when its lifeline closes, so it also does if this process is killed."""

    def __init__(self, arguments: list[str], environment: dict[str, str], log: IO[str] | None, *, fork: bool) -> None:
        """`fork` gives the agent a copy of this process to make its ranks from."""
        command = [sys.executable, "-c", RUN_CLI, "pod", *arguments]
        with _starting, contextlib.ExitStack() as stack:
            stdin = _copy_of_stdin()
            self._lifeline, theirs = socket.socketpair()
            _lifelines.add(self._lifeline)
            (stdout, stdout_end), (stderr, stderr_end) = os.pipe(), os.pipe()
            fds = [theirs.detach(), stdout_end, stderr_end]
            for fd in (*fds, stdin):
                stack.callback(os.close, fd)
            environment = {**environment, caller.STDIN_VARIABLE: str(stdin)}
            self.process: ForkedAgent | subprocess.Popen[bytes]
            if fork:
                self.process = ForkedAgent(command, environment, fds, [line.fileno() for line in _lifelines])
            else:
                self.process = subprocess.Popen(
                    command,
                    env=environment,
                    stdin=fds[0],
                    stdout=fds[1],
                    stderr=fds[2],
                    pass_fds=[stdin],
                    start_new_session=True,
                )
        # Through sys.stdout, which in a notebook is not descriptor 1.
        self._relays = [
            threading.Thread(target=_relay, args=pair, daemon=True)
            for pair in ((stdout, log or sys.stdout), (stderr, log or sys.stderr))
        ]
        for relay in self._relays:
            relay.start()

    def hang_up(self) -> None:
        with _starting:
            if self._lifeline in _lifelines:
                _lifelines.remove(self._lifeline)
                with self._lifeline, contextlib.suppress(OSError):
                    self._lifeline.shutdown(socket.SHUT_RDWR)

    def stop(self) -> None:
        self.hang_up()
        try:
            self.process.wait()
        finally:  # A second Ctrl-C.
            self.process.kill()
        for relay in self._relays:
            relay.join(timeout=5)


def _copy_of_stdin() -> int:
    try:
        return os.dup(0)
    except OSError:
        os.open(os.devnull, os.O_RDONLY)  # Takes the free descriptor 0, which the agent needs for its lifeline.
        return os.dup(0)


def _relay(source: int, target: IO[str]) -> None:
    """Does not wait for the end of a line, which a debugger's prompt lacks."""
    decoder = codecs.getincrementaldecoder("utf-8")("replace")
    with open(source, "rb", buffering=0) as stream:
        while data := stream.read(65536):
            with contextlib.suppress(OSError, ValueError):
                target.write(decoder.decode(data))
                target.flush()
