"""The agent's side of blob I/O: every operation has a deadline."""

from __future__ import annotations

import asyncio
import itertools

from ..checkpoints.core.attempts import Attempt
from ..settings.values import format_duration
from ..storage.errors import Unavailable
from ..storage.outage import ANSWER_TIMEOUT, Outage
from ..system.logs import ProcessLog
from ..system.spawner import ChildProcess, Spawner
from . import storage_worker
from .storage_worker import Operation, StorageBegan, StorageReply, StorageRequest

OPERATION_TIMEOUT = 60.0
_IMPORT_TIMEOUT = 600.0


class Storage:
    def __init__(self, spawner: Spawner, attempt: Attempt | None = None) -> None:
        self._attempt = attempt
        self._spawner = spawner
        self._worker: ChildProcess | None = None
        self._starting = asyncio.Lock()
        self._listener: asyncio.Task[None] | None = None
        self._ids = itertools.count()
        self._began: dict[int, asyncio.Future[None]] = {}
        self._answers: dict[int, asyncio.Future[StorageReply]] = {}

    async def call(
        self,
        operation: Operation,
        uri: str,
        text: str = "",
        *,
        timeout: float = OPERATION_TIMEOUT,
        outage: Outage | None = None,
    ) -> str | None:
        """Raises StoreError, or BundleError from an install. `outage` is told if the answer is slow to come."""
        worker, loop = await self._running_worker(), asyncio.get_running_loop()
        request = StorageRequest(next(self._ids), operation, uri, text, self._attempt)
        self._began[request.id] = began = loop.create_future()
        self._answers[request.id] = answer = loop.create_future()
        worker.link.send(request)
        try:
            # The time that the process takes to import its libraries is not the store's.
            await asyncio.wait([began, answer], timeout=_IMPORT_TIMEOUT, return_when=asyncio.FIRST_COMPLETED)
            first_wait = min(timeout, 2 * ANSWER_TIMEOUT)
            await asyncio.wait([answer], timeout=first_wait)
            if outage and not answer.done():
                outage.announce(_silence(first_wait))
            await asyncio.wait([answer], timeout=timeout - first_wait)
        finally:
            del self._began[request.id], self._answers[request.id]
        if not answer.done():
            raise Unavailable(_silence(timeout))
        reply: StorageReply = answer.result()
        return reply.result()

    async def _running_worker(self) -> ChildProcess:
        async with self._starting:
            if self._worker is None:
                # Fresh, so that it does not wait for the fork server's imports.
                self._worker = await self._spawner.start(
                    storage_worker.__name__, "storage", ProcessLog("multigpu"), fresh=True, lasting=True
                )
                self._listener = asyncio.create_task(self._listen(self._worker))
            return self._worker

    async def _listen(self, worker: ChildProcess) -> None:
        async for reply in worker.link:
            if isinstance(reply, StorageBegan) and reply.id in self._began:
                self._began[reply.id].set_result(None)
            elif isinstance(reply, StorageReply):
                self._answer(reply)
        self._worker = None
        worker.link.close()
        for id in self._answers:
            self._answer(StorageReply.of_error(id, Unavailable("the process that talks to the blob store died")))

    def _answer(self, reply: StorageReply) -> None:
        if (answer := self._answers.get(reply.id)) and not answer.done():
            answer.set_result(reply)


def _silence(seconds: float) -> str:
    return f"it has not answered within {format_duration(seconds)}"
