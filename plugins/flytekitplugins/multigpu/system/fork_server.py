"""Imports the heavy libraries once, and forks processes that need not. Runs no user code and no torch operation."""

from __future__ import annotations

import atexit
import contextlib
import gc
import importlib
import logging
import os
import signal
import socket
import sys
import threading
import time
import traceback
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NoReturn

from ..protocol import wire
from ..protocol.workload import workload
from . import child, cuda_state

_FDS_PER_PROCESS = 4
WAIT = ""
"""As a fork's entry: it waits for a request of its own, and becomes the process that this asks for."""


@dataclass(frozen=True)
class Preload(wire.Message):
    modules: tuple[str, ...]


@dataclass(frozen=True)
class LoadTask(wire.Message):
    command: tuple[str, ...]
    rank_variables: tuple[str, ...]


@dataclass(frozen=True)
class Preloaded(wire.Message):
    packages: tuple[str, ...]
    """Every top-level name that is now imported, which a fork can no longer take from anywhere else."""
    unsafe: str = ""
    """Why forking would be unsafe, if it would."""
    pid: int = 0


@dataclass(frozen=True)
class Fork(wire.Message):
    """Followed by one byte that carries the new process's stdout, stderr, channel and perhaps stdin."""

    entry: str
    title: str
    environment: dict[str, str]


@dataclass(frozen=True)
class Forked(wire.Message):
    pid: int


def main(channel: child.Channel) -> None:
    channel.send(_preload(channel.receive(Preload).modules))
    serve(channel, reseed=True)


def serve_copies(channel: child.Channel, *, unsafe: str = "", owns_exit_handlers: bool = False) -> NoReturn:
    """Makes a fork server of a process that has run the user's code. Its forks keep its random generators' state.

    The exit handlers that it has by now must run once: in its first fork if it owns them, and else in the original.
    """
    gc.freeze()
    _forget_finalizers()
    if not owns_exit_handlers:
        _forget_exit_handlers()
    channel.send(Preloaded((), unsafe, os.getpid()))
    if unsafe:
        os._exit(0)
    status = 1
    try:
        serve(channel, reseed=False, after_fork=_forget_exit_handlers)
        status = 0
    except SystemExit as exit:
        status = exit.code if isinstance(exit.code, int) else int(exit.code is not None)
    except BaseException:
        traceback.print_exc()
    finally:
        _exit_as_python_would(status)


def _forget_finalizers() -> None:
    """They would remove what the forks share, such as a TemporaryDirectory, or wait for this process's children."""
    vars(weakref.finalize)["_registry"].clear()
    if multiprocessing := sys.modules.get("multiprocessing.util"):
        multiprocessing._finalizer_registry.clear()
        sys.modules["multiprocessing.process"]._children.clear()


def _forget_exit_handlers() -> None:
    """Leaves those of the standard library, which act on what a fork makes for itself."""
    atexit._clear()
    atexit.register(logging.shutdown)
    finalize: Any = weakref.finalize
    finalize._registered_with_atexit = False
    if multiprocessing := sys.modules.get("multiprocessing.util"):
        atexit.register(multiprocessing._exit_function)


def _exit_as_python_would(status: int) -> NoReturn:
    try:
        vars(threading)["_shutdown"]()
        atexit._run_exitfuncs()
        sys.stdout.flush()
        sys.stderr.flush()
    finally:
        os._exit(status)


def serve(channel: child.Channel, *, reseed: bool, after_fork: Callable[[], None] = lambda: None) -> None:
    agent = os.getppid()
    while request := _next_request(channel.socket):
        fork, fds = request
        if _fork_twice(channel):
            os.setsid()
            channel_fd = _take_descriptors(fds, channel.socket)
            _wait_for_adoption(agent)
            if fork.entry == WAIT:
                child.prctl(child.PR_SET_NAME, b"waiting")
                connection = socket.socket(fileno=channel_fd)
                connection.setblocking(True)  # Whatever default timeout a library has set.
                fork, fds = _next_request(connection) or os._exit(0)
                _take_descriptors(fds, connection)
            _apply(fork.environment)
            _reseed(everything=reseed)
            child.run(fork.entry, fork.title, channel_fd)
            return  # The new process ends as any Python program does, exit handlers and all.
        for fd in fds:
            os.close(fd)
        after_fork()


