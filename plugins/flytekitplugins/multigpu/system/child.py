"""What every process that the agent starts has in common: how it begins, and its line to the agent."""

from __future__ import annotations

import ctypes
import importlib
import os
import signal
import socket
import sys
import threading
from collections.abc import Iterator, Mapping, Sequence
from typing import NoReturn, TypeVar

from ..protocol import wire

T = TypeVar("T")

CHANNEL_FD = 3
# Ends a prompt in a process's output, which the agent then shows without waiting for the end of the line.
PROMPT_END = "\x1f"
PR_SET_PDEATHSIG = 1
PR_SET_NAME = 15
PR_SET_CHILD_SUBREAPER = 36

# `-c` puts the working directory first on the import path, where a user's file could hide a library.
_BOOTSTRAP = f"import sys; sys.path[:] = filter(None, sys.path); from {__name__} import run; run(*sys.argv[1:])"
_FIRST_MESSAGE_VARIABLE = "_FLYTE_MULTIGPU_FIRST_MESSAGE"


class Channel:
    """Blocking, and safe to send on from any thread."""

    def __init__(self, connection: socket.socket, command: Sequence[str] = ()) -> None:
        """`command` would start this process afresh."""
        self._command = list(command)
        self._unread = os.environ.pop(_FIRST_MESSAGE_VARIABLE, "").encode()
        self.socket = connection
        self._lines = connection.makefile("rb")
        self._sending = threading.RLock()  # A signal handler may save a checkpoint in the middle of a send.
        self._owner = os.getpid()

    def send(self, message: wire.Message) -> None:
        """Does nothing in a fork, such as a DataLoader worker, which must not speak for its parent."""
        if os.getpid() == self._owner:
            with self._sending:
                self.socket.sendall(wire.encode(message))

    def receive(self, kind: type[T]) -> T:
        line, self._unread = self._unread or self._lines.readline(), b""
        return wire.decode_as(kind, line)

    def start_again(self, environment: Mapping[str, str], first: wire.Message) -> NoReturn:
        """Replaces this process with a new interpreter, which keeps the channel and receives `first` once more."""
        with self._sending:
            self.socket.set_inheritable(True)
            variables = {**environment, _FIRST_MESSAGE_VARIABLE: wire.encode(first).decode()}
            os.execve(self._command[0], self._command, variables)

    def __iter__(self) -> Iterator[wire.Message]:
        return map(wire.decode, self._lines)


def command(entry: str, title: str) -> list[str]:
    """Starts a fresh interpreter that calls `main(channel)` in the module `entry`."""
    return [sys.executable, "-c", _BOOTSTRAP, entry, title]


def run(entry: str, title: str, channel_fd: int = CHANNEL_FD) -> None:
    prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
    prctl(PR_SET_NAME, title.encode())
    os.set_inheritable(channel_fd, False)
    importlib.import_module(entry).main(Channel(socket.socket(fileno=channel_fd), command(entry, title)))


def prctl(option: int, value: int | bytes) -> bool:
    if sys.platform != "linux":
        return False
    argument = value if isinstance(value, bytes) else ctypes.c_ulong(value)
    return bool(ctypes.CDLL(None).prctl(option, argument, 0, 0, 0) == 0)
