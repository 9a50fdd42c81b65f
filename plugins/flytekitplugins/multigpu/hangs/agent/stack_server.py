"""The socket at which `flyte-multigpu stacks` asks. It lies in the agent's private directory."""

from __future__ import annotations

import asyncio
import contextlib
import socket

from ...agent.context import Pod
from ...system.link import Link
from ...system.logs import log
from ..core import stack_socket
from ..core.reports import Overview, OverviewWanted
from ..core.watch import SHORT_REPLY_TIMEOUT

_OVERVIEW_TIMEOUT = SHORT_REPLY_TIMEOUT + 5


class StackServer:
    def __init__(self, pod: Pod) -> None:
        self._pod = pod
        self._server: asyncio.Server | None = None
        self._askers: set[asyncio.Future[Overview]] = set()

    async def open(self) -> None:
        listener = socket.socket(socket.AF_UNIX)
        try:
            with stack_socket.of(self._pod.directory) as address:
                listener.bind(address)
            self._server = await asyncio.start_unix_server(self._on_connection, sock=listener)
        except OSError as error:
            listener.close()
            log.warning(f"`flyte-multigpu stacks` will not work in this pod: {error}")

    def answer(self, overview: Overview) -> None:
        for asker in self._askers:
            if not asker.done():
                asker.set_result(overview)

    def _on_connection(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._pod.background(self._serve(Link(reader, writer)))

    async def _serve(self, link: Link) -> None:
        asker: asyncio.Future[Overview] = asyncio.get_running_loop().create_future()
        self._askers.add(asker)
        self._pod.send(OverviewWanted())
        try:
            link.send(await asyncio.wait_for(asker, _OVERVIEW_TIMEOUT))
        except asyncio.TimeoutError:
            state = f"Pod {self._pod.identity.name}: {self._pod.step}."
            link.send(Overview(f"The job's ranks are not running, or are being stopped. {state}"))
        finally:
            self._askers.discard(asker)
            with contextlib.suppress(OSError):
                link.close()
