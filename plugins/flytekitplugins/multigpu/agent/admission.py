"""The lead's end of a new connection, until the peer has shown that it can read the attempt's token."""

from __future__ import annotations

import asyncio
import contextlib
import socket
from collections.abc import Callable

from ..protocol import wire
from ..protocol.messages import Hello, Welcome
from ..system import network
from ..system.link import Link

HANDSHAKE_TIMEOUT = 30.0
MAX_HELLO_BYTES = 4096


async def accept(listener: socket.socket, on_connection: Callable[[socket.socket], object]) -> None:
    """Not asyncio's server, which reads from a connection before it is known who that is."""
    listener.listen(4096)
    listener.setblocking(False)
    with listener:
        while True:
            try:
                peer, _ = await asyncio.get_running_loop().sock_accept(listener)
            except OSError:  # Such as no descriptor to spare, until strangers' time is up.
                await asyncio.sleep(0.1)
            else:
                on_connection(peer)


async def admit(peer: socket.socket, token: str) -> tuple[Hello, Link] | None:
    """Closes a connection that it does not admit."""
    with contextlib.ExitStack() as on_refusal, contextlib.suppress(asyncio.TimeoutError, OSError, wire.BadMessage):
        on_refusal.enter_context(peer)
        hello = wire.decode_as(Hello, await asyncio.wait_for(_first_line(peer), HANDSHAKE_TIMEOUT))
        if network.proves(hello.proof, token, "pod", hello.incarnation):
            peer.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            link = await Link.over(peer)
            on_refusal.pop_all()
            link.send(Welcome(network.proof(token, "lead", hello.incarnation)))
            return hello, link
    return None


async def _first_line(peer: socket.socket) -> bytes:
    """A pod sends nothing more until it is welcomed."""
    line = b""
    while not line.endswith(b"\n") and len(line) < MAX_HELLO_BYTES:
        if not (data := await asyncio.get_running_loop().sock_recv(peer, MAX_HELLO_BYTES - len(line))):
            break
        line += data
    return line
