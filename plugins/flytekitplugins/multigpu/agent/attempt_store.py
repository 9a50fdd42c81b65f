"""The attempt's records in the blob store: who leads, what waiting pods are stuck on, and the verdict."""

from __future__ import annotations

import contextlib
import json
from typing import TypeVar

from ..coordinator.election import CLAIM_TIMEOUT
from ..coordinator.record import LeadRecord
from ..coordinator.system_retries import without_system_retry
from ..protocol import wire
from ..protocol.messages import Note, Verdict
from ..storage.errors import StoreError
from ..storage.outage import ANSWER_TIMEOUT, OUTAGE_TIMEOUT, Outage, ride_out_async
from . import record_operations
from .record_operations import LEAD, VERDICT
from .storage_client import OPERATION_TIMEOUT, Storage
from .storage_worker import Operation

T = TypeVar("T")


class AttemptStore:
    """Every method raises StoreError. Those that "insist" first wait out an outage."""

    def __init__(self, storage: Storage, output_prefix: str, node_lost: float, *, holds_retries: bool = False) -> None:
        """`holds_retries` is whether the pods of a system retry come to these same records."""
        self.holds_retries = holds_retries
        self._storage = storage
        self._output_prefix = output_prefix
        self._timeout = max(ANSWER_TIMEOUT, node_lost / 3)

    def uri(self, *names: str) -> str:
        return record_operations.uri(self._output_prefix, *names)

    async def can_fence(self) -> bool:
        """Whether the store can keep a lead that was replaced from writing its record. Insists."""
        answer = await self._insist("find out what it supports", "fences", self.uri(), "", OPERATION_TIMEOUT)
        return bool(json.loads(answer or "false"))

    async def lead(self) -> LeadRecord | None:
        return _parse(LeadRecord, await self._storage.call("read", self.uri(LEAD), timeout=self._timeout))

    async def claim_first(self, record: LeadRecord) -> LeadRecord:
        """Returns the record that stands, which is another if the attempt has had a lead. Insists."""
        purpose = "tell the other pods where the lead is"
        stored = await self._insist(purpose, "create", self.uri(LEAD), _text(record), CLAIM_TIMEOUT)
        return _parse(LeadRecord, stored) or record

    async def offer(self, record: LeadRecord) -> LeadRecord:
        """A renewal, or a successor's claim. Returns the record that stands."""
        if record.handover is None:
            await self._storage.call("write", self.uri(LEAD), _text(record), timeout=self._timeout)
            return record
        stored = await self._storage.call("offer", self._output_prefix, _text(record), timeout=self._timeout)
        return _parse(LeadRecord, stored) or record

    async def close_term(self, record: LeadRecord) -> LeadRecord:
        """As `offer`, for a lead's last write. Insists."""
        purpose = "store the verdict" if record.verdict else "hand the lead over"
        return _parse(LeadRecord, await self._insist(purpose, "offer", self._output_prefix, _text(record))) or record

    async def leave_note(self, index: int, note: Note) -> None:
        await self._storage.call("write", self.uri("waiting", str(index)), _text(note), timeout=self._timeout)

    async def notes(self) -> dict[int, Note]:
        notes = {}
        for name, text in json.loads(await self._storage.call("read_all", self.uri("waiting")) or "{}").items():
            with contextlib.suppress(ValueError):
                notes[int(name)] = wire.decode_as(Note, text.encode())
        return notes

    async def final_verdict(self) -> Verdict | None:
        return _parse(Verdict, await self._storage.call("read", self.uri(VERDICT), timeout=self._timeout))

    async def verdict(self) -> Verdict | None:
        """Final or provisional."""
        final = await self.final_verdict()
        return final or (record.verdict if (record := await self.lead()) else None)

    async def propose(self, proposal: Verdict) -> Verdict:
        """Returns the final verdict that stands. One try, for a proposal that an outage would make stale."""
        proposal = self._as_final(proposal)
        return _parse(Verdict, await self._storage.call("create", self.uri(VERDICT), _text(proposal))) or proposal

    async def settle(self, proposal: Verdict) -> Verdict:
        """Gives Flyte the file for the verdict that stands: `proposal`, unless both are final. Insists."""
        verdict = proposal
        if not proposal.is_provisional:
            proposal = self._as_final(proposal)
            stored = await self._insist("store the verdict", "create", self.uri(VERDICT), _text(proposal))
            verdict = _parse(Verdict, stored) or proposal
        await self._insist("give Flyte the task's result", "publish", self._output_prefix, _text(verdict))
        return verdict

    async def withdraw(self) -> None:
        """Takes a provisional verdict's file away from Flyte."""
        await self._storage.call("withdraw", self._output_prefix)

    async def was_withdrawn(self, verdict: Verdict) -> bool:
        """Never raises: Flyte's file is kept until the resumed job runs, so a pod that cannot tell may go by it."""
        with contextlib.suppress(StoreError):
            return verdict.term is not None and (record := await self.lead()) is not None and record.term > verdict.term
        return False

    def _as_final(self, proposal: Verdict) -> Verdict:
        return without_system_retry(proposal) if self.holds_retries else proposal

    async def _insist(
        self, purpose: str, operation: Operation, uri: str, text: str, timeout: float = OPERATION_TIMEOUT
    ) -> str | None:
        # Weeks of training may hang on this one write, so even a refusal gets the time to pass.
        outage = Outage(purpose, refusal_timeout=OUTAGE_TIMEOUT)
        return await ride_out_async(
            lambda: self._storage.call(operation, uri, text, timeout=timeout, outage=outage), outage
        )


def _text(record: wire.Message) -> str:
    return wire.encode(record).decode()


def _parse(kind: type[T], text: str | None) -> T | None:
    return None if text is None else record_operations.parse(kind, text.encode())
