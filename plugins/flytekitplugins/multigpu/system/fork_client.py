"""The agent's end of a fork server."""

from __future__ import annotations

import asyncio
import socket

from ..protocol import wire
from .fork_server import Fork, Forked, Preloaded
from .logs import log
from .processes import Process, ProcessTree


class ForkClient:
    def __init__(self, tree: ProcessTree, connection: socket.socket) -> None:
        self._tree = tree
        self._connection = connection
        connection.setblocking(False)

    async def prepare(self, request: wire.Message | None = None) -> Preloaded:
        """Returns when the server is ready, or known to be of no use."""
        try:
            if request:
                await self._send(request)
            return wire.decode_as(Preloaded, await self._read_line())
        except (OSError, wire.BadMessage):
            return Preloaded((), unsafe="the fork server died while it was importing")

    async def fork(self, request: Fork, fds: list[int], lasting: bool) -> Process | None:
        """None if the server is gone."""
        exchange = asyncio.ensure_future(self._ask(request, fds, lasting))
        try:
            return await asyncio.shield(exchange)
        except asyncio.CancelledError:
            await exchange  # Abandoned halfway, it would leave a process that a sweep could miss.
            raise

    async def close(self) -> None:
        """The server then exits."""
        async with self._tree.adopting:
            self._connection.close()

    async def _ask(self, request: Fork, fds: list[int], lasting: bool) -> Process | None:
        async with self._tree.adopting:
            if self._connection.fileno() < 0:
                return None
            self._tree.expect_adoption()
            try:
                await self._send(request)
                socket.send_fds(self._connection, [b"."], fds)
                answer = wire.decode_as(Forked, await self._read_line())
            except (OSError, wire.BadMessage):
                log.warning("The fork server has died. Ranks will start afresh, which is slower.")
                self._connection.close()
                return None
            return self._tree.adopt(answer.pid, lasting=lasting)

    async def _send(self, message: wire.Message) -> None:
        await asyncio.get_running_loop().sock_sendall(self._connection, wire.encode(message))

    async def _read_line(self) -> bytes:
        line, loop = b"", asyncio.get_running_loop()
        while not line.endswith(b"\n") and (data := await loop.sock_recv(self._connection, 65536)):
            line += data
        return line
