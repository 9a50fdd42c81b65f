"""A lead's record in the blob store: claiming it, keeping it fresh, and ending the term with it."""

from __future__ import annotations

import itertools
import math
import secrets
import socket
import time
from dataclasses import replace

from ..coordinator.record import Handover, LeadRecord, Succession
from ..coordinator.system_retries import asks_for_system_retry
from ..protocol.messages import Verdict
from ..system import network
from .context import Pod


class Deposed(Exception):
    """Another pod has the lead."""


class Lease:
    """Its methods raise StoreError, and Deposed."""

    def __init__(self, pod: Pod, succession: Succession | None, previous: LeadRecord | None = None) -> None:
        """`succession` is None where the store cannot fence."""
        identity = pod.identity
        self._pod = pod
        self.succession = succession
        self.previous = previous
        self.listener: socket.socket | None = (
            None if pod.cluster.is_one_pod else network.listen(loopback_only=identity.is_local)
        )
        self._beats = itertools.count(previous.beat + 1 if previous else 0)
        handover = succession.handover if succession else None
        self.record = LeadRecord(
            identity.name,
            identity.incarnation,
            secrets.token_hex(32),
            self.listener.getsockname()[1] if self.listener else 0,
            tuple(network.own_addresses()),
            network.identity(),
            next(self._beats),
            identity.index,
            succession.term if succession else 0,
            handover and replace(handover, free_round=handover.free_round + 1, interruption=None),
        )
        self._sent_at = time.monotonic()

    @property
    def holds_until(self) -> float:
        """A successor must first see the record unchanged for this long. A lone pod's successor replaces the pod."""
        return self._sent_at + self._pod.settings.timeouts.node_lost if self.listener else math.inf

    async def claim(self) -> LeadRecord:
        """Returns the record that stands."""
        store = self._pod.attempt_store
        return await (store.offer(self.record) if self.previous else store.claim_first(self.record))

    def is_own(self, record: LeadRecord) -> bool:
        return record.token == self.record.token

    async def renew(self, handover: Handover) -> None:
        sent_at, offered = time.monotonic(), self._next(handover)
        stored = self._own(await self._pod.attempt_store.offer(offered))
        if stored.beat >= offered.beat:  # Otherwise the term has been closed.
            self._sent_at = max(self._sent_at, sent_at)
            self.record = max(self.record, stored, key=lambda record: record.beat)

    async def resign(self, handover: Handover) -> None:
        self._own(await self._pod.attempt_store.close_term(replace(self._next(handover), has_left=True)))

    async def conclude(self, proposal: Verdict, handover: Handover, *, is_leaving: bool) -> Verdict:
        """Returns the verdict that stands, once Flyte has it. Through the record, so that a deposed lead has no say."""
        store = self._pod.attempt_store
        if self.succession:
            if asks_for_system_retry(proposal.failure):
                proposal = replace(proposal, term=self.record.term)
            self._own(await store.close_term(replace(self._next(handover), has_left=is_leaving, verdict=proposal)))
        return await store.settle(proposal)

    def close(self) -> None:
        if self.listener:
            self.listener.close()

    def _next(self, handover: Handover) -> LeadRecord:
        return replace(self.record, beat=next(self._beats), handover=handover if self.succession else None)

    def _own(self, stored: LeadRecord) -> LeadRecord:
        if not self.is_own(stored):
            raise Deposed(f"pod {stored.name} has taken over")
        return stored
