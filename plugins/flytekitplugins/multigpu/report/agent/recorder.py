"""Keeps this pod's status and, in the lead or in a pod that outlives it, has the report stored."""

from __future__ import annotations

import asyncio
import math
import os
import time
from collections.abc import Sequence
from dataclasses import asdict, replace
from importlib import metadata

from ...agent.context import Pod
from ...agent.event_listener import EventListener
from ...health.checks.catalogue import GPU_PRESENT
from ...health.core.messages import STATUSES, Finding
from ...protocol import wire
from ...protocol.actions import Action
from ...protocol.failure import shorten
from ...protocol.messages import Heartbeat, Verdict
from ...protocol.roster import Roster
from ...protocol.steps import Step
from ...redaction import current_redactor
from ...settings.values import variable
from ...storage import blobs
from ...storage.errors import Unavailable
from ...storage.outage import Outage, pauses
from ...system.logs import log
from ..core import lines, model, publishing
from ..core.messages import PodStatus
from ..core.model import Check, Event, Report
from ..core.observer import Observer
from ..core.publishing import Occasion
from .safety import harmless
from .stream import Stream

# The most by which a store that does not answer can put off the job's end.
FINAL_REPORT_TIMEOUT = 30.0
_RETRY_INTERVAL = 5.0
_MOST_CHECKS = 64
# How soon news is stored, for the case that the lead is lost. A large job's report takes longer to write.
_SOON, _SOON_PER_POD, _EVENTUALLY = 1.0, 0.03, 60.0
# Without news too: a job that loses all its pods at once is taken to have run until its last report.
_RENEWAL_INTERVAL = 300.0
_HANDOVER_TIMEOUT = 2.0


