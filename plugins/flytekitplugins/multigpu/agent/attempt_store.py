"""The attempt's records in the blob store: where the lead is, what waiting pods are stuck on, and the verdict."""

from __future__ import annotations

import json
from dataclasses import dataclass
from typing import TypeVar

from ..coordinator.lease import CLAIM_TIMEOUT
from ..protocol import wire
from ..protocol.messages import Verdict
from ..storage import blobs
from ..storage.errors import StoreError
from ..storage.outage import ANSWER_TIMEOUT, OUTAGE_TIMEOUT, Outage, ride_out_async
from .storage_client import OPERATION_TIMEOUT, Storage
from .storage_worker import Operation

T = TypeVar("T")

# The name holds the format's version.
DIRECTORY = "_multigpu-v1"


@dataclass(frozen=True)
class LeadRecord(wire.Message):
    name: str
    incarnation: str
    token: str
    port: int
    addresses: tuple[str, ...]
    network: str
    beat: int = 0


class AttemptStore:
    """Every method raises StoreError. `claim_lead`, `settle` and `publish` first wait out an outage."""

    def __init__(self, storage: Storage, output_prefix: str, node_lost: float) -> None:
        self._storage = storage
        self._output_prefix = output_prefix
        self._timeout = max(ANSWER_TIMEOUT, node_lost / 3)

    def uri(self, *names: str) -> str:
        return blobs.join(self._output_prefix, DIRECTORY, *names)

    async def lead(self) -> LeadRecord | None:
        return _parse(LeadRecord, await self._storage.call("read", self.uri("lead.json"), timeout=self._timeout))

    async def claim_lead(self, record: LeadRecord) -> bool:
        """False if the attempt has had a lead before."""
        purpose, uri = "tell the other pods where the lead is", self.uri("lead.json")
        return _parse(LeadRecord, await self._insist(purpose, "create", uri, record, CLAIM_TIMEOUT)) == record

    async def renew_lead(self, record: LeadRecord) -> None:
        await self._storage.call("write", self.uri("lead.json"), _text(record), timeout=self._timeout)

    async def leave_note(self, index: int, step: str) -> None:
        await self._storage.call("write", self.uri("waiting", str(index)), step, timeout=self._timeout)

    async def notes(self) -> dict[int, str]:
        notes = json.loads(await self._storage.call("read_all", self.uri("waiting")) or "{}")
        return {int(name): step[:500] for name, step in notes.items() if name.isdecimal() and step}

    async def verdict(self) -> Verdict | None:
        return _parse(Verdict, await self._storage.call("read", self.uri("verdict.json"), timeout=self._timeout))

    async def propose(self, proposal: Verdict) -> Verdict:
        """Returns the verdict that stands. One try, for a proposal that an outage would make stale."""
        stored = await self._storage.call("create", self.uri("verdict.json"), _text(proposal))
        return _parse(Verdict, stored) or proposal

    async def settle(self, proposal: Verdict) -> Verdict:
        """Makes `proposal` the verdict unless there is one, and gives Flyte the file for whichever stands."""
        stored = await self._insist("store the verdict", "create", self.uri("verdict.json"), proposal)
        verdict = _parse(Verdict, stored) or proposal
        await self.publish(verdict)
        return verdict

    async def publish(self, verdict: Verdict) -> None:
        await self._insist("give Flyte the task's result", "publish", self._output_prefix, verdict)

    async def _insist(
        self, purpose: str, operation: Operation, uri: str, record: wire.Message, timeout: float = OPERATION_TIMEOUT
    ) -> str | None:
        # Weeks of training may hang on this one write, so even a refusal gets the time to pass.
        outage = Outage(purpose, refusal_timeout=OUTAGE_TIMEOUT)
        return await ride_out_async(
            lambda: self._storage.call(operation, uri, _text(record), timeout=timeout, outage=outage), outage
        )


def _text(record: wire.Message) -> str:
    return wire.encode(record).decode()


def _parse(kind: type[T], text: str | None) -> T | None:
    try:
        return None if text is None else wire.decode_as(kind, text.encode())
    except wire.BadMessage as error:
        raise StoreError(f"the attempt's {kind.__name__} is damaged: {error}") from error
