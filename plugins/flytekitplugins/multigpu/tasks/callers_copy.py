"""A local run whose ranks are forks of the caller, and so have its patches and its unpicklable objects."""

from __future__ import annotations

import os
import signal
import socket
import sys
import threading
import traceback
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import Future
from typing import NoReturn

from .. import supervisor
from ..system import caller, child, cuda_state, fork_server

# Collecting them would flush the caller's text a second time.
_replaced_streams: list[object] = []


def is_possible() -> bool:
    """A rank's hooks and CUDA's state are of no use in a fork."""
    return sys.platform == "linux" and not supervisor.is_present() and not cuda_state.has_started()


class ForkedAgent:
    """As a `subprocess.Popen`, but the new process leaves a copy of the caller as its child before it executes."""

    def __init__(
        self, command: Sequence[str], environment: Mapping[str, str], fds: Sequence[int], private: Iterable[int]
    ) -> None:
        """`fds` become descriptors 0, 1 and 2. The copy closes those in `private`."""
        self._status: int | None = None

        def fork() -> None:
            try:
                if pid := os.fork():
                    return forked.set_result(pid)
            except OSError as error:
                return forked.set_exception(error)
            try:
                _become_agent(command, dict(environment), fds, private)
            except BaseException:
                os.write(2, traceback.format_exc().encode(errors="backslashreplace"))
            os._exit(1)

        # A new thread has no pool of OpenMP's, for whose lost threads a fork would wait, and no running event loop.
        forked: Future[int] = Future()
        threading.Thread(target=fork, name="MainThread", daemon=False).start()
        self.pid = forked.result()

    def poll(self) -> int | None:
        return self._reap(os.WNOHANG)

    def wait(self) -> int:
        return self._reap(0) or 0

    def kill(self) -> None:
        if self.poll() is None:
            os.kill(self.pid, signal.SIGKILL)

    def _reap(self, options: int) -> int | None:
        if self._status is None and (ended := os.waitpid(self.pid, options))[0]:
            self._status = os.waitstatus_to_exitcode(ended[1])
        return self._status


def _become_agent(
    command: Sequence[str], environment: dict[str, str], fds: Sequence[int], private: Iterable[int]
) -> NoReturn:
    os.setsid()
    for target, fd in enumerate(fds):
        os.dup2(fd, target)
    for fd in (*fds, *private):
        os.close(fd)
    agents_end, copys_end = socket.socketpair()
    if os.fork() == 0:
        agents_end.close()
        _serve(copys_end, environment)
    # The caller's own descriptors are closed on execution.
    os.set_inheritable(int(environment[caller.STDIN_VARIABLE]), True)
    agents_end.set_inheritable(True)
    os.execve(command[0], list(command), {**environment, caller.COPY_VARIABLE: str(agents_end.fileno())})


def _serve(connection: socket.socket, environment: dict[str, str]) -> NoReturn:
    """Neither the copy nor its forks may return into the caller's code, or clean up what is the caller's."""
    child.prctl(child.PR_SET_PDEATHSIG, signal.SIGKILL)
    os.environ.update(environment)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    _drop_callers_handlers()
    _replaced_streams.extend([sys.stdin, sys.stdout, sys.stderr])
    sys.stdin = os.fdopen(0, closefd=False)
    sys.stdout, sys.stderr = (os.fdopen(fd, "w", 1, errors="backslashreplace", closefd=False) for fd in (1, 2))
    fork_server.serve_copies(child.Channel(connection))


def _drop_callers_handlers() -> None:
    signal.set_wakeup_fd(-1)
    for number in signal.valid_signals():
        if callable(signal.getsignal(number)):
            signal.signal(number, signal.default_int_handler if number == signal.SIGINT else signal.SIG_DFL)
