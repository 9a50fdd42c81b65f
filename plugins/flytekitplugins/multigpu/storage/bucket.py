"""What S3, GCS and Azure share: requests on fsspec's event loop, and objects that move in parts.

fsspec's file system supplies the connection and the credentials. Its own methods are not used, since they cache
listings, read some names as patterns or versions, hold whole parts in memory, and retry for minutes.
"""

from __future__ import annotations

import abc
import asyncio
import concurrent.futures
import contextlib
import functools
import threading
from collections.abc import Awaitable, Callable, Coroutine, Sequence
from typing import Any, TypeVar

from ..settings.values import format_duration
from .errors import Changed, StoreError, Unavailable, classify
from .store import Store
from .transfer import MIB, Part, Transfer

T = TypeVar("T")

SILENCE_TIMEOUT = 60.0
CONNECT_TIMEOUT = 5.0
PARTS_PER_PROCESS = 32
_PARTS_PER_TRANSFER = 10
_REQUEST_TIMEOUT = 300.0
_ABORT_TIMEOUT = 3.0
_REPORT_INTERVAL = 0.05
# So that one failed request does not undo a long transfer.
_PART_PAUSES = (0.1, 0.5, 2.0)


class Bucket(Store):
    part_size = 32 * MIB
    download_part_size = part_size

    def __init__(self, filesystem: Any) -> None:
        self.filesystem = filesystem

    @abc.abstractmethod
    async def size_and_version(self, uri: str) -> tuple[int, str]: ...

    @abc.abstractmethod
    async def receive(self, uri: str, version: str, part: Part) -> None: ...

    def download(self, uri: str, transfer: Transfer) -> None:
        async def receive(part: Part) -> None:
            await self.receive(uri, version, part)
            part.check_received()

        size, version = self.step(lambda: self.size_and_version(uri))
        transfer.open_to_write(size)
        try:
            self.move(transfer, transfer.parts(self.download_part_size), receive)
        except Changed:
            raise Unavailable("the object was replaced during its download") from None

    def request(self, request: Awaitable[T], timeout: float = _REQUEST_TIMEOUT) -> T:
        return self._wait(asyncio.wait_for(request, timeout))

    def step(self, request: Callable[[], Awaitable[T]]) -> T:
        """A request that begins or ends a transfer."""
        return self.request(_with_retries(request))

    def abort(self, request: Awaitable[object]) -> None:
        with contextlib.suppress(StoreError):
            self.request(request, _ABORT_TIMEOUT)

    def move(self, transfer: Transfer, parts: Sequence[Part], move: Callable[[Part], Awaitable[T]]) -> list[T]:
        """Runs `move` on the parts, several at once, and reports progress in this thread."""
        try:
            return self._wait(_move_all(transfer, parts, move), transfer.report)
        except StoreError:
            if transfer.fault:
                raise transfer.fault from None
            raise

    def _wait(self, work: Coroutine[Any, Any, T], meanwhile: Callable[[], None] = lambda: None) -> T:
        """Whatever interrupts the wait also ends the work."""
        ended = threading.Event()

        async def run() -> T:
            try:
                return await work
            finally:
                ended.set()

        future = asyncio.run_coroutine_threadsafe(run(), self.filesystem.loop)
        try:
            while concurrent.futures.wait([future], _REPORT_INTERVAL).not_done:
                meanwhile()
        except BaseException:
            future.cancel()
            ended.wait(_ABORT_TIMEOUT)
            raise
        if error := future.exception():
            raise classify(error) from None
        meanwhile()
        return future.result()


def split(uri: str) -> tuple[str, str]:
    """The bucket and the key."""
    bucket, _, key = uri.partition("://")[2].partition("/")
    return bucket, key


def split_prefix(prefix: str) -> tuple[str, str]:
    return split(prefix.rstrip("/") + "/")


@functools.cache
def _process_slots(loop: asyncio.AbstractEventLoop) -> asyncio.Semaphore:
    return asyncio.Semaphore(PARTS_PER_PROCESS)


async def _move_all(transfer: Transfer, parts: Sequence[Part], move: Callable[[Part], Awaitable[T]]) -> list[T]:
    results: dict[int, T] = {}
    waiting = iter(parts)

    async def from_the_start(part: Part) -> T:
        if transfer.fault:
            raise transfer.fault
        part.seek(0)
        return await move(part)

    async def work() -> None:
        for part in waiting:
            async with _process_slots(asyncio.get_running_loop()):
                tries = _with_retries(functools.partial(from_the_start, part))
                results[part.number] = await _while_it_moves(part, tries)

    workers = [asyncio.ensure_future(work()) for _ in parts[:_PARTS_PER_TRANSFER]]
    try:
        await asyncio.gather(*workers)
    finally:
        await _cancel(workers)
    return [results[part.number] for part in parts]


async def _with_retries(request: Callable[[], Awaitable[T]]) -> T:
    for pause in _PART_PAUSES:
        try:
            return await request()
        except Exception as error:
            if not isinstance(classify(error), Unavailable):
                raise
        await asyncio.sleep(pause)
    return await request()


async def _while_it_moves(part: Part, work: Awaitable[T]) -> T:
    """The libraries set no limit on a store that stops taking bytes."""
    task, position = asyncio.ensure_future(work), -1
    try:
        while position != part.position:
            position = part.position
            if (await asyncio.wait([task], timeout=SILENCE_TIMEOUT))[0]:
                return task.result()
        raise Unavailable(f"no byte has moved for {format_duration(SILENCE_TIMEOUT)}")
    finally:
        await _cancel([task])


async def _cancel(tasks: Sequence[asyncio.Future[Any]]) -> None:
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)
