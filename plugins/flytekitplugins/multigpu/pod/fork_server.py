"""Imports the heavy libraries once, and forks processes that need not. Runs no user code and no torch operation."""

from __future__ import annotations

import contextlib
import gc
import importlib
import os
import signal
import socket
import sys
import threading
import time
from dataclasses import dataclass

from .. import child, wire

_FDS_PER_PROCESS = 3


@dataclass(frozen=True)
class Preload(wire.Message):
    modules: tuple[str, ...]


@dataclass(frozen=True)
class Preloaded(wire.Message):
    packages: tuple[str, ...]
    """Every top-level name that is now imported, which a fork can no longer take from anywhere else."""
    unsafe: str = ""
    """Why forking would be unsafe, if it would."""


@dataclass(frozen=True)
class Fork(wire.Message):
    """Followed by one byte that carries the new process's stdout, stderr and channel."""

    entry: str
    title: str
    environment: dict[str, str]


@dataclass(frozen=True)
class Forked(wire.Message):
    pid: int


def main(channel: child.Channel) -> None:
    channel.send(_preload(channel.receive(Preload).modules))
    agent = os.getppid()
    while request := _next_request(channel.socket):
        fork, fds = request
        if _fork_twice(channel):
            _become(fork, fds, channel, agent)
            return  # The new process ends as any Python program does, exit handlers and all.
        for fd in fds:
            os.close(fd)


def _preload(modules: tuple[str, ...]) -> Preloaded:
    gc.disable()  # Imports make almost no garbage, and looking for it takes a fifth of their time.
    for name in modules:
        # The process that really needs the module will meet the same error, and report it.
        with contextlib.suppress(Exception):
            importlib.import_module(name)
    gc.freeze()  # Or each fork's collector would write to, and so copy, every shared page.
    gc.enable()
    unsafe = ""
    if threads := [thread.name for thread in threading.enumerate() if thread is not threading.main_thread()]:
        unsafe = f"an import started a thread ({', '.join(threads)})"
    if "torch" in sys.modules and sys.modules["torch"].cuda.is_initialized():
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


def _become(fork: Fork, fds: list[int], server_channel: child.Channel, agent: int) -> None:
    os.setsid()
    server_channel.socket.detach()
    for target, fd in enumerate(fds, start=1):
        os.dup2(fd, target)
        os.close(fd)
    patience = time.monotonic() + 10
    while os.getppid() != agent:  # A death signal set now would fire when the process in between exits.
        if time.monotonic() > patience:
            os.kill(os.getpid(), signal.SIGKILL)
        time.sleep(0.001)
    _apply(fork.environment)
    _reseed()
    child.run(fork.entry, fork.title)


def _apply(environment: dict[str, str]) -> None:
    if environment.get("PYTHONPATH", "") not in ("", os.environ.get("PYTHONPATH")):
        first = [os.path.abspath(entry) for entry in environment["PYTHONPATH"].split(os.pathsep)]
        sys.path[:] = dict.fromkeys([*first, *sys.path])
    importlib.invalidate_caches()
    os.environ.update(environment)


def _reseed() -> None:
    """Python reseeds `random` by itself. Unless flytekit's is reseeded, ranks overwrite each other's files."""
    if flytekit_random := sys.modules.get("flytekit.interfaces.random"):
        flytekit_random.random.seed()
    if numpy_random := sys.modules.get("numpy.random"):
        numpy_random.seed()
    if torch := sys.modules.get("torch"):
        torch.default_generator.seed()
