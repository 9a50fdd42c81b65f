"""A pod's part in the checks across pods."""

from __future__ import annotations

import asyncio
import contextlib
import os
from collections.abc import Coroutine
from dataclasses import replace
from typing import Any

from ...agent.context import Pod
from ...launchers import defaults
from ...protocol.failure import shorten
from ...protocol.messages import Rendezvous, Start
from ...protocol.roster import LOOPBACK
from ...protocol.wire import Message
from ...settings.values import format_duration
from ...system import network
from ...system.logs import ProcessLog
from ...system.spawner import ChildProcess
from ..checks import all_reduce, reachability
from ..core import messages
from ..core.messages import Probed
from .check_runner import Crashed, hear, supervised

_MAX_ERROR_CHARACTERS = 600


class Probing:
    """In the agent: listens, dials and all-reduces as the lead's PeerChecks asks."""

    def __init__(self, pod: Pod) -> None:
        self._pod = pod
        self._tasks: list[asyncio.Task[None]] = []
        self._ending: list[asyncio.Task[None]] = []
        self._run_request: asyncio.Future[messages.RunAllReduce] | None = None

    def handle(self, message: Message) -> None:
        if isinstance(message, messages.Listen | messages.PrepareAllReduce | messages.StopProbing | Start):
            for task in self._tasks:
                task.cancel()
            self._ending = [task for task in (*self._ending, *self._tasks) if not task.done()]
            self._tasks.clear()
        if isinstance(message, messages.Listen):
            self._begin(message.id, self._listen(message))
        elif isinstance(message, messages.Dial):
            self._begin(message.id, self._dial(message))
        elif isinstance(message, messages.PrepareAllReduce):
            self._run_request = asyncio.get_running_loop().create_future()
            self._begin(message.id, self._all_reduce(message, self._run_request))
        elif isinstance(message, messages.RunAllReduce) and self._run_request and not self._run_request.done():
            self._run_request.set_result(message)
        elif isinstance(message, messages.StopProbing) and message.id is not None:
            self._begin(message.id, self._confirm_stop(message.id))

    def _begin(self, id: int, work: Coroutine[Any, Any, None]) -> None:
        async def reporting_failure() -> None:
            try:
                await work
            except OSError as error:
                self._pod.send(Probed(id, error=str(error)))

        self._tasks.append(self._pod.background(reporting_failure()))
        self._tasks[-1].add_done_callback(lambda _: work.close())

    async def _earlier_probes_gone(self) -> None:
        if self._ending:
            await asyncio.wait(self._ending)

    async def _confirm_stop(self, id: int) -> None:
        await self._earlier_probes_gone()
        self._pod.send(Probed(id))

    async def _listen(self, request: messages.Listen) -> None:
        with network.listen(loopback_only=request.assignment.address == LOOPBACK) as listener:
            server = await reachability.greet(listener, request.assignment.index)
            with contextlib.closing(server):
                self._pod.send(Probed(request.id, port=listener.getsockname()[1]))
                await asyncio.Event().wait()

    async def _dial(self, request: messages.Dial) -> None:
        self._pod.send(Probed(request.id, unreachable=await reachability.unreachable(request)))

    async def _all_reduce(
        self, request: messages.PrepareAllReduce, run_request: asyncio.Future[messages.RunAllReduce]
    ) -> None:
        await self._earlier_probes_gone()
        as_a_round = Start(0, request.assignment, request.rank, 2, 2, Rendezvous())
        environment = defaults.interfaces(as_a_round, os.environ, "GLOO_SOCKET_IFNAME")
        output = ProcessLog(f"check {messages.ALL_REDUCE}", quiet=True)
        process = await self._pod.spawner.start(all_reduce.__name__, "all-reduce", output, environment, lasting=True)
        async with supervised(process):
            if await self._ask(process, request) and await self._ask(process, await run_request):
                await asyncio.Event().wait()  # The partner may not have finished.

    async def _ask(self, process: ChildProcess, request: messages.PrepareAllReduce | messages.RunAllReduce) -> bool:
        timeout = self._pod.settings.check_timeout
        process.link.send(request)
        try:
            answer = await hear(process, timeout)
        except asyncio.TimeoutError:
            answer = Probed(0, error=f"it did not end within {format_duration(timeout)}")
        except Crashed as crash:
            answer = Probed(0, error=" ".join(str(crash).split()))
        assert isinstance(answer, Probed)
        self._pod.send(replace(answer, id=request.id, error=shorten(answer.error, _MAX_ERROR_CHARACTERS)))
        return not answer.error
