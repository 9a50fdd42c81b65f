"""The agent's side of blob I/O: every operation has a deadline."""

from __future__ import annotations

import asyncio
import itertools

from ..settings.values import format_duration
from . import storage_worker
from .logs import ProcessLog
from .spawner import Spawner, Worker
from .storage_worker import StorageReply, StorageRequest

OPERATION_LIMIT = 60.0


class StorageError(Exception):
    def __init__(self, message: str, *, recoverable: bool = True) -> None:
        super().__init__(message)
        self.recoverable = recoverable


class Storage:
    def __init__(self, spawner: Spawner) -> None:
        self._spawner = spawner
        self._worker: Worker | None = None
        self._starting = asyncio.Lock()
        self._listener: asyncio.Task[None] | None = None
        self._ids = itertools.count()
        self._waiting: dict[int, asyncio.Future[StorageReply]] = {}

    async def call(self, operation: str, uri: str, text: str = "", *, limit: float = OPERATION_LIMIT) -> str | None:
        """Raises StorageError."""
        worker = await self._running_worker()
        request = StorageRequest(next(self._ids), operation, uri, text)
        self._waiting[request.id] = answer = asyncio.get_running_loop().create_future()
        worker.link.send(request)
        try:
            await asyncio.wait([answer], timeout=limit)
        finally:
            del self._waiting[request.id]
        if not answer.done():
            raise StorageError(f"the blob store did not answer within {format_duration(limit)}")
        reply: StorageReply = answer.result()
        if reply.error is not None:
            raise StorageError(reply.error, recoverable=reply.recoverable)
        return reply.text

    async def _running_worker(self) -> Worker:
        async with self._starting:
            if self._worker is None:
                # Fresh, so that it does not wait for the fork server's imports.
                self._worker = await self._spawner.start(
                    storage_worker.__name__, "storage", ProcessLog("multigpu"), fresh=True, lasting=True
                )
                self._listener = asyncio.create_task(self._listen(self._worker))
            return self._worker

    async def _listen(self, worker: Worker) -> None:
        async for reply in worker.link:
            if isinstance(reply, StorageReply):
                self._answer(reply)
        self._worker = None
        worker.link.close()
        for id in self._waiting:
            self._answer(StorageReply(id, error="the process that talks to the blob store died"))

    def _answer(self, reply: StorageReply) -> None:
        if (waiting := self._waiting.get(reply.id)) and not waiting.done():
            waiting.set_result(reply)
