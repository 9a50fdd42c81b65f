"""The agent's end of a fork server."""

from __future__ import annotations

import asyncio
import contextlib
import os
import socket
from collections.abc import Sequence

from ..protocol import wire
from .fork_server import WAIT, Fork, Forked, Preloaded
from .logs import log
from .processes import Process, ProcessTree


class ForkClient:
    def __init__(self, tree: ProcessTree, connection: socket.socket) -> None:
        self._tree = tree
        self._connection = connection
        self._waiting: list[tuple[Process, socket.socket]] = []
        connection.setblocking(False)

    async def prepare(self, request: wire.Message | None = None) -> Preloaded:
        """Returns when the server is ready, or known to be of no use."""
        try:
            if request:
                await _send(self._connection, request)
            return wire.decode_as(Preloaded, await self._read_line())
        except (OSError, wire.BadMessage):
            return Preloaded((), unsafe="the fork server died while it was importing")

    async def fork(self, request: Fork, fds: list[int], lasting: bool) -> Process | None:
        """None if the server is gone."""
        exchange = asyncio.ensure_future(self._take_or_ask(request, fds, lasting))
        try:
            return await asyncio.shield(exchange)
        except asyncio.CancelledError:
            await exchange  # Abandoned halfway, it would leave a process that a sweep could miss.
            raise

    async def keep_waiting(self, count: int) -> None:
        """Has so many forks ready for later requests. A fork takes the longer, the more the server has loaded."""
        self._dismiss(keep=count)
        while len(self._waiting) < count:
            ours, theirs = socket.socketpair()
            with contextlib.ExitStack() as cleanup, theirs, open(os.devnull, "wb") as nowhere:
                cleanup.enter_context(ours)
                fds = [nowhere.fileno(), nowhere.fileno(), theirs.fileno()]
                process = await self.fork(Fork(WAIT, "", {}), fds, lasting=True)
                if process is None or self._connection.fileno() < 0:
                    return
                ours.setblocking(False)
                self._waiting.append((process, ours))
                cleanup.pop_all()

    async def close(self) -> None:
        """The server then exits."""
        async with self._tree.adopting:
            self._connection.close()
        self._dismiss(keep=0)

    def _dismiss(self, *, keep: int) -> None:
        while len(self._waiting) > keep:
            self._waiting.pop()[1].close()

    async def _take_or_ask(self, request: Fork, fds: list[int], lasting: bool) -> Process | None:
        while self._waiting and request.entry != WAIT:
            process, connection = self._waiting.pop()
            with connection, contextlib.suppress(OSError):  # It may have been killed.
                await _send(connection, request, fds)
                process.lasting = lasting
                return process
        return await self._ask(request, fds, lasting)

    async def _ask(self, request: Fork, fds: list[int], lasting: bool) -> Process | None:
        async with self._tree.adopting:
            if self._connection.fileno() < 0:
                return None
            self._tree.expect_adoption()
            try:
                await _send(self._connection, request, fds)
                answer = wire.decode_as(Forked, await self._read_line())
            except (OSError, wire.BadMessage):
                log.warning("The fork server has died. Ranks will start afresh, which is slower.")
                self._connection.close()
                return None
            return self._tree.adopt(answer.pid, lasting=lasting)

    async def _read_line(self) -> bytes:
        line, loop = b"", asyncio.get_running_loop()
        while not line.endswith(b"\n") and (data := await loop.sock_recv(self._connection, 65536)):
            line += data
        return line


async def _send(connection: socket.socket, message: wire.Message, fds: Sequence[int] = ()) -> None:
    await asyncio.get_running_loop().sock_sendall(connection, wire.encode(message))
    if fds:
        socket.send_fds(connection, [b"."], fds)
