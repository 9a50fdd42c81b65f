"""Pods greet each other on fresh ports, as ranks will. Nothing here blocks, so the agent does it itself."""

from __future__ import annotations

import asyncio
import contextlib
import os
import socket

from ...settings.values import format_duration
from ..core.messages import Dial, Peer

# Longer than any packet, so that a link which drops full-sized ones is found too.
_PADDING = bytes(20_000)


def _greeting(index: int) -> bytes:
    return f"flyte-multigpu pod {index}\n".encode() + _PADDING


async def greet(listener: socket.socket, index: int) -> asyncio.Server:
    class Greeter(asyncio.Protocol):
        def connection_made(self, transport: asyncio.BaseTransport) -> None:
            assert isinstance(transport, asyncio.WriteTransport)
            transport.write(_greeting(index))
            transport.close()

    return await asyncio.get_running_loop().create_server(Greeter, sock=listener, backlog=512)


async def unreachable(request: Dial) -> dict[str, str]:
    errors = await asyncio.gather(*(_dial(peer, request.timeout) for peer in request.peers))
    return {str(peer.index): error for peer, error in zip(request.peers, errors, strict=True) if error}


async def _dial(peer: Peer, timeout: float) -> str:
    if not peer.port:
        return "no port was opened"
    try:
        greeted = await asyncio.wait_for(_is_greeted(peer), timeout)
    except asyncio.TimeoutError:
        return f"no answer within {format_duration(timeout)}"
    except asyncio.IncompleteReadError:
        return "the connection was closed"
    except OSError as error:
        return os.strerror(error.errno) if error.errno else str(error)
    return "" if greeted else f"something else answers at {peer.address}"


async def _is_greeted(peer: Peer) -> bool:
    reader, writer = await asyncio.open_connection(peer.address, peer.port)
    with contextlib.closing(writer):
        expected = _greeting(peer.index)
        return await reader.readexactly(len(expected)) == expected