def _preload(modules: tuple[str, ...]) -> Preloaded:
    gc.disable()  # Imports make almost no garbage, and looking for it takes a fifth of their time.
    for name in modules:
        # The process that really needs the module will meet the same error, and report it.
        with contextlib.suppress(Exception):
            importlib.import_module(name)
    workload()  # Every fork needs it, and would import it anew.
    gc.freeze()  # Or each fork's collector would write to, and so copy, every shared page.
    gc.enable()
    unsafe = ""
    if threads := [thread.name for thread in threading.enumerate() if thread is not threading.main_thread()]:
        unsafe = f"an import started a thread ({', '.join(threads)})"
    elif cuda_state.has_started() or cuda_state.torch_refuses_forks():
        unsafe = "an import initialised CUDA"
    return Preloaded(tuple({name.partition(".")[0] for name in sys.modules}), unsafe)


def _next_request(connection: socket.socket) -> tuple[Fork, list[int]] | None:
    line = b""
    fds: list[int] = []
    while not fds:
        data, fds, _, _ = socket.recv_fds(connection, 65536, _FDS_PER_PROCESS)
        if not data:
            return None
        line += data
    return wire.decode_as(Fork, line[:-1]), fds


def _fork_twice(channel: child.Channel) -> bool:
    """True in the new process. The one in between exits, so that the agent inherits it and learns how it ends."""
    sys.stdout.flush()
    sys.stderr.flush()
    if between := os.fork():
        if os.waitpid(between, 0)[1] != 0:
            raise ChildProcessError("cannot fork")
        return False
    try:
        if (pid := os.fork()) == 0:
            return True
        channel.socket.sendall(wire.encode(Forked(pid)))
    except OSError:
        os._exit(1)
    os._exit(0)


def _take_descriptors(fds: list[int], connection: socket.socket) -> int:
    """Returns the descriptor of the new process's channel."""
    # The new channel takes the old one's descriptor. In a copy of the caller, any other may be the user's file.
    channel_fd = connection.detach()
    for target, fd in zip((1, 2, channel_fd, 0), fds, strict=False):
        os.dup2(fd, target)
        os.close(fd)
    return channel_fd


def _wait_for_adoption(agent: int) -> None:
    """A death signal set before that would fire when the process in between exits."""
    began = time.monotonic()
    while os.getppid() != agent:
        if (waited := time.monotonic() - began) > 10:
            os.kill(os.getpid(), signal.SIGKILL)
        time.sleep(max(0.001, min(0.1, waited / 2)))  # Polling slows a machine that is slow.


def _apply(environment: dict[str, str]) -> None:
    if environment.get("PYTHONPATH", "") not in ("", os.environ.get("PYTHONPATH")):
        first = [os.path.abspath(entry) for entry in environment["PYTHONPATH"].split(os.pathsep)]
        sys.path[:] = dict.fromkeys([*first, *sys.path])
    importlib.invalidate_caches()
    os.environ.update(environment)


def _reseed(*, everything: bool) -> None:
    """Python reseeds `random` by itself."""
    workload().reseed()
    if everything and (numpy_random := sys.modules.get("numpy.random")):
        numpy_random.seed()
    if everything and (sympy_random := sys.modules.get("sympy.core.random")):  # `torch._dynamo` imports it.
        sympy_random.seed()
    if everything and (fingerprints := getattr(sys.modules.get("datasets.fingerprint"), "fingerprint_rng", None)):
        fingerprints.seed()
    if everything and (torch := sys.modules.get("torch")):
        torch.default_generator.seed()
