"""The agent's end of a connection, to another pod or to one of its own processes."""

from __future__ import annotations

import asyncio
import contextlib
import socket
from collections.abc import AsyncIterator

from ..protocol import wire


class Link:
    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader = reader
        self._writer = writer

    @classmethod
    async def over(cls, connection: socket.socket) -> Link:
        return cls(*await asyncio.open_connection(sock=connection, limit=wire.MAX_MESSAGE_BYTES))

    @property
    def own_address(self) -> str:
        return str(self._writer.get_extra_info("sockname")[0])

    def send(self, message: wire.Message) -> None:
        if not self._writer.is_closing():
            self._writer.write(wire.encode(message))

    async def receive(self) -> wire.Message | None:
        """None once the connection has ended. Raises BadMessage for junk, and for a line past the size limit."""
        try:
            line = await self._reader.readline()
        except OSError:
            return None
        except ValueError as error:
            raise wire.BadMessage("the message is too long") from error
        return wire.decode(line) if line.endswith(b"\n") else None

    async def __aiter__(self) -> AsyncIterator[wire.Message]:
        """Skips what it cannot read: a peer of a later release may know more kinds of message."""
        while True:
            try:
                message = await self.receive()
            except wire.BadMessage:
                continue
            if message is None:
                return
            yield message

    def end_input(self) -> None:
        """What has arrived can still be read, and then the connection reads as ended."""
        with contextlib.suppress(OSError):
            self._writer.get_extra_info("socket").shutdown(socket.SHUT_RD)

    def abort(self) -> None:
        """Does not wait for unsent bytes, which a silent peer would never take."""
        self._writer.transport.abort()

    def close(self) -> None:
        self._writer.close()