class Recorder(EventListener):
    """In the agent: sends the lead this pod's status. In the lead it also feeds the Observer and stores the report."""

    def __init__(self, pod: Pod) -> None:
        self._pod = pod
        self._started, self._origin = time.time(), time.monotonic()
        self._phases = {pod.step: 0.0}
        self._checks: dict[str, Check] = {}
        self._gpus: tuple[str, ...] = ()
        self._told_on: object = None
        self._observer: Observer | None = None
        self._stream: Stream | None = None
        self._due = math.inf
        self._outage = Outage("store the running report")
        self._last_contact: float | None = None
        self._inheriting: asyncio.Task[None] | None = None
        self._interim: asyncio.Task[None] | None = None
        self._final: asyncio.Task[None] | None = None
        self._published: Verdict | None = None

    @harmless
    def stepped(self, step: str) -> None:
        if Step.READY not in self._phases:
            self._phases.setdefault(current_redactor().hide(step, 0, 80), self._now())
            self._tell()

    @harmless
    def checked(self, findings: Sequence[Finding]) -> None:
        before = dict(self._checks)
        for finding in findings:
            known = self._checks.get(finding.check)
            if (
                STATUSES.index(finding.status) > STATUSES.index(known.status)
                if known
                else len(self._checks) < _MOST_CHECKS
            ):
                reason = shorten(finding.reason, 400) if finding.status in ("warn", "fail") else ""
                self._checks[finding.check] = Check(finding.check, finding.status, reason)
            if finding.check == GPU_PRESENT.name:
                self._gpus = self._gpus or tuple(finding.observed)
        if self._checks != before:
            self._tell()

    def beat(self) -> None:
        if self._told_on != self._pod.to_coordinator:
            self._tell()
        if self._pod.to_coordinator:
            self._last_contact = self._now()
        observer, is_idle = self._observer, self._interim is None or self._interim.done()
        if observer and self._now() >= self._due and is_idle and self._published is None:
            self._due = self._now() + _RENEWAL_INTERVAL
            self._interim = self._pod.background(self._publish_interim(observer))

    @harmless
    def leads(self, roster: Roster, term: int, last_round: int) -> None:
        self._final = self._published = None
        self._observer = observer = self._new_observer(roster, term)
        if term:
            observer.took_over(self._now(), self._pod.identity.name, self._last_contact, last_round)
            self._inheriting = self._pod.background(self._inherit(observer))

    async def hands_over(self) -> None:
        async def publish(observer: Observer, earlier: asyncio.Task[None] | None) -> None:
            if earlier:
                await earlier
            await self._publish_interim(observer)

        if self._observer:
            self._interim = self._pod.background(publish(self._observer, self._interim))
            await asyncio.wait([self._interim], timeout=_HANDOVER_TIMEOUT)

    def stopped_leading(self) -> None:
        for task in filter(None, (self._inheriting, self._interim)):
            task.cancel()
        self._observer = self._inheriting = self._interim = None

    @harmless
    def heard(self, index: int, message: wire.Message) -> None:
        if self._observer and not isinstance(message, Heartbeat):
            self._observer.heard(self._now(), index, message)

    @harmless
    def decided(self, action: Action) -> None:
        if self._observer:
            self._observer.decided(self._now(), action)

    @harmless
    def stored(self, verdict: Verdict) -> None:
        """Begins at once, so that the time that the ranks take to exit hides the time that this takes."""
        self._final = self._pod.background(self._conclude(verdict, self._final))

    async def sign_off(self, verdict: Verdict) -> None:
        # Ranks that are stopped may yet print, save a checkpoint, or write their own deck over ours.
        if verdict.failure or (self._observer and not self._final):
            self.stored(verdict)
        timing, deadline = self._pod.exit_timing, time.monotonic() + FINAL_REPORT_TIMEOUT
        while self._final and not self._final.done():  # SIGTERM may come meanwhile.
            if time.monotonic() > min(deadline, timing.last_moment(self._pod.settings) - 0.5):
                break
            await asyncio.wait([self._final], timeout=0.1)
        if self._final and not self._final.done():
            log.warning("Not waiting any longer for the report to be stored.")
        elif self._observer and self._published and not self._pod.identity.is_local:
            log.info(f"The report: {blobs.join(self._pod.invocation.output_prefix, model.FILE_NAME)}")

    async def _inherit(self, observer: Observer) -> None:
        """Nothing is stored before this has ended, or it would replace what the last lead stored."""
        outage, prefix = Outage("read the last lead's report"), self._pod.invocation.output_prefix
        for pause in pauses(longest=2.0):
            try:
                if packed := await self._pod.storage.call("read_report", prefix):
                    observer.continue_from(self._now(), publishing.unpacked(packed))
                return
            except Unavailable as error:
                outage.announce(str(error))
            except Exception as error:
                log.warning(f"The report begins anew, because the last lead's cannot be used: {error}")
                return
            await asyncio.sleep(pause)

    async def _publish_interim(self, observer: Observer) -> None:
        if self._inheriting:
            await asyncio.wait([self._inheriting])
        # As with the verdict: until ranks run again, the job may yet end with the one that is stored.
        is_resumed = observer.blank.term > 0 and observer.has_opened_a_round
        try:
            await self._publish(observer.report(self._now()), "running-again" if is_resumed else "running")
        except Unavailable as error:
            self._outage.announce(str(error))
            self._due = min(self._due, self._now() + _RETRY_INTERVAL)
        except Exception:
            pass  # The final report will meet the same, and say so.

    async def _conclude(self, verdict: Verdict, earlier: asyncio.Task[None] | None) -> None:
        for task in filter(None, (earlier, self._inheriting)):
            await asyncio.wait([task])
        occasion: Occasion = "ended-again" if self._published else "ended"
        self._published = verdict
        try:
            report = (self._observer or self._own_view()).conclude(self._now(), verdict)
            await self._publish_final(report, occasion if self._observer else "ended-without-lead")
        except Exception as error:
            self._published = None
            log.warning(f"The report or its deck could not be stored: {error}")
        if self._stream:
            await self._stream.drained()

    async def _publish_final(self, report: Report, occasion: Occasion) -> None:
        """Tries for as long as the pod stays, which `sign_off` decides."""
        outage = Outage("store the report")
        for pause in pauses(longest=2.0):
            try:
                return await self._publish(report, occasion)
            except Unavailable as error:
                outage.announce(str(error))
            occasion = "ended-again" if occasion == "ended" else occasion  # The attempt is counted once.
            await asyncio.sleep(pause)

    async def _publish(self, report: Report, occasion: Occasion) -> None:
        order = publishing.order_for(report, occasion, self._published.term if self._published else None)
        await self._pod.storage.call("report", self._pod.invocation.output_prefix, order)

    def _own_view(self) -> Observer:
        observer = self._new_observer(None)
        observer.heard(self._now(), self._pod.identity.index, self._status())
        return observer

    def _new_observer(self, roster: Roster | None, term: int = 0) -> Observer:
        settings = self._pod.settings
        blank = Report(
            model.VERSION,
            metadata.version("flytekitplugins-multigpu"),
            os.environ.get("FLYTE_INTERNAL_TASK_NAME", ""),
            os.environ.get("FLYTE_INTERNAL_EXECUTION_ID", ""),
            round(self._started, 3),
            0.0,
            "running",
            report_only=settings.report_only,
            limits={name: timeout for name, timeout in asdict(settings.timeouts).items() if timeout < math.inf},
            term=term,
        )
        if target := variable(os.environ, lines.VARIABLE):
            self._stream = self._stream or Stream(target)

        def on_event(event: Event) -> None:
            delay = _EVENTUALLY if event.kind == "checkpoint_saved" else _SOON + _SOON_PER_POD * settings.job.pods
            self._due = min(self._due, self._now() + delay)
            if event.kind == "straggler":
                log.warning(f"{event.text} Look at its share of the data, its CPUs and its GPU.")
            if self._stream and (roster or event.kind == "verdict"):
                self._stream.put(lines.line(observer.blank, event))

        observer = Observer(replace(blank, complete=roster is not None), on_event, roster)
        observer.heard(0.0, self._pod.identity.index, self._pod.identity.hello("", ""))
        return observer

    def _tell(self) -> None:
        self._told_on = self._pod.to_coordinator
        self._pod.send(self._status())

    def _status(self) -> PodStatus:
        now = self._now()
        ages = {name: round(now - began, 3) for name, began in self._phases.items()}
        return PodStatus(ages, tuple(self._checks.values()), self._gpus)

    def _now(self) -> float:
        return round(time.monotonic() - self._origin, 3)
