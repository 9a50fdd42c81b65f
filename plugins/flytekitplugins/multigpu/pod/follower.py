"""A pod that is not the lead: it finds the lead, follows it, and ends the attempt if the lead is gone."""

from __future__ import annotations

import asyncio
import contextlib
import math
import time

from ..failure import Failure
from ..gang import diagnoses
from ..gang import messages as m
from ..gang.roster import lead_name
from ..settings.job import VERDICT_TIME
from ..settings.values import format_duration
from . import ending
from .context import Pod
from .dialling import Unreachable, dial
from .host import Host
from .ledger import LeadRecord
from .link import Link
from .logs import log
from .storage import StorageError

_NOTICE_INTERVAL = 60.0
_FIRST_NOTICE = 10.0
# Lower indexes go first, so that pods rarely race for the verdict. The store's conditional write settles the rest.
_TURN = 0.5
_MOST_TURNS = 10


class Follower:
    def __init__(self, pod: Pod, host: Host) -> None:
        self._pod = pod
        self._host = host
        self._limits = pod.settings.limits
        self._began = time.monotonic()
        self._link: Link | None = None
        self._last_heard = -math.inf
        self._record: LeadRecord | None = None
        self._record_found = asyncio.Event()
        self._record_changed = self._began
        self._obstacle = "it has not started"
        self._next_notice = self._began + _FIRST_NOTICE

    async def run(self) -> None:
        self._pod.background(self._beat())
        self._pod.background(self._watch_ledger())
        await self._record_found.wait()
        delay, noted = 0.05, ""
        while self._record and not self._host.leaving:
            try:
                link = await dial(self._record, self._pod.identity)
            except Unreachable as error:
                self._obstacle = str(error)
                if noted != self._obstacle:
                    with contextlib.suppress(StorageError):
                        await self._pod.ledger.leave_note(self._pod.identity.index, self._obstacle)
                        noted = self._obstacle
                await asyncio.sleep(delay := min(2 * delay, 2.0))
                continue
            delay = 0.05
            if await self._follow(link):
                return
            if not self._host.leaving:
                log.warning("Lost the connection to the lead. Stopping this pod's ranks, and trying to join again.")
            self._obstacle = "the connection to it was lost"
            await self._host.stop("failed")

    async def _follow(self, link: Link) -> bool:
        """True if the lead ended this pod's part, False if the connection was lost."""
        self._link, self._last_heard, self._pod.to_coordinator = link, time.monotonic(), link.send
        self._obstacle = "it does not answer"
        self._host.introduce()
        try:
            async for message in link:
                self._last_heard = time.monotonic()
                if isinstance(message, m.Verdict):
                    ending.exit_with(self._pod, message)
                    return True
                if isinstance(message, m.Dismiss):
                    await self._host.stop("failed")
                    if self._host.leaving:
                        ending.exit_without_verdict(self._pod, message.reason)
                    # Otherwise it waits: its container would be started again, and would displace its successor.
                    self._obstacle = f"it turned this pod away, because {message.reason}"
                    return True
                self._host.handle(message)
            return False
        finally:
            self._link = self._pod.to_coordinator = None
            link.close()

    async def _beat(self) -> None:
        interval = self._pod.settings.beat_interval
        while True:
            before = time.monotonic()
            await asyncio.sleep(interval)
            now = time.monotonic()
            # Time in which this agent was not running is not the lead's silence.
            self._last_heard = min(now, self._last_heard + max(0.0, now - before - 2 * interval))
            self._host.beat()
            self._give_notice(now)
            if self._link and now - self._last_heard > self._limits.node_lost:
                self._link.abort()
            elif self._link is None and self._host.leaving:
                await self._host.stop("preempted")
                ending.exit_without_verdict(self._pod, "it got SIGTERM")
                return

    def _in_contact(self, now: float) -> bool:
        return self._link is not None and now - self._last_heard < self._limits.node_lost / 3

    def _give_notice(self, now: float) -> None:
        """Apart from the ledger's watch, which stalls when the pod is cut off from the blob store too."""
        if self._in_contact(now):
            self._next_notice = now + _FIRST_NOTICE
        elif now >= self._next_notice:
            self._next_notice = now + _NOTICE_INTERVAL
            log.info(f"Waiting for the lead, pod {self._lead_name}: {self._obstacle}.")

    async def _watch_ledger(self) -> None:
        """Whenever the lead is not heard, the blob store tells whether it lives, and whether the job has ended."""
        last_contact = self._began
        while True:
            now = time.monotonic()
            if self._in_contact(now):
                last_contact = self._record_changed = now
                await asyncio.sleep(self._pod.settings.beat_interval)
                continue
            if verdict := await self._read_ledger():
                self._next_notice = math.inf
                verdict = await self._pod.ledger.settle(verdict)
                stopping = self._host.stop("failed" if verdict.failure else "finished")
                await asyncio.wait([stopping], timeout=self._limits.shutdown + VERDICT_TIME)
                await self._pod.witness.sign_off(verdict)
                ending.exit_with(self._pod, verdict)
                return
            await asyncio.sleep(min(0.03 + (now - last_contact) / 20, self._pod.settings.beat_interval))

    async def _read_ledger(self) -> m.Verdict | None:
        """The verdict that stands, or that this pod should propose."""
        asked = time.monotonic()
        try:
            record = await self._pod.ledger.lead()
            if record and record != self._record:
                self._record, self._record_changed = record, time.monotonic()
                self._record_found.set()
            if record and (verdict := await self._pod.ledger.verdict()):
                return verdict
        except StorageError as error:
            self._obstacle = f"this pod cannot read the blob store ({error})"
            self._record_changed = time.monotonic()  # An outage says nothing about the lead.
            if asked - max(self._began, self._last_heard) > self._limits.startup:
                ending.exit_without_verdict(self._pod, self._obstacle)
            return None
        failure = self._lead_failure(asked - _TURN * min(self._pod.identity.index, _MOST_TURNS))
        return m.Verdict(failure) if failure and self._link is None else None

    def _lead_failure(self, now: float) -> Failure | None:
        if self._record is None and now - self._began > self._limits.startup:
            return diagnoses.lead_never_came(self._lead_name, self._limits.startup)
        if self._record and now - self._record_changed > self._limits.node_lost:
            silence = format_duration(self._limits.node_lost)
            return diagnoses.lead_lost(self._lead_name, f"it has been silent for {silence}, in the blob store too")
        return None

    @property
    def _lead_name(self) -> str:
        return self._record.name if self._record else lead_name(self._pod.settings.job, self._pod.identity.name)
