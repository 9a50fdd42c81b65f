"""A pod that is not the lead: it finds the lead and follows it, and acts on the election if the lead is gone."""

from __future__ import annotations

import asyncio
import itertools
import math
import time

from ..coordinator.election import Election
from ..coordinator.record import LeadRecord, Succession
from ..protocol import messages as m
from ..protocol.failure import Failure
from ..settings.job import VERDICT_TIME
from ..storage.errors import StoreError
from ..storage.outage import Outage, pauses
from ..system.link import Link
from ..system.logs import log
from . import ending
from .context import Pod
from .dialling import Unreachable, dial
from .lease import Lease
from .round_runner import RoundRunner
from .tasks import Tasks

_NOTICE_INTERVAL = 60.0
_FIRST_NOTICE = 10.0
_MISSED_BEATS = 2.5
_LONGEST_NOTE = 500


class Follower:
    def __init__(self, pod: Pod, runner: RoundRunner) -> None:
        self._pod = pod
        self._runner = runner
        self._timeouts = pod.settings.timeouts
        self._tasks = Tasks(pod)
        self._election = Election(
            self._timeouts,
            pod.identity.index,
            time.monotonic(),
            may_lead=pod.cluster.any_pod_leads,
            first_lead=pod.name_of(pod.cluster.lead_index),
            retries_in_attempt=pod.attempt_store.holds_retries,
        )
        self._joining: asyncio.Task[None] | None = None
        self._link: Link | None = None
        self._look_again = asyncio.Event()
        self._last_heard = -math.inf
        self._is_dismissed = self._has_verdict = False
        self._claim: Lease | None = None
        """One that was sent. Only a read shows whether a write that failed has taken effect."""
        self._outage = Outage("learn whether the lead lives")
        self._serials = itertools.count()
        self._note = ""
        self._obstacle = "it has not started"
        self._next_notice = math.inf

    def stand_back(self) -> None:
        self._election.stand_back(time.monotonic())

    async def run(self) -> Lease:
        """Returns only if this pod has become the lead."""
        self._next_notice, self._claim = time.monotonic() + _FIRST_NOTICE, None
        self._tasks.start(self._beat())
        try:
            outcome = await self._watch_store()
            if isinstance(outcome, m.Verdict):
                await self._end_with(outcome)
                await asyncio.Event().wait()
            assert isinstance(outcome, Lease)
        finally:
            self._tasks.cancel()
        if self._joining:
            await asyncio.wait([self._joining])
        return outcome

    async def _join(self, record: LeadRecord, earlier: asyncio.Task[None] | None) -> None:
        if earlier:
            await asyncio.wait([earlier])
        redials = pauses(0.1, 2.0)
        while record.is_open and not (self._runner.leaving or self._is_dismissed or self._has_verdict):
            try:
                link = await dial(record, self._pod.identity, has_run=self._pod.has_run)
            except Unreachable as error:
                self._obstacle = self._note = str(error)
                await asyncio.sleep(next(redials))
            else:
                redials, self._note = pauses(0.1, 2.0), ""
                await self._follow(link)

    async def _follow(self, link: Link) -> None:
        self._link, self._last_heard, self._pod.to_coordinator = link, time.monotonic(), link.send
        self._election.lead_heard(self._last_heard)
        self._obstacle = "it does not answer"
        self._runner.introduce()
        try:
            async for message in link:
                self._last_heard = time.monotonic()
                self._election.lead_heard(self._last_heard)
                self._pod.cluster.from_lead(message)
                if isinstance(message, m.Verdict):
                    self._has_verdict = True
                    ending.exit_with(self._pod, message)
                    return
                if isinstance(message, m.Dismiss):
                    await self._dismissed(message.reason)
                    return
                self._runner.handle(message)
            if not self._runner.leaving:
                log.warning("Lost the connection to the lead. Stopping this pod's ranks, and trying to join again.")
            self._obstacle = "the connection to it was lost"
        finally:
            self._link = self._pod.to_coordinator = None
            self._look_again.set()
            link.close()
            if not (self._has_verdict or self._pod.exit_code.done()):
                self._runner.stop(m.StopReason.FAILED)

    async def _dismissed(self, reason: str) -> None:
        self._is_dismissed = True
        await asyncio.shield(self._runner.stop(m.StopReason.FAILED))
        if self._runner.leaving:
            ending.exit_without_verdict(self._pod, reason)
        # Otherwise it waits: its container would be started again, and would displace its successor.
        self._obstacle = f"it turned this pod away, because {reason}"
        self.stand_back()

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
                await asyncio.shield(self._runner.stop(m.StopReason.PREEMPTED))
                ending.exit_without_verdict(self._pod, "it got SIGTERM")
                return

    def _contact_left(self, now: float) -> float:
        """For how much longer the lead counts as heard."""
        return self._last_heard + _MISSED_BEATS * self._pod.settings.beat_interval - now if self._link else 0.0

    def _give_notice(self, now: float) -> None:
        """Apart from `_watch_store`, which stalls when the pod is cut off from the blob store too."""
        if self._contact_left(now) > 0:
            self._next_notice = now + _FIRST_NOTICE
        elif now >= self._next_notice:
            self._next_notice = now + _NOTICE_INTERVAL
            record = self._election.record
            name = record.name if record else self._pod.name_of(self._pod.cluster.lead_index)
            log.info(f"Waiting for the lead, pod {name}: {self._obstacle}.")

    async def _watch_store(self) -> Lease | m.Verdict:
        """Whenever the lead is not heard, the blob store tells whether it lives, and whether the job has ended."""
        last_contact, interval = time.monotonic(), self._pod.settings.beat_interval
        while True:
            now = time.monotonic()
            if self._has_verdict or (left := self._contact_left(now)) > 0:
                last_contact = now
                self._look_again.clear()
                # Not `wait_for`, which before Python 3.12 can swallow a cancellation.
                timer = asyncio.get_running_loop().call_later(
                    interval if self._has_verdict else left, self._look_again.set
                )
                await self._look_again.wait()
                timer.cancel()
            elif outcome := await self._consult_store():
                return outcome
            else:
                until_due = self._election.plan().due - time.monotonic()
                await asyncio.sleep(min(0.03 + (now - last_contact) / 20, interval, max(until_due, 0.03)))

    async def _end_with(self, verdict: m.Verdict) -> None:
        self._next_notice, self._has_verdict = math.inf, True
        verdict = await self._pod.attempt_store.settle(verdict)
        stopping = self._runner.stop(m.StopReason.FAILED if verdict.failure else m.StopReason.FINISHED)
        await asyncio.wait([stopping], timeout=self._timeouts.shutdown + VERDICT_TIME)
        while self._pod.unfinished_work and not stopping.done():
            await asyncio.wait([stopping], timeout=VERDICT_TIME)
        await self._pod.listener.sign_off(verdict)
        await self._pod.cluster.end_job(self._pod, self._election.record, self._election.silent_since)
        ending.exit_with(self._pod, verdict)

    async def _consult_store(self) -> Lease | m.Verdict | None:
        """The verdict, or this pod's lease, if there is one or this pod has just stored it."""
        asked = time.monotonic()
        try:
            outcome = await self._read_records() or await self._follow_plan(asked)
        except StoreError as error:
            self._election.store_failed(time.monotonic())
            self._outage.announce(str(error))
            if self._election.is_hopeless(asked):
                ending.exit_without_verdict(self._pod, f"it cannot use the blob store ({error})")
            await asyncio.sleep(self._pod.settings.beat_interval)
            return None
        self._outage.end()
        return outcome

    async def _read_records(self) -> Lease | m.Verdict | None:
        record = await self._pod.attempt_store.lead()
        if record is None:
            return None
        return self._take_note_of(record) or await self._pod.attempt_store.final_verdict()

    def _take_note_of(self, record: LeadRecord) -> Lease | None:
        """Returns this pod's lease, if that is the record."""
        known, claim = self._election.record, self._claim
        self._election.record_read(time.monotonic(), record)
        if claim and claim.is_own(record):
            return claim
        if claim and claim.previous != record:
            claim.close()
            self._claim = None
        is_news = known is None or (known.token, known.is_open) != (record.token, record.is_open)
        # A lead that has stored its verdict still has its pods to stop and to tell.
        is_same_lead = self._link is not None and known is not None and known.token == record.token
        if is_news and not is_same_lead and record.index != self._pod.identity.index:
            if earlier := self._joining:
                earlier.cancel()
            self._joining = self._tasks.start(self._join(record, earlier))
        return None

    async def _follow_plan(self, asked: float) -> Lease | m.Verdict | None:
        store, election = self._pod.attempt_store, self._election
        if election.must_write(asked):
            await store.leave_note(self._pod.identity.index, m.Note(next(self._serials), self._note[:_LONGEST_NOTE]))
            election.wrote(time.monotonic())
        election.store_answered(asked, time.monotonic())
        plan = election.plan()
        if asked < plan.due:
            return None
        if isinstance(plan.step, m.Verdict):
            return plan.step
        if self._link or self._runner.leaving:
            return None
        if isinstance(plan.step, Failure):
            return await store.propose(m.Verdict(plan.step))
        return await self._take_over(plan.step)

    async def _take_over(self, succession: Succession) -> Lease | None:
        previous = self._election.record
        if previous is None and not await self._pod.attempt_store.can_fence():
            self._election.may_lead = False
            return None
        self._claim = self._claim or Lease(self._pod, succession, previous)
        if lease := self._take_note_of(await self._claim.claim()):
            reason = succession.loss or succession.handover.interruption
            why = f"after {reason.code}: {reason.summary}" if reason else "since no other pod has begun to."
            log.warning(f"This pod leads the job from now on, in term {succession.term}, {why}")
        return lease
