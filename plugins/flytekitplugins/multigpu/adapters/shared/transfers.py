"""Makes the SDK's transfers in a rank wait out an outage of the blob store."""

from __future__ import annotations

import contextlib
from collections.abc import Awaitable, Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any, TypeVar

from ...rank.raised import chain
from ...sections import slow_section
from ...settings.timeouts import ResolvedTimeouts
from ...storage.errors import StoreError, outage_behind
from ...storage.outage import OUTAGE_TIMEOUT, Outage, ride_out, ride_out_async

T = TypeVar("T")

_STORES = ("s3://", "gs://", "abfs://", "abfss://")


class Transfers:
    def __init__(self, timeouts: ResolvedTimeouts) -> None:
        self._timeouts = timeouts

    def insist(self, purpose: str, uri: str, operation: Callable[[], T]) -> T:
        """For an operation that raises StoreError, or any exception that an outage may be behind."""

        def try_once() -> T:
            with _outages_as_such():
                return operation()

        return ride_out(try_once, Outage(purpose, timeouts=self._timeouts), uri, _waiting)

    async def insist_async(self, purpose: str, uri: str, operation: Callable[[], Awaitable[T]]) -> T:
        async def try_once() -> T:
            with _outages_as_such():
                return await operation()

        if not uri.startswith(_STORES):
            return await operation()
        return await ride_out_async(try_once, Outage(purpose, timeouts=self._timeouts), uri, _waiting)


def _waiting() -> AbstractContextManager[Any]:
    """Other ranks may wait for this one meanwhile, and that is no hang."""
    return slow_section("waiting for the blob store", timeout=2 * OUTAGE_TIMEOUT)


@contextlib.contextmanager
def _outages_as_such() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        was_waited_out = any(isinstance(link, StoreError) for link in chain(error))
        if not was_waited_out and (outage := outage_behind(error)):
            raise outage from error
        raise
