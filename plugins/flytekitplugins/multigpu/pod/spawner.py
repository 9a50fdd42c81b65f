"""Starts the agent's Python processes: forked from the fork server where that is safe, afresh where it is not."""

from __future__ import annotations

import asyncio
import contextlib
import os
import socket
import time
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass

from .. import child, wire
from . import fork_server
from .link import Link
from .logs import STDERR, STDOUT, ProcessLog, log
from .processes import Process, ProcessTree

_READ_AT_START_UP = {"sitecustomize", "usercustomize"}


@dataclass(frozen=True)
class Worker:
    """A process that runs `main(channel)` of one of this package's modules."""

    process: Process
    link: Link
    output: ProcessLog

    async def last_words(self, patience: float = 1.0) -> str:
        """Waits a moment for output that is still in the pipe."""
        deadline = time.monotonic() + patience
        while not self.output.drained and time.monotonic() < deadline:
            await asyncio.sleep(0.002)
        return self.output.tail()


@contextlib.contextmanager
def _descriptors(output: ProcessLog) -> Iterator[tuple[socket.socket, list[int]]]:
    ours, theirs = socket.socketpair()
    fds = [output.pipe(STDOUT), output.pipe(STDERR), theirs.detach()]
    try:
        yield ours, fds
    finally:
        for fd in fds:
            os.close(fd)


class Spawner:
    def __init__(self, tree: ProcessTree, environment: Mapping[str, str]) -> None:
        self._tree = tree
        self.environment = dict(environment)
        """What every process starts with. Fixed once the fork server runs."""
        self._server: socket.socket | None = None
        self._preloaded: frozenset[str] = frozenset()
        self._asking = asyncio.Lock()

    async def warm_up(self, modules: Collection[str]) -> None:
        """Starts the fork server, and returns when it has imported `modules`."""
        if not self._tree.adopts_orphans:
            return
        with _descriptors(ProcessLog("fork server")) as (server, fds):
            self._tree.spawn(child.command(fork_server.__name__, "fork-server"), self.environment, fds, lasting=True)
        server.setblocking(False)
        await asyncio.get_running_loop().sock_sendall(server, wire.encode(fork_server.Preload(tuple(modules))))
        try:
            answer = wire.decode_as(fork_server.Preloaded, await _read_line(server))
        except (OSError, wire.BadMessage):
            answer = fork_server.Preloaded((), unsafe="the fork server died while it imported the libraries")
        if answer.unsafe:
            log.warning(f"Ranks will start afresh, which is slower: {answer.unsafe}.")
            server.close()
        else:
            self._server, self._preloaded = server, frozenset(answer.packages) - {"__main__"}

    def hidden_by_forking(self, packages: Collection[str]) -> set[str]:
        """Those of `packages` that a fork would not load, because it has others of the same name."""
        return set(packages) & (self._preloaded | _READ_AT_START_UP) if self._server else set()

    async def start(
        self,
        entry: str,
        title: str,
        output: ProcessLog,
        environment: Mapping[str, str] | None = None,
        *,
        fresh: bool = False,
        lasting: bool = False,
    ) -> Worker:
        """Runs `main(channel)` of the module `entry`. `environment` adds to the pod's."""
        added = dict(environment or {})
        with _descriptors(output) as (ours, fds):
            process = None if fresh else await self._fork(fork_server.Fork(entry, title, added), fds, lasting)
            if process is None:
                command = child.command(entry, title)
                process = self._tree.spawn(command, {**self.environment, **added}, fds, lasting=lasting)
        return Worker(process, await Link.over(ours), output)

    async def _fork(self, request: fork_server.Fork, fds: list[int], lasting: bool) -> Process | None:
        exchange = asyncio.ensure_future(self._ask_server(request, fds, lasting))
        try:
            return await asyncio.shield(exchange)
        except asyncio.CancelledError:
            await exchange  # Abandoned halfway, it would leave a process that a sweep could miss.
            raise

    async def _ask_server(self, request: fork_server.Fork, fds: list[int], lasting: bool) -> Process | None:
        async with self._asking:
            if self._server is None:
                return None
            self._tree.expect_adoption()
            try:
                await asyncio.get_running_loop().sock_sendall(self._server, wire.encode(request))
                socket.send_fds(self._server, [b"."], fds)
                answer = wire.decode_as(fork_server.Forked, await _read_line(self._server))
            except (OSError, wire.BadMessage):
                log.warning("The fork server has died. Ranks will start afresh, which is slower.")
                self._server.close()
                self._server = None
                return None
            return self._tree.adopt(answer.pid, lasting=lasting)


async def _read_line(connection: socket.socket) -> bytes:
    line = b""
    while not line.endswith(b"\n") and (data := await asyncio.get_running_loop().sock_recv(connection, 65536)):
        line += data
    return line
