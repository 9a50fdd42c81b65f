"""The attempt's records in the blob store: where the lead is, what waiting pods are stuck on, and the verdict."""

from __future__ import annotations

import asyncio
import json
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import TypeVar

from .. import wire
from ..gang.messages import Verdict
from ..storage import blobs
from .logs import log
from .storage import Storage, StorageError

T = TypeVar("T")
M = TypeVar("M", bound=wire.Message)

# The name holds the format's version.
DIRECTORY = "_multigpu-v1"
OUTAGE_PATIENCE = 600.0


@dataclass(frozen=True)
class LeadRecord(wire.Message):
    name: str
    incarnation: str
    token: str
    port: int
    addresses: tuple[str, ...]
    network: str
    beat: int = 0


class Ledger:
    def __init__(self, storage: Storage, output_prefix: str, *, shared: bool) -> None:
        """A pod that is alone has no rival for the verdict, and keeps no records."""
        self._storage = storage
        self._output_prefix = output_prefix
        self._shared = shared

    def uri(self, *names: str) -> str:
        return blobs.join(self._output_prefix, DIRECTORY, *names)

    async def lead(self) -> LeadRecord | None:
        return _parse(LeadRecord, await self._storage.call("read", self.uri("lead.json")))

    async def claim_lead(self, record: LeadRecord) -> bool:
        """False if the attempt has had a lead before."""
        return await self._create("lead.json", record) == record

    async def renew_lead(self, record: LeadRecord) -> None:
        await self._storage.call("write", self.uri("lead.json"), wire.encode(record).decode())

    async def leave_note(self, index: int, step: str) -> None:
        await self._storage.call("write", self.uri("waiting", str(index)), step)

    async def notes(self) -> dict[int, str]:
        notes = json.loads(await self._storage.call("read_all", self.uri("waiting")) or "{}")
        return {int(name): step[:500] for name, step in notes.items() if name.isdecimal()}

    async def verdict(self) -> Verdict | None:
        return _parse(Verdict, await self._storage.call("read", self.uri("verdict.json")))

    async def settle(self, proposal: Verdict) -> Verdict:
        """Makes `proposal` the verdict unless there is one, and gives Flyte the file for whichever stands."""
        verdict = await self._create("verdict.json", proposal) if self._shared else proposal
        text = wire.encode(verdict).decode()
        await _persistently(lambda: self._storage.call("publish", self._output_prefix, text))
        return verdict

    async def _create(self, name: str, record: M) -> M:
        text = await _persistently(lambda: self._storage.call("create", self.uri(name), wire.encode(record).decode()))
        return _parse(type(record), text) or record


def _parse(kind: type[T], text: str | None) -> T | None:
    try:
        return None if text is None else wire.decode_as(kind, text.encode())
    except wire.BadMessage as error:
        raise StorageError(f"the attempt's {kind.__name__} is damaged: {error}") from error


async def _persistently(operation: Callable[[], Awaitable[T]]) -> T:
    """Rides out an outage, since hours of training may hang on this one write."""
    deadline, delay = time.monotonic() + OUTAGE_PATIENCE, 0.25
    while True:
        try:
            return await operation()
        except StorageError as error:
            if time.monotonic() > deadline:
                raise
            log.warning(f"Cannot write to the blob store, and will try again: {error}")
        await asyncio.sleep(delay)
        delay = min(2 * delay, 30)
