"""What the agent knows of one rank, and since when."""

from __future__ import annotations

import contextlib
import math
import struct
from collections.abc import Collection

import psutil

from ...agent.ranks import Rank
from ...sections import SECTIONS, OpenSection, open_sections
from ...settings.platform import Settings
from ..core.rank_messages import ANSWERS, COUNTS_FILE, GroupJoined, RankStatus
from ..core.reports import Condition, RankState, Section, settle_time
from . import kernel
from .calls import CallMeter
from .work import LIKE_SPINNING, WorkMeter

_SILENCE = 1.5


class RankTracker:
    """In the agent: one rank's state, and since when it has held.

    All times are on the service's clock, which stands still while the agent does.
    """

    def __init__(self, rank: Rank, settings: Settings, now: float) -> None:
        timeouts = settings.timeouts
        self.rank = rank
        self._settle = settle_time(timeouts)
        self._silence = 2 * settings.beat_interval + _SILENCE
        self._longest_silent_work = timeouts.collective
        self.meter = WorkMeter(span=min(60.0, max(2.0, min(timeouts.hang, timeouts.idle) / 10)))
        self.calls = CallMeter(rank.directory / ANSWERS)
        self.unreadable: list[str] = []
        """The kinds of work that would not show."""
        self.status = RankStatus()
        self.stacks: str | None = None
        self.reporter_thread = 0
        self.moved_at = now
        self._joined = False
        self._heard_at: float | None = None
        self._worked_at = self._worked_without_spinning_at = self._worked_alone_at = -math.inf
        self._work = ""
        self.sections: dict[OpenSection, float] = {}
        """Each thread's innermost, and since when it has been that."""
        self._in_section_at = -math.inf

    @property
    def pid(self) -> int | None:
        worker = self.rank.worker
        return worker.process.pid if worker and worker.process.status is None else None

    @property
    def spins_gpu(self) -> bool:
        return any(wait.spins == "gpu" for wait in self.status.waits)

    def is_settled(self, now: float) -> bool:
        return now - self.moved_at >= self._settle

    def is_silent(self, now: float) -> bool:
        return self._heard_at is None or now - self._heard_at > self._silence

    def is_stopped(self) -> bool:
        return self.pid is not None and is_stopped(self.pid)

    def heard(self, now: float, status: RankStatus) -> None:
        if status.moves != self.status.moves:
            self.moved_at = now
            self.meter.forget()
        self.status, self._heard_at = status, now
        if status.stacks is not None:
            self.stacks = status.stacks

    def reporter_started(self, thread: int) -> None:
        self.reporter_thread = thread
        self.meter.machinery_threads.add(thread)

    def group_joined(self, now: float, group: GroupJoined) -> None:
        self._joined, self.moved_at = True, now
        self.meter.forget()
        self.meter.machinery_threads.update(group.threads)
        self.meter.machinery_sockets.update(group.sockets)

    def worked(self, now: float, kinds: Collection[str]) -> None:
        if not kinds or self.rank.reported or (LIKE_SPINNING.issuperset(kinds) and self._is_stuck_in_cuda(now)):
            return
        self._worked_at, self._work = now, next(iter(kinds))
        if not LIKE_SPINNING.issuperset(kinds):
            self._worked_without_spinning_at = now
        if not self.status.waits and now - self.moved_at >= 2 * self._settle:
            self._worked_alone_at = now

    def _is_stuck_in_cuda(self, now: float) -> bool:
        """A kernel launch behind a collective that never ends spins, and may hold the GIL, which hides the wait."""
        return self._joined and self.status.uses_cuda and now - (self._heard_at or now) > self._longest_silent_work

    def read_sections(self, now: float) -> None:
        innermost = {}
        for section in sorted(open_sections(self.rank.directory / SECTIONS), key=lambda section: section.serial):
            if not self.rank.reported and kernel.is_alive(section.pid):
                innermost[section.pid, section.thread] = section
        if innermost or self.sections:
            self._in_section_at = now
        self.sections = {section: self.sections.get(section, now) for section in innermost.values()}

    def state(self, now: float) -> RankState:
        condition = self._condition(now)
        # What a silent rank last said may be long over, and its CPU time real work.
        holds = condition in ("running", "returned") or (condition == "silent" and self.status.may_block)
        waits = self.status.waits if holds else ()
        spins = any(wait.spins for wait in waits) and not self.status.runs_on
        worked_at = self._worked_without_spinning_at if spins else self._worked_at
        sections = [Section(section.name, section.timeout, now - since) for section, since in self.sections.items()]
        quiet, work = now - max(self.moved_at, worked_at), self._work if worked_at > self.moved_at else ""
        may_work_unseen = self.unreadable and not waits and condition not in ("stopped", "finished")
        if may_work_unseen and self._settle <= quiet < self._longest_silent_work:
            quiet, work = 0.0, f"or may be: its use of {' and '.join(self.unreadable)} cannot be read"
        return RankState(
            self.rank.number,
            still=round(now - self.moved_at, 3),
            quiet=round(quiet, 3),
            since_lone_work=round(now - self._worked_alone_at, 3),
            since_section=round(now - self._in_section_at, 3),
            condition=condition,
            joined=self._joined,
            waits=waits,
            runs_on=self.status.runs_on,
            entered=self.status.entered,
            section=max(sections, key=lambda section: section.timeout - section.age, default=None),
            collectives=self._collectives(),
            work=work,
            side_still=self.status.side_still + now - (self._heard_at or now) if waits else math.inf,
        )

    def _condition(self, now: float) -> Condition:
        if self.rank.reported:
            return "finished"
        if self.is_stopped():
            return "stopped"
        if not self.is_silent(now):
            return "returned" if self.status.returned else "running"
        return "starting" if self._heard_at is None else "silent"

    def _collectives(self) -> int:
        with contextlib.suppress(OSError, struct.error):
            return int(sum(struct.unpack("2q", (self.rank.directory / COUNTS_FILE).read_bytes())))
        return 0


def is_stopped(pid: int) -> bool:
    with contextlib.suppress(psutil.Error):
        return psutil.Process(pid).status() in (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP)
    return False
