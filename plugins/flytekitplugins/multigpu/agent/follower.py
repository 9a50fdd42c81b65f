"""A pod that is not the lead: it finds the lead, follows it, and ends the attempt if the lead is gone."""

from __future__ import annotations

import asyncio
import math
import time

from ..coordinator.lease import LeadLease
from ..protocol import messages as m
from ..settings.job import VERDICT_TIME
from ..storage.errors import StoreError
from ..storage.outage import Outage, pauses
from ..system.link import Link
from ..system.logs import log
from . import ending
from .attempt_store import LeadRecord
from .context import Pod
from .dialling import Unreachable, dial
from .round_runner import RoundRunner

_NOTICE_INTERVAL = 60.0
_FIRST_NOTICE = 10.0


class Follower:
    """Runs in the agent of every pod but the lead."""

    def __init__(self, pod: Pod, runner: RoundRunner) -> None:
        self._pod = pod
        self._runner = runner
        self._timeouts = pod.settings.timeouts
        self._began = time.monotonic()
        self._link: Link | None = None
        self._last_heard = -math.inf
        self._record: LeadRecord | None = None
        self._record_found = asyncio.Event()
        self._lease = LeadLease(self._timeouts, pod.identity.index, time.monotonic())
        self._outage = Outage("learn whether the lead lives")
        self._note = ""
        self._obstacle = "it has not started"
        self._next_notice = self._began + _FIRST_NOTICE

    async def run(self) -> None:
        self._pod.background(self._beat())
        self._pod.background(self._watch_store())
        await self._record_found.wait()
        redials = pauses(0.1, 2.0)
        while self._record and not self._runner.leaving:
            try:
                link = await dial(self._record, self._pod.identity)
            except Unreachable as error:
                self._obstacle = self._note = str(error)
                await asyncio.sleep(next(redials))
                continue
            redials, self._note = pauses(0.1, 2.0), ""
            if await self._follow(link):
                return
            if not self._runner.leaving:
                log.warning("Lost the connection to the lead. Stopping this pod's ranks, and trying to join again.")
            self._obstacle = "the connection to it was lost"
            await self._runner.stop(m.StopReason.FAILED)

    async def _follow(self, link: Link) -> bool:
        """True if the lead ended this pod's part, False if the connection was lost."""
        self._link, self._last_heard, self._pod.to_coordinator = link, time.monotonic(), link.send
        self._obstacle = "it does not answer"
        self._runner.introduce()
        try:
            async for message in link:
                self._last_heard = time.monotonic()
                self._pod.cluster.from_lead(message)
                if isinstance(message, m.Verdict):
                    ending.exit_with(self._pod, message)
                    return True
                if isinstance(message, m.Dismiss):
                    await self._runner.stop(m.StopReason.FAILED)
                    if self._runner.leaving:
                        ending.exit_without_verdict(self._pod, message.reason)
                    # Otherwise it waits: its container would be started again, and would displace its successor.
                    self._obstacle = f"it turned this pod away, because {message.reason}"
                    return True
                self._runner.handle(message)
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
            self._runner.beat()
            self._give_notice(now)
            if self._link and now - self._last_heard > self._timeouts.node_lost:
                self._link.abort()
            elif self._link is None and self._runner.leaving:
                await self._runner.stop(m.StopReason.PREEMPTED)
                ending.exit_without_verdict(self._pod, "it got SIGTERM")
                return

    def _in_contact(self, now: float) -> bool:
        return self._link is not None and now - self._last_heard < self._timeouts.node_lost / 3

    def _give_notice(self, now: float) -> None:
        """Apart from `_watch_store`, which stalls when the pod is cut off from the blob store too."""
        if self._in_contact(now):
            self._next_notice = now + _FIRST_NOTICE
        elif now >= self._next_notice:
            self._next_notice = now + _NOTICE_INTERVAL
            log.info(f"Waiting for the lead, pod {self._lead_name}: {self._obstacle}.")

    async def _watch_store(self) -> None:
        """Whenever the lead is not heard, the blob store tells whether it lives, and whether the job has ended."""
        last_contact = self._began
        while True:
            now = time.monotonic()
            if self._in_contact(now):
                self._lease.lead_heard(last_contact := now)
                await asyncio.sleep(self._pod.settings.beat_interval)
            elif verdict := await self._consult_store():
                await self._end_with(verdict)
                return
            else:
                await asyncio.sleep(min(0.03 + (now - last_contact) / 20, self._pod.settings.beat_interval))

    async def _end_with(self, verdict: m.Verdict) -> None:
        self._next_notice = math.inf
        await self._pod.attempt_store.publish(verdict)
        stopping = self._runner.stop(m.StopReason.FAILED if verdict.failure else m.StopReason.FINISHED)
        await asyncio.wait([stopping], timeout=self._timeouts.shutdown + VERDICT_TIME)
        while self._pod.unfinished_work and not stopping.done():
            await asyncio.wait([stopping], timeout=VERDICT_TIME)
        await self._pod.listener.sign_off(verdict)
        await self._pod.cluster.end_job(self._pod, self._record, self._lease.silent_since)
        ending.exit_with(self._pod, verdict)

    async def _consult_store(self) -> m.Verdict | None:
        """The verdict, if there is one or this pod has just stored it."""
        asked = time.monotonic()
        try:
            verdict = await self._read_verdict() or await self._test_lead(asked)
        except StoreError as error:
            self._lease.store_failed(time.monotonic())
            self._outage.announce(str(error))
            if self._lease.is_hopeless(asked):
                ending.exit_without_verdict(self._pod, f"it cannot use the blob store ({error})")
            await asyncio.sleep(self._pod.settings.beat_interval)
            return None
        self._outage.end()
        return verdict

    async def _read_verdict(self) -> m.Verdict | None:
        record = await self._pod.attempt_store.lead()
        if record and record != self._record:
            self._record = record
            self._lease.record_changed(time.monotonic())
            self._record_found.set()
        return await self._pod.attempt_store.verdict() if record else None

    async def _test_lead(self, asked: float) -> m.Verdict | None:
        attempt_store = self._pod.attempt_store
        if self._lease.must_write(asked):
            await attempt_store.leave_note(self._pod.identity.index, self._note)
            self._lease.wrote(time.monotonic())
        self._lease.store_answered(asked, time.monotonic())
        failure = self._lease.failure(asked, self._lead_name)
        return await attempt_store.propose(m.Verdict(failure)) if failure and self._link is None else None

    @property
    def _lead_name(self) -> str:
        return self._record.name if self._record else self._pod.name_of(self._pod.cluster.lead_index)
