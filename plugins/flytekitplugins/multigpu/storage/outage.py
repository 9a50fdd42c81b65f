"""Waiting for a blob store that is down."""

from __future__ import annotations

import contextlib
import functools
import logging
import math
import random
import threading
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import AbstractContextManager
from typing import TypeVar

from ..settings.timeouts import ResolvedTimeouts
from ..settings.values import format_duration
from . import blobs
from .errors import Refused, StoreError, Unavailable

T = TypeVar("T")

# Ten minutes, and time for the requests and pauses that are under way when the store comes back.
OUTAGE_TIMEOUT = 720.0
# A pod's credentials can lag its start by seconds.
REFUSAL_TIMEOUT = 10.0
# A store that takes longer over a small request counts as down.
ANSWER_TIMEOUT = 5.0
_LONGEST_PAUSE = 5.0
_NOTICE_INTERVAL = 60.0

log = logging.getLogger("flytekitplugins.multigpu")


def pauses(first: float = 0.25, longest: float = _LONGEST_PAUSE) -> Iterator[float]:
    """Seconds to wait between tries: doubling, and uneven so that pods do not all come back at once."""
    jitter = random.SystemRandom()  # The shared generator's state belongs to the user's code.
    while True:
        yield first * jitter.uniform(0.75, 1.0)
        first = min(2 * first, longest)


class Outage:
    """One piece of work's wait for the store: how long it has lasted, and what the log has been told."""

    def __init__(
        self,
        purpose: str,
        timeout: float = OUTAGE_TIMEOUT,
        refusal_timeout: float = REFUSAL_TIMEOUT,
        timeouts: ResolvedTimeouts | None = None,
    ) -> None:
        """`purpose` completes "Waiting for the blob store, to …". Silence is noticed well within `timeouts`."""
        self.answer_timeout = min(ANSWER_TIMEOUT, timeouts.hang / 4, timeouts.idle / 4) if timeouts else ANSWER_TIMEOUT
        self._purpose = purpose
        self._timeout = timeout
        self._refusal_timeout = refusal_timeout
        self._pauses = pauses()
        self._began = self._refused_since = math.inf
        self._next_notice = 0.0

    def progressed(self, *_: object) -> None:
        """Bytes have moved, so a later failure is a new outage."""
        self._began = self._refused_since = math.inf

    def pause_after(self, error: StoreError) -> float:
        """Seconds until the next try. Raises `error` if no try would help, or once the time is up."""
        now = time.monotonic()
        self._began = min(self._began, now)
        self._refused_since = min(self._refused_since, now) if isinstance(error, Refused) else math.inf
        is_over = now - self._began >= self._timeout or now - self._refused_since >= self._refusal_timeout
        if is_over or not isinstance(error, Refused | Unavailable):
            raise error
        self.announce(str(error))
        return next(self._pauses)

    def announce(self, reason: str) -> None:
        if (now := time.monotonic()) >= self._next_notice:
            self._next_notice = now + _NOTICE_INTERVAL
            log.warning(f"Waiting for the blob store, to {self._purpose}: {reason}")

    def end(self) -> None:
        if self._next_notice:
            self._next_notice = 0.0
            log.info("The blob store answers again.")


def ride_out(
    operation: Callable[[], T],
    outage: Outage,
    uri: str,
    waiting: Callable[[], AbstractContextManager[object]] = contextlib.nullcontext,
) -> T:
    """Repeats `operation` while it raises a StoreError that may pass, and then raises that error.

    `uri` is any address in the store. `waiting` is entered for as long as the store is known to be down.
    """
    with _pausing(outage, uri, waiting) as pause_after:
        while True:
            try:
                return operation()
            except StoreError as error:
                time.sleep(pause_after(error))


async def ride_out_async(
    operation: Callable[[], Awaitable[T]],
    outage: Outage,
    uri: str | None = None,
    waiting: Callable[[], AbstractContextManager[object]] = contextlib.nullcontext,
) -> T:
    """As `ride_out`. The agent gives no `uri`: its requests have deadlines, and it must not load a store's library."""
    import asyncio  # Slow to import, and a bundle's installation has no use for it.

    with _pausing(outage, uri, waiting) as pause_after:
        while True:
            try:
                return await operation()
            except StoreError as error:
                await asyncio.sleep(pause_after(error))


@contextlib.contextmanager
def _pausing(
    outage: Outage, uri: str | None, waiting: Callable[[], AbstractContextManager[object]]
) -> Iterator[Callable[[StoreError], float]]:
    with contextlib.ExitStack() as stack:
        begin_waiting = functools.cache(lambda: stack.enter_context(waiting()))

        def pause_after(error: StoreError) -> float:
            pause = outage.pause_after(error)
            begin_waiting()
            return pause

        if uri:
            stack.enter_context(_watching_for_silence(outage, uri, waiting))
        yield pause_after
    outage.end()


@contextlib.contextmanager
def _watching_for_silence(
    outage: Outage, uri: str, waiting: Callable[[], AbstractContextManager[object]]
) -> Iterator[None]:
    """A library that gets no answer says nothing for minutes. A small request tells that from a long transfer."""
    ended = threading.Event()

    def ask(answered: threading.Event) -> None:
        for pause in pauses():
            try:
                blobs.read(f"{uri.rstrip('/')}._multigpu-absent")
            except Unavailable:
                if not ended.wait(pause):
                    continue
            except StoreError:
                pass
            return answered.set()

    def watch() -> None:
        while not ended.wait(outage.answer_timeout):
            threading.Thread(target=ask, args=[answered := threading.Event()], daemon=True).start()
            if not answered.wait(outage.answer_timeout):
                with waiting():
                    while not (ended.is_set() or answered.is_set()):
                        outage.announce(f"it has not answered within {format_duration(outage.answer_timeout)}")
                        ended.wait(0.2)

    threading.Thread(target=watch, name="multigpu-store-watch", daemon=True).start()
    try:
        yield
    finally:
        ended.set()
