"""Leftovers, as a pod's agent sees to them."""

from __future__ import annotations

import asyncio
import contextlib
import os
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TypeVar

from ..failure import Failure, name_some
from ..gang.messages import MPI_LAUNCHER_INDEX, Ready, RoundFailed, Start
from ..pod.context import Pod
from ..pod.logs import log
from ..pod.ranks import Rank
from ..pod.service import Service
from ..wire import Message
from . import notes, places
from .history import History
from .inspection import Inspection, Seen
from .messages import Findings, InspectLeftovers, RoundResumes, SetAside
from .moving import Mover
from .rules import CODE

T = TypeVar("T")

_SHORTEST_PAUSE = 0.25
_LONGEST_PAUSE = 30.0
_STORE_OPTIONS = ("--output-prefix", "--raw-output-data-prefix", "--checkpoint-path", "--prev-checkpoint")


@dataclass
class _Round:
    number: int
    readers: dict[int, notes.NoteReader]
    inspection: Inspection | None = None
    seen: Seen = field(default_factory=Seen)
    sent: Findings | None = None
    answers: int = 0
    watching: asyncio.Task[None] | None = None
    stop_watching: asyncio.Event = field(default_factory=asyncio.Event)


class Leftovers(Service):
    """Until there is a restart, it does no more than list the pod's folders once."""

    def __init__(self, pod: Pod) -> None:
        super().__init__(pod)
        self._history: History | None = None
        self._round: _Round | None = None
        self._order: tuple[SetAside, Inspection, Seen] | None = None
        self._meetings: set[str] = set()
        self._disk = asyncio.Lock()

    async def pod_prepared(self, ready: Ready) -> None:
        if self.pod.settings.max_restarts > 0 and self.pod.identity.index != MPI_LAUNCHER_INDEX:
            self._history = await asyncio.to_thread(self._begin_history)

    def rank_environment(self, start: Start) -> dict[str, str]:
        return {notes.ROUND_VARIABLE: "later" if start.round else "first"} if self._history else {}

    def round_started(self, start: Start, ranks: list[Rank]) -> None:
        if self._history is None:
            return
        self._round = round = _Round(start.round, {rank.number: notes.NoteReader(rank.directory) for rank in ranks})
        if start.round:
            # From here on the lead accepts no result without asking this pod.
            self._send(round, Findings(round.number, self.pod.identity.name, has_untouched=True))
            round.watching = self.pod.background(self._watch(self._history, round, ranks))

    def from_coordinator(self, message: Message) -> None:
        round = self._round
        if round is None or getattr(message, "round", None) != round.number:
            return
        if isinstance(message, InspectLeftovers):
            self.pod.background(self._answer(round, message))
        elif isinstance(message, RoundResumes):
            round.stop_watching.set()
        elif isinstance(message, SetAside) and round.inspection:
            self._order = message, round.inspection, round.seen

    async def round_ended(self, deadline: float) -> None:
        round, history = self._round, self._history
        if round is None or history is None:
            return
        round.stop_watching.set()
        if round.watching:
            await round.watching
        await self._inspect(round, is_last=True)
        if round.inspection:
            round.inspection.first_reads.close()

    def _begin_history(self) -> History:
        pod, invocation = self.pod, self.pod.invocation
        destination = invocation.fast_execute and invocation.fast_execute.dest_dir
        stores = [(invocation.option(name) or "").removeprefix("file://") for name in _STORE_OPTIONS]
        kept = [str(pod.log_directory), pod.settings.log_dir or "", *(uri for uri in stores if "://" not in uri)]
        mounts: list[places.Mount] = []
        working = [os.path.expanduser(destination)] if destination else []
        with contextlib.suppress(OSError):
            mounts = places.parse_mounts(Path("/proc/self/mountinfo").read_text(errors="surrogateescape"))
        with contextlib.suppress(OSError):
            working.append(os.getcwd())
        local = pod.identity.folded
        found = places.find(working, tempfile.gettempdir(), kept, mounts, os.environ, local=local)
        with tempfile.TemporaryFile(dir=pod.directory) as clock:
            history = History(found, local=local, began=os.fstat(clock.fileno()).st_mtime)
        history.record_start()
        return history

    async def _watch(self, history: History, round: _Round, ranks: list[Rank]) -> None:
        try:
            round.inspection = inspection = await self._on_disk(lambda: self._prepare(history, ranks))
        except OSError as error:
            summary = f"pod {self.pod.identity.name} cannot set aside what an earlier round left: {error}"
            remedy = "set `retries`, so that the task runs again in a new pod."
            self.pod.send(RoundFailed(round.number, Failure(CODE, summary, remedy, pod=self.pod.identity.name)))
            return
        loop, began = asyncio.get_running_loop(), time.monotonic()
        if (fd := inspection.first_reads.fd) >= 0:
            loop.add_reader(fd, inspection.first_reads.collect)
        try:
            pause = _SHORTEST_PAUSE if inspection.leftovers else 0.0
            while not await _is_set_within(round.stop_watching, pause):
                before = time.monotonic()
                await self._inspect(round)
                now = time.monotonic()
                pause = max(_SHORTEST_PAUSE, 50 * (now - before), min((now - began) / 20, _LONGEST_PAUSE))
                if not inspection.leftovers:
                    break
        finally:
            if fd >= 0:
                loop.remove_reader(fd)

    def _prepare(self, history: History, ranks: list[Rank]) -> Inspection:
        """The ranks wait for their index, and so see none of this."""
        mover = Mover(history)
        order, self._order = self._order, None
        if order:
            mover.carry_out(*order)
        leftovers = history.survey()
        mover.take_with_content(self._meetings, leftovers)
        _log_moves(mover)
        moved = set(mover.moved) & self._meetings
        inspection = Inspection(history, {path: each for path, each in leftovers.items() if path not in moved})
        index = notes.Index(inspection.watched_paths, dict(history.places.kinds))
        for rank in ranks:
            notes.write_index(rank.directory, index)
        return inspection

    async def _answer(self, round: _Round, request: InspectLeftovers) -> None:
        def drop_superseded() -> None:
            if self._history and round.inspection:
                mover = Mover(self._history)
                try:
                    mover.take_with_content(round.seen.superseded, round.inspection.leftovers)
                except OSError as error:
                    summary = f"pod {self.pod.identity.name} cannot set aside what an earlier round left: {error}"
                    failures.append(Failure(CODE, summary, pod=self.pod.identity.name))
                _log_moves(mover)

        failures: list[Failure] = []
        if request.drop_superseded:
            await self._on_disk(drop_superseded)
        for failure in failures:
            self.pod.send(RoundFailed(round.number, failure))
        await self._inspect(round, answers=request.number)

    async def _inspect(self, round: _Round, *, answers: int = 0, is_last: bool = False) -> None:
        def inspect() -> Findings | None:
            history, inspection = self._history, round.inspection
            for rank, reader in round.readers.items():
                new = reader.new_notes()
                self._meetings.update(note.path for note in new if note.act == "meets")
                if history:
                    history.take(new)
                if inspection:
                    inspection.take(rank, new)
            if not (history and inspection):
                return None
            round.seen = inspection.inspect()
            findings = inspection.findings(round.seen, round.number, self.pod.identity.name)
            if is_last and history.local and findings.mixes:
                new_files = (each for each in history.survey().values() if each.written >= inspection.began)
                findings = replace(findings, has_unmovable=not all(map(history.is_the_jobs, new_files)))
            return findings

        findings = await self._on_disk(inspect)
        round.answers = max(round.answers, answers)
        if findings := findings or round.sent:
            self._send(round, replace(findings, answers=round.answers))

    def _send(self, round: _Round, findings: Findings) -> None:
        if findings != round.sent:
            round.sent = findings
            self.pod.send(findings)

    async def _on_disk(self, work: Callable[[], T]) -> T:
        async with self._disk:
            return await asyncio.to_thread(work)


async def _is_set_within(event: asyncio.Event, timeout: float) -> bool:
    with contextlib.suppress(asyncio.TimeoutError):
        await asyncio.wait_for(event.wait(), timeout)
    return event.is_set()


def _log_moves(mover: Mover) -> None:
    if mover.moved:
        log.info(f"Set aside in {mover.folder}, as left by an earlier round: {name_some(sorted(mover.moved))}")
