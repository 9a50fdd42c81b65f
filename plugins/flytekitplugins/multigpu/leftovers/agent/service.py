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

from ...agent.context import Pod
from ...agent.ranks import Rank
from ...agent.service import Service
from ...protocol.failure import Failure, name_some
from ...protocol.messages import Ready, RoundFailed, Start, Stop, StopReason
from ...protocol.wire import Message
from ...system.logs import log
from ..core import ledger, notes, places
from ..core.messages import Findings, InspectLeftovers, RoundResumes, SetAside
from ..core.rules import CODE
from ..tracker import Tracker
from .clearing import Clearing
from .history import History
from .moving import Mover

T = TypeVar("T")

_SHORTEST_PAUSE = 0.25
_LONGEST_PAUSE = 30.0


@dataclass
class _Round:
    number: int
    sent: Findings | None = None
    answers: int = 0
    has_finished: bool = False
    watching: asyncio.Task[None] | None = None
    stop_watching: asyncio.Event = field(default_factory=asyncio.Event)


class Leftovers(Service):
    """Until there is a restart, it does no more than list the pod's folders once, and note new shared memory."""

    def __init__(self, pod: Pod) -> None:
        super().__init__(pod)
        self._tracker: Tracker | None = None
        self._clearing: Clearing | None = None
        self._round = _Round(-1)
        self._disk = asyncio.Lock()
        self._failure: Failure | None = None

    async def pod_prepared(self, ready: Ready) -> None:
        if self.pod.settings.max_restarts > 0 and self.pod.identity.hosts_ranks:
            self._clearing = Clearing(self.pod)
            await self._clearing.clear()
            self._tracker = Tracker(await asyncio.to_thread(self._begin_history), self.pod.identity.name)

    def rank_environment(self, start: Start) -> dict[str, str]:
        if self._tracker is None or self._clearing is None:
            return {}
        return {
            notes.ROUND_VARIABLE: "later" if start.round else "first",
            ledger.DIRECTORY_VARIABLE: self._clearing.ledger.directory,
        }

    def round_started(self, start: Start, ranks: list[Rank]) -> None:
        if self._tracker is None or self._clearing is None:
            return
        self._clearing.round_started(ranks)
        self._round = round = _Round(start.round)
        if start.round:
            # From here on the lead accepts no result without asking this pod.
            self._send(round, Findings(round.number, self.pod.identity.name, has_untouched=True))
        directories = {rank.number: rank.directory for rank in ranks}
        round.watching = self.pod.background(self._watch(self._tracker, round, directories))

    def from_coordinator(self, message: Message) -> None:
        tracker, round = self._tracker, self._round
        if tracker is None or getattr(message, "round", None) != round.number:
            return
        if isinstance(message, InspectLeftovers):
            self.pod.background(self._answer(tracker, round, message))
        elif isinstance(message, RoundResumes):
            round.stop_watching.set()
        elif isinstance(message, SetAside):
            self.pod.background(self._move(lambda: tracker.set_aside(message)))
        elif isinstance(message, Stop) and self._clearing:
            round.has_finished = message.stop_reason is StopReason.FINISHED
            self._clearing.look_at_system_v()  # While the ranks' children still live.

    def beat(self) -> None:
        if self._clearing:
            self._clearing.beat()

    async def round_ended(self, deadline: float) -> None:
        round = self._round
        if self._tracker and self._clearing and round.watching:
            round.stop_watching.set()
            await round.watching
            self._send(round, await self._on_disk(self._tracker.end_round))
            await self._clearing.clear(self._tracker.created, locks=not round.has_finished)

    def _begin_history(self) -> History:
        pod, invocation = self.pod, self.pod.invocation
        destination = invocation.fast_execute and invocation.fast_execute.dest_dir
        prefixes = (invocation.output_prefix, invocation.raw_output_prefix, *(invocation.checkpoints or ())[:2])
        stores = [(prefix or "").removeprefix("file://") for prefix in prefixes]
        kept = [str(pod.log_directory), pod.settings.log_dir or "", *(uri for uri in stores if "://" not in uri)]
        mounts: list[places.Mount] = []
        working = [os.path.expanduser(destination)] if destination else []
        with contextlib.suppress(OSError):
            mounts = places.parse_mounts(Path("/proc/self/mountinfo").read_text(errors="surrogateescape"))
        with contextlib.suppress(OSError):
            working.append(os.getcwd())
        local = pod.identity.is_local
        found = places.find(working, tempfile.gettempdir(), kept, mounts, os.environ, local=local)
        return History(found, pod.directory, local=local)

    async def _watch(self, tracker: Tracker, round: _Round, directories: dict[int, Path]) -> None:
        def begin() -> Mover | None:
            return None if self._failure else tracker.begin_round(round.number, directories)

        await self._move(begin)
        inspection = tracker.inspection
        if self._has_failed(round) or inspection is None:
            return
        if not inspection.leftovers:
            self._send(round, Findings(round.number, self.pod.identity.name))
            return
        loop, began, pause = asyncio.get_running_loop(), time.monotonic(), _SHORTEST_PAUSE
        if (fd := inspection.first_reads.fd) >= 0:
            loop.add_reader(fd, inspection.first_reads.collect)
        try:
            while not await _is_set_within(round.stop_watching, pause):
                before = time.monotonic()
                self._send(round, await self._on_disk(tracker.inspect))
                now = time.monotonic()
                pause = max(_SHORTEST_PAUSE, 50 * (now - before), min((now - began) / 20, _LONGEST_PAUSE))
        finally:
            if fd >= 0:
                loop.remove_reader(fd)

    async def _answer(self, tracker: Tracker, round: _Round, request: InspectLeftovers) -> None:
        if request.drop_superseded:
            await self._move(tracker.drop_superseded)
        findings = await self._on_disk(tracker.inspect)
        if not self._has_failed(round):
            round.answers = request.number
            self._send(round, findings or round.sent)

    async def _move(self, work: Callable[[], Mover | None]) -> None:
        name = self.pod.identity.name
        async with self._disk:
            try:
                mover = await asyncio.to_thread(work)
            except OSError as error:
                summary = f"pod {name} cannot set aside what an earlier round left: {error}"
                self._failure = Failure(CODE, summary, "set `retries`, for another try in a new pod.", pod=name)
                return
        if mover and mover.moved:
            log.info(f"Set aside in {mover.folder}, as left by an earlier round: {name_some(sorted(mover.moved))}")

    def _has_failed(self, round: _Round) -> bool:
        if self._failure:
            self.pod.send(RoundFailed(round.number, self._failure))
        return self._failure is not None

    def _send(self, round: _Round, findings: Findings | None) -> None:
        if findings and (findings := replace(findings, answers=round.answers)) != round.sent:
            round.sent = findings
            self.pod.send(findings)

    async def _on_disk(self, work: Callable[[], T]) -> T:
        async with self._disk:
            return await asyncio.to_thread(work)


async def _is_set_within(event: asyncio.Event, timeout: float) -> bool:
    with contextlib.suppress(asyncio.TimeoutError):
        await asyncio.wait_for(event.wait(), timeout)
    return event.is_set()
